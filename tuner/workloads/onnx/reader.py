"""Reads an ONNX model into an operator graph, one node at a time, with its sizes given."""

import logging
from collections import ChainMap
from typing import Any

from tvm import tirx

from search_spaces.errors import tvm_reason
from tuner.errors import InputError
from tuner.graph.builder import GraphBuilder
from tuner.graph.errors import Malformed, Unsupported
from tuner.graph.operator_graph import OperatorGraph
from tuner.workloads.dims import check_dims_match
from tuner.workloads.formats import WorkloadFile
from tuner.workloads.onnx.converters import CONVERTERS
from tuner.workloads.onnx.matches import LAYER_NODE, Matches
from tuner.workloads.onnx.matching import match_layers
from tuner.workloads.onnx.model_file import constants_of, damaged, load_model, names_read
from tuner.workloads.onnx.node import DTYPES, ForeignInput, Value, dtype_named
from tuner.workloads.onnx.refusals import RefusedNodes, computed, name_of_node
from tuner.workloads.onnx.table import standard
from tuner.workloads.onnx.walk import Namespace, NodeReader

_log = logging.getLogger("tuner")

LONGEST_REASON = 200
# What NumPy, TVM and Python raise when the operands or attributes of a node do not fit together.
_FAULTS = (Malformed, ArithmeticError, LookupError, RuntimeError, TypeError, ValueError)


def read(file: WorkloadFile) -> OperatorGraph:
    return read_model(load_model(file), file)


def read_model(model: Any, file: WorkloadFile) -> OperatorGraph:
    where, builder = str(file.path), GraphBuilder()
    graph, opsets = model.graph, {standard(o.domain): o.version for o in model.opset_import}
    named = {name for node in graph.node for name in node.output}
    operators = ", ".join(sorted({node.op_type for node in graph.node})) or "no node"
    try:
        values: dict[str, Value] = constants_of(graph)
    except _FAULTS as fault:
        raise damaged(file, "a constant does not fit its shape or type") from fault
    try:
        matches = match_layers(graph, opsets.get("", 1), values)
    except Malformed as fault:
        raise _badly_quantized(where, fault) from None
    values |= _inputs(builder, graph, file, set(values))
    reader = NodeReader(builder, CONVERTERS | {("", LAYER_NODE): matches.convert})
    refused = _read_nodes(reader, graph, Namespace(ChainMap(values), opsets), matches, where)
    if refused:
        raise refused.error(where, graph, builder, {name: values.get(name) for name in named})
    for remark in matches.remarks():
        _log.warning("in %s, %s", file.path.name, remark)
    outputs = {output.name: values[output.name] for output in graph.output}
    if not computed(builder, outputs):
        for name, x in values.items():
            if isinstance(x, tirx.Var) and name not in named and 0 in builder.shape(x):
                raise InputError(
                    f"{where} has nothing to compute in {operators}, as its input {name} has no "
                    "elements; give it sizes from 1 up"
                )
        raise InputError(
            f"{where} only passes on inputs and constants, through {operators}; "
            "give a model that computes"
        )
    for name, value in (*outputs.items(), *values.items()):
        if isinstance(value, ForeignInput):
            raise InputError(f"{where}: its input {name} holds {value.kind}; export it without")
    try:
        return builder.finish([(name, reader.tensor_of(x)) for name, x in outputs.items()])
    except Unsupported as form:
        raise InputError(f"{where} has an output {form}; leave it out with --outputs") from None


def _read_nodes(
    reader: NodeReader, graph: Any, space: Namespace, matches: Matches, where: str
) -> RefusedNodes:
    """Reading goes on where it can, so that one message names every operator that is refused."""
    refused, outputs = RefusedNodes(), {output.name for output in graph.output}
    for node in graph.node:
        operator = matches.operator_of(node) if node.op_type == LAYER_NODE else ""
        if (form := matches.refused.get(node.output[0])) or not reader.knows(node, space):
            refused.refuse(node, form or "")
        elif refused.blocks(node):
            refused.skip(node)
        else:
            try:
                reader.read(node, space)
                results = {name: space.values[name] for name in filter(None, node.output)}
                if any(isinstance(results[name], list) for name in outputs & results.keys()):
                    raise Unsupported("with a sequence as an output of the model")
            except Unsupported as form:
                refused.refuse(node, str(form), operator)
                continue
            except _FAULTS as fault:
                if refused:
                    refused.skip(node)
                    continue
                raise _invalid(where, node, operator, fault) from fault
            tensors = {name: x for name, x in results.items() if isinstance(x, tirx.Var)}
            reader.builder.label(name_of_node(node), tensors)
    return refused


def _invalid(where: str, node: Any, quantized: str, fault: Exception) -> InputError:
    reason = str(fault) if isinstance(fault, Malformed) else tvm_reason(fault)
    reason = reason if len(reason) <= LONGEST_REASON else reason[:LONGEST_REASON] + "..."
    if quantized:
        return _badly_quantized(where, Malformed(f"a quantized {quantized} is not valid: {reason}"))
    return InputError(
        f"{where}: the {node.op_type} at node {name_of_node(node)} is not valid ({reason}); "
        "check the input sizes, or export the model again"
    )


def _badly_quantized(where: str, fault: Malformed) -> InputError:
    return InputError(f"{where} has invalid quantization data: {fault}; quantize the model again")


def _inputs(
    builder: GraphBuilder, graph: Any, file: WorkloadFile, weights: set[str]
) -> dict[str, Value]:
    """A cut model has only the inputs that it still reads, and needs only their sizes."""
    given = [value for value in graph.input if value.name not in weights]
    shapes = {value.name: _declared_shape(value, file) for value in given}
    if file.outputs:
        read = {name for node in graph.node for name in names_read(node)}
        given = [value for value in given if value.name in read]
    needed = [n for value in given for n in shapes[value.name] if isinstance(n, str)]
    spare = [n for shape in shapes.values() for n in shape if isinstance(n, str) and n in file.dims]
    check_dims_match(str(file.path), [*needed, *spare], file.dims)
    inputs: dict[str, Value] = {}
    for value in given:
        if (kind := _kind_of(value, file)) in DTYPES:
            shape = [file.dims[n] if isinstance(n, str) else n for n in shapes[value.name]]
            inputs[value.name] = builder.input(value.name, shape, kind)
        else:
            inputs[value.name] = ForeignInput(kind)
    return inputs


def _kind_of(value: Any, file: WorkloadFile) -> str:
    if (kind := value.type.WhichOneof("value")) != "tensor_type":
        return f"an input of {kind}".replace("_", " ")
    try:
        return dtype_named(value.type.tensor_type.elem_type)
    except Malformed:
        raise damaged(file, f"its input {value.name} has no element type") from None


def _declared_shape(value: Any, file: WorkloadFile) -> list[int | str]:
    """An open size that has no name is called after its input and its axis: `image.0`."""
    is_tensor = value.type.WhichOneof("value") in ("tensor_type", None)
    if is_tensor and not value.type.tensor_type.HasField("shape"):
        raise InputError(
            f"{file.path}: input {value.name} is not a tensor of known rank; "
            "export the model with a shape for it"
        )
    shape: list[int | str] = []
    for axis, dim in enumerate(value.type.tensor_type.shape.dim):
        is_unnamed = dim.dim_param in ("", "?", "None", "-1")
        name = f"{value.name}.{axis}" if is_unnamed else str(dim.dim_param)
        # Some exporters write 0 for an open size, so --dim may still give one.
        is_zero = dim.HasField("dim_value") and dim.dim_value == 0 and name not in file.dims
        shape.append(dim.dim_value if dim.dim_value > 0 or is_zero else name)
    return shape
