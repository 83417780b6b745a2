"""Reads a TFLite model: chooses each operator's converter by its name and its types."""

from pathlib import Path

from search_spaces import ir
from search_spaces.ir import Buffer
from tuner.errors import InputError
from tuner.graph.builder import GraphBuilder
from tuner.graph.errors import Malformed, Unsupported, require
from tuner.graph.operator_graph import OperatorGraph
from tuner.workloads.dims import check_dims_match
from tuner.workloads.formats import WorkloadFile
from tuner.workloads.refusals import unsupported_operators
from tuner.workloads.tflite import (
    dynamic_range,
    float_lstm,
    float_ops,
    indexing,
    integer_ops,
    lstm,
    movement,
    resizing,
    wide_integer_ops,
)
from tuner.workloads.tflite.model import (
    NUMPY_TYPES,
    OperatorInfo,
    TensorInfo,
    TfliteModel,
    damaged,
    load_model,
)
from tuner.workloads.tflite.operation import Converter, TfliteOperation

BYTES = {"int8", "uint8"}
# These have a second input whose scales may differ by channel, and an int32 bias.
WEIGHTED = ("BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
CONVERSIONS = {
    "QUANTIZE": ({"float32", *BYTES}, BYTES),
    "DEQUANTIZE": ({"float16", *BYTES}, {"float32"}),
}
ANY_TYPE = {**movement.CONVERTERS, **indexing.CONVERTERS, **resizing.CONVERTERS}
KNOWN = {
    *ANY_TYPE,
    *dynamic_range.CONVERTERS,
    *float_ops.CONVERTERS,
    *integer_ops.CONVERTERS,
    *wide_integer_ops.CONVERTERS,
    lstm.NAME,
}


def read(file: WorkloadFile) -> OperatorGraph:
    model, builder = load_model(file.path), GraphBuilder()
    values = {
        tensor: builder.input(tensor.name, shape, tensor.dtype)
        for tensor, shape in _input_shapes(model, file).items()
    }
    refused: list[str] = []
    for position, info in enumerate(model.operators):
        try:
            results = _converted(TfliteOperation(builder, info, values), values, file.path)
        except Unsupported as form:
            refused.append(f"{info.name} ({form})" if form.args else info.name)
            results = [_stand_in(builder, tensor) for tensor in info.outputs]
        except Malformed as fault:
            if refused:  # it may have been given a stand-in of another batch size
                refused += [later.name for later in model.operators if later.name not in KNOWN]
                break
            raise InputError(
                f"{file.path}: operator {position}, {info.name}, is not valid: {fault}; "
                + ("check --dim" if file.dims else "convert the model again")
            ) from None
        values.update(zip(info.outputs, results, strict=True))
        builder.label(f"{position} ({info.name})", {t.name: values[t] for t in info.outputs})
    if refused:
        raise unsupported_operators(str(file.path), refused)
    if not model.outputs or not values.keys() >= set(model.outputs):
        raise damaged(file.path, "nothing makes its output")
    return builder.finish([(tensor.name, values[tensor]) for tensor in model.outputs])


def _input_shapes(model: TfliteModel, file: WorkloadFile) -> dict[TensorInfo, list[int]]:
    """An open size is what the file stores for it, unless `--dim` sets it."""
    shapes, defaults = {}, {}
    for tensor in model.inputs:
        if tensor.dtype not in NUMPY_TYPES or 0 in tensor.shape:
            raise InputError(
                f"{file.path}: input {tensor.name} is {tensor.dtype} {list(tensor.shape)}; "
                "convert the model with inputs that hold numbers"
            )
        shapes[tensor] = list(tensor.shape)
        for axis in tensor.open_axes:
            name = f"{tensor.name}.{axis}" if axis else "batch"
            defaults[name] = shapes[tensor][axis] = file.dims.get(name, tensor.shape[axis])
    check_dims_match(str(file.path), defaults, {**defaults, **file.dims})
    return shapes


def _converted(op: TfliteOperation, values: dict[TensorInfo, Buffer], path: Path) -> list[Buffer]:
    convert = _converter(op)
    for tensor in op.info.inputs:
        if tensor is None or tensor in values or tensor.is_state:
            continue
        if tensor.data is None:
            raise InputError(
                f"{path} has no data for tensor {tensor.name}, which {op.info.name} reads; "
                "convert the model again with its weights inside the file"
            )
        values[tensor] = op.builder.constant(tensor.data)
    converted = convert(op)
    results = converted if isinstance(converted, list) else [converted]
    declared = [tensor.dtype for tensor in op.info.outputs]
    require(
        list(map(ir.dtype_of, results)) == declared, "its results are not of the declared types"
    )
    return results


def _converter(op: TfliteOperation) -> Converter:
    info = op.info
    if info.name not in KNOWN:
        raise Unsupported
    require(info.outputs and op.operand(0), "it has no result")
    tensors = [tensor for tensor in (*info.inputs, *info.outputs) if tensor is not None]
    for tensor in tensors:
        if tensor.dtype not in NUMPY_TYPES or tensor.is_sparse:
            raise Unsupported(f"with {'sparse' if tensor.is_sparse else tensor.dtype} tensors")
        if tensor.is_state and not (info.name == lstm.NAME and tensor in info.inputs[lstm.STATE :]):
            raise Unsupported("with a variable")
    if info.name == lstm.NAME:
        return float_lstm.convert if op.operand(0).dtype == "float32" else lstm.convert
    if dynamic_range.is_dynamic_range(op):
        return dynamic_range.CONVERTERS[info.name]
    if info.name in ANY_TYPE:
        return ANY_TYPE[info.name]
    types = [tensor.dtype for tensor in _computed_on(info)]
    is_wide = len(set(types)) == 1 and types[0] in wide_integer_ops.TYPES
    if is_wide and info.name in wide_integer_ops.CONVERTERS:
        return wide_integer_ops.CONVERTERS[info.name]
    if info.name in CONVERSIONS:
        is_integer = all(t in ts for t, ts in zip(types[-2:], CONVERSIONS[info.name], strict=True))
    elif set(types) == {"float32"} and info.name in float_ops.CONVERTERS:
        require(not op.has(2) or op.operand(2).dtype == "float32", "its bias is not float32")
        return float_ops.CONVERTERS[info.name]
    elif info.name in WEIGHTED and types[0] == "float32" and types[1] in BYTES:
        raise Unsupported(f"with {types[1]} weights and a float input")
    else:
        is_integer = len(set(types)) == 1 and types[0] in BYTES
    if not is_integer or info.name not in integer_ops.CONVERTERS:
        raise Unsupported(f"on {' and '.join(sorted(set(types)))}")
    _check_scales(op)
    return integer_ops.CONVERTERS[info.name]


def _computed_on(info: OperatorInfo) -> list[TensorInfo]:
    """The inputs and the result, without axes and biases."""
    inputs = info.inputs[: 1 if info.name in ("MEAN", "SUM") else 2]
    return [tensor for tensor in (*inputs, info.outputs[0]) if tensor is not None]


def _check_scales(op: TfliteOperation) -> None:
    name = op.info.name
    for tensor in _computed_on(op.info):
        if tensor.dtype in BYTES:
            require(tensor.scales.size, f"tensor {tensor.name} has no scale")
        is_weight = name == "DEQUANTIZE" or (name in WEIGHTED and tensor is op.operand(1))
        if tensor.scales.size > 1 and not is_weight:
            raise Unsupported("with a scale for each channel")
        require(is_weight or tensor.scales.all(), f"tensor {tensor.name} has a scale of 0")
    require(not op.has(2) or op.operand(2).dtype in ("int32", "int64"), "its bias is not int32")


def _stand_in(builder: GraphBuilder, tensor: TensorInfo) -> Buffer:
    """Reading goes on after an unsupported operator, so that one message names them all."""
    dtype = tensor.dtype if tensor.dtype in NUMPY_TYPES else "int8"
    return builder.input("unread", [max(extent, 1) for extent in tensor.shape], dtype)
