"""Reads a .pt2 file. PyTorch's ONNX exporter translates its operators, and our reader takes those.

Each tensor that the program itself computes keeps its name, so that PyTorch can vouch for it.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx
import onnxscript  # noqa: F401 - the exporter needs it, and would name it only deep in an error
import torch
from torch.export.graph_signature import OutputKind, TensorArgument

from search_spaces.sizes import bounds_of
from tuner.errors import InputError
from tuner.graph.operator_graph import OperatorGraph
from tuner.system.pytorch import first_line, load_program, output_names, quiet, tensor_inputs
from tuner.workloads.dims import check_dims_match
from tuner.workloads.formats import WorkloadFile
from tuner.workloads.onnx.model_file import prepared
from tuner.workloads.onnx.reader import read_model


def read(file: WorkloadFile) -> OperatorGraph:
    return read_program(load_program(file.path), file)


def read_program(program: Any, file: WorkloadFile) -> OperatorGraph:
    """`file` has the program's sizes, and the name by which messages call it."""
    file = replace(file, dims=_sizes_by_symbol(program, file))
    return read_model(prepared(_translated(program, str(file.path)), file), file)


def open_sizes(program: Any) -> dict[str, Any]:
    """The symbol of each open size. An archive keeps no names, so one is `input.axis`."""
    names: dict[Any, str] = {}
    for name, tensor in tensor_inputs(program).items():
        for axis, size in enumerate(tensor.shape):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                names.setdefault(size.node.expr, f"{name}.{axis}")
    return {name: symbol for symbol, name in names.items()}


def allowed_range(program: Any, symbol: Any) -> tuple[int, float]:
    """PyTorch traces as if no size were 0 or 1, and lets the program run with those."""
    allowed = program.range_constraints[symbol]
    high = float(allowed.upper)
    return int(allowed.lower) if allowed.lower > 2 else 0, high if math.isinf(high) else int(high)


def _sizes_by_symbol(program: Any, file: WorkloadFile) -> Mapping[str, int]:
    symbols = open_sizes(program)
    names = {str(symbol): name for name, symbol in symbols.items()}
    dims = {names.get(name, name): size for name, size in file.dims.items()}
    check_dims_match(str(file.path), symbols, dims)
    for name, size in dims.items():
        (low, high), (least, most) = bounds_of(size), allowed_range(program, symbols[name])
        if low < least or high > most:
            raise InputError(
                f"{file.path} was exported for {name} from {least} to {most}; "
                "keep --dim within that, or export it again"
            )
    return {str(symbols[name]): size for name, size in dims.items()}


def _translated(program: Any, where: str) -> Any:
    try:
        with quiet():
            exported = torch.onnx.export(program, dynamo=True, optimize=False, verbose=False)
    except Exception as error:
        raise InputError(
            f"{where} has an operator that cannot be read ({first_line(error)}); replace it, or "
            'let torch.compile(model, backend="tuner") leave it to PyTorch'
        ) from error
    _require_function(exported.exported_program, where)
    _name_after(program, exported.exported_program, exported.model.graph)
    model = exported.model_proto
    # An output may be an input, or another output again, and still needs its own name.
    for output, name in zip(model.graph.output, output_names(len(model.graph.output)), strict=True):
        model.graph.node.append(onnx.helper.make_node("Identity", [output.name], [name], name))
        output.name = name
    return model


def _require_function(functional: Any, where: str) -> None:
    for spec in functional.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            raise InputError(
                f"{where} changes {spec.target} in place; call model.eval() before exporting it, "
                "and return new values as outputs"
            )
        if not isinstance(spec.arg, TensorArgument) and not hasattr(spec.arg, "value"):
            raise InputError(f"{where} returns the number {spec.arg.name}; return only tensors")


def _name_after(program: Any, decomposed: Any, graph: Any) -> None:
    """Names the ONNX graph's nodes after the operators that they came from, and its values too."""
    originals = {node.name: node for node in program.graph.nodes}
    origins = {
        node.name: originals[sources[0].name]
        for node in decomposed.graph.nodes
        if (sources := node.meta.get("from_node")) and sources[0].name in originals
    }
    # Of the nodes that an operator was decomposed into, the last one gives its result.
    last = {origins[n.name]: n for n in decomposed.graph.nodes if n.name in origins}
    results = {n.name: origin.name for origin, n in last.items() if _is_result(n, origin)}
    for node in graph:
        if (source := node.meta.get("node")) is not None and source.name in origins:
            origin = origins[source.name]
            node.name = f"{origin.name} ({origin.target})"
        for value in node.outputs:
            value.name = value.name and results.get(value.name, f"part:{value.name}")


def _is_result(node: Any, origin: Any) -> bool:
    ours, theirs = node.meta.get("val"), origin.meta.get("val")
    if node.op != "call_function" or not all(isinstance(x, torch.Tensor) for x in (ours, theirs)):
        return False
    # What an operator changes in place may be only a part of what its last node gives.
    changes = getattr(getattr(origin.target, "_schema", None), "is_mutable", False)
    is_alike = (str(ours.shape), ours.dtype) == (str(theirs.shape), theirs.dtype)
    return is_alike and not changes and not origin.name.startswith("output")
