"""Reads an ONNX model: its float operators through TVM's Relax frontend, and its integer layers."""

import contextlib
import io
import re
import warnings
from typing import Any

import onnx
import onnx.inliner
from onnx import external_data_helper

from search_spaces.errors import tvm_reason
from search_spaces.workarounds import end_block, onnx_values
from tuner.errors import InputError
from tuner.graph.errors import Malformed, Unsupported
from tuner.graph.operator_graph import OperatorGraph
from tuner.workloads.dims import check_dims_match
from tuner.workloads.formats import WorkloadFile
from tuner.workloads.onnx.importer import Importer
from tuner.workloads.onnx.matching import match_layers
from tuner.workloads.onnx.support import STANDARD_DOMAINS, check_operands, check_operators
from tuner.workloads.refusals import check_not_mislabelled, unsupported_operators
from tuner.workloads.relax.reader import graph_of_relax

LONGEST_REASON = 200


def read(file: WorkloadFile) -> OperatorGraph:
    where = str(file.path)
    model = _load(file)
    opsets = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    opset = max(opsets, default=1)
    try:
        matches = match_layers(model.graph, opset)
    except Malformed as fault:
        raise _badly_quantized(where, fault) from None
    check_operators(model.graph, where, matches.refused)
    shapes = _input_shapes(model, file)
    importer = Importer(shapes, matches.layers)
    module = _to_relax(importer, model.graph, opset, where)
    names = list(shapes), [output.name for output in model.graph.output]
    return graph_of_relax(
        module,
        module["main"],
        {},
        where,
        names=names,
        keep_kernels=False,
        externs=importer.externs,
        origins=importer.origins(model.graph, module["main"]),
    )


def _badly_quantized(where: str, fault: Malformed) -> InputError:
    return InputError(f"{where} has invalid quantization data: {fault}; quantize the model again")


def _load(file: WorkloadFile) -> Any:
    def damaged(reason: str) -> InputError:
        return InputError(
            f"{file.path} is not a valid ONNX model ({reason}); download or export it again"
        )

    try:
        model = onnx.load(file.path, format="protobuf", load_external_data=False)
    except Exception as error:
        check_not_mislabelled(file.path, "an ONNX model")
        raise damaged("it cannot be parsed") from error
    if not model.graph.output or not model.opset_import:
        raise damaged("it is empty or cut short")
    if fault := _first_fault(model.graph):
        raise damaged(fault)
    _load_weights(model, file)
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def _load_weights(model: Any, file: WorkloadFile) -> None:
    try:
        external_data_helper.load_external_data_for_model(model, str(file.path.parent))
    except Exception as error:
        places = {
            entry.value
            for tensor in model.graph.initializer
            for entry in tensor.external_data
            if entry.key == "location"
        }
        absent = sorted(place for place in places if not (file.path.parent / place).exists())
        cause = f"{absent[0]} is missing" if absent else _reason(error)
        raise InputError(
            f"{file.path} keeps its weights in other files, and {cause}; "
            "copy them, whole, into the model's folder"
        ) from error


def _first_fault(graph: Any) -> str | None:
    known = {"", *(value.name for value in (*graph.input, *graph.initializer))}
    for node in graph.node:
        # Protobuf gives bytes for a name that is not UTF-8.
        texts = (node.op_type, node.domain, *node.input, *node.output)
        if not all(isinstance(text, str) and text.isprintable() for text in texts):
            return "a name in it is garbled"
        if missing := [name for name in node.input if name not in known]:
            return f"a {node.op_type} reads {missing[0]!r}, which nothing before it makes"
        known.update(node.output)
    missing = [output.name for output in graph.output if output.name not in known]
    return f"nothing makes the output {missing[0]!r}" if missing else None


def _input_shapes(model: Any, file: WorkloadFile) -> dict[str, list[int]]:
    """An open size that has no name is called after its input and its axis: `image.0`."""
    weights = {tensor.name for tensor in model.graph.initializer}
    declared: dict[str, list[int | str]] = {}
    for value in model.graph.input:
        if value.name in weights:
            continue
        if not value.type.tensor_type.HasField("shape"):
            raise InputError(
                f"{file.path}: input {value.name} is not a tensor of known rank; "
                "export the model with a shape for it"
            )
        declared[value.name] = [
            dim.dim_value if dim.dim_value > 0 else _symbol(dim, f"{value.name}.{axis}")
            for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        ]
    symbols = [size for shape in declared.values() for size in shape if isinstance(size, str)]
    check_dims_match(str(file.path), symbols, file.dims)
    return {
        name: [file.dims[size] if isinstance(size, str) else size for size in shape]
        for name, shape in declared.items()
    }


def _symbol(dim: Any, fallback: str) -> str:
    return fallback if dim.dim_param in ("", "?", "None", "-1") else str(dim.dim_param)


def _to_relax(importer: Importer, graph: Any, opset: int, where: str) -> Any:
    # The frontend prints the operator that failed, where a caller expects results.
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()) as printed:
        warnings.simplefilter("ignore")
        try:
            module = importer.from_onnx(graph, opset)
        except Exception as error:
            # A block that is left open prints a warning when its builder is collected.
            with contextlib.suppress(Exception):
                end_block(importer.bb)
            if isinstance(error, Unsupported):
                raise unsupported_operators(where, [str(error)]) from None
            if isinstance(error, Malformed):
                raise _badly_quantized(where, error) from None
            failed = re.search(r"Error converting operator (\w+)", printed.getvalue())
            subject = f"its operator {failed[1]}" if failed else "it"
            raise InputError(
                f"{where}: {subject} cannot be read ({_reason(error)}); check the input sizes, "
                "or export the model again with constants folded"
            ) from error
    check_operands(graph, onnx_values(importer), where)
    return module


def _reason(error: Exception) -> str:
    reason = tvm_reason(error)
    return reason if len(reason) <= LONGEST_REASON else reason[:LONGEST_REASON] + "..."
