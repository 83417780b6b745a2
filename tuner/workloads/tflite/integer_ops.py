"""The TFLite operators on 8-bit tensors, with the roundings of LiteRT's reference kernels.

Where two scales meet as float32 and not as float64, that is the reference's choice too.
"""

import math
from dataclasses import replace
from typing import Literal

import numpy as np

from search_spaces import ir
from search_spaces.ir import Buffer
from tuner.graph.errors import Unsupported, require
from tuner.graph.integer.scales import Array, OutputQuantization, Scale, round_away
from tuner.graph.operators.general import Clip
from tuner.graph.operators.products import BiasAdd, MatMul, ZeroPoints
from tuner.graph.operators.quantization import (
    Addend,
    Dequantize,
    Quantize,
    QuantizedAdd,
    QuantizedMultiply,
    Requantize,
    TableLookup,
)
from tuner.graph.operators.reductions import (
    Pooling,
    QuantizedSoftmax,
    Reduce,
)
from tuner.workloads.tflite import tables
from tuner.workloads.tflite.model import TensorInfo
from tuner.workloads.tflite.operation import ACTIVATION_BOUNDS, Converter, TfliteOperation

# Both inputs of a sum get this many bits below the point before they are scaled.
ADD_HEADROOM = 20


def _output(op: TfliteOperation) -> OutputQuantization:
    result = op.result
    low, high = round_away(np.clip(np.array(op.bounds, np.float32) / result.scale, -999, 999))
    whole = OutputQuantization.of(result.dtype, result.zero_point)
    return whole.within(low + result.zero_point, high + result.zero_point)


def _rescaled(op: TfliteOperation, x: Buffer, factor: Array, zero_point: int = 0) -> Buffer:
    scale = Scale.near(factor, double_rounding=True)
    return op.builder.add(Requantize(scale, _output(op), zero_point), x)


def _per_channel(tensor: TensorInfo, values: Array) -> Array:
    return values.reshape([-1 if axis == tensor.axis else 1 for axis in range(len(tensor.shape))])


def _zero_points(op: TfliteOperation, channel_axis: int) -> ZeroPoints:
    weights = op.operand(1)
    is_aligned = weights.scales.size == 1 or weights.axis == channel_axis
    require(is_aligned, "the scales of its weights are not those of its output channels")
    # The reference takes int8 filters, and weights with several scales, to be symmetric.
    is_dense = op.info.name == "FULLY_CONNECTED" and weights.scales.size == 1
    if weights.zero_points.any() and not (is_dense or weights.dtype == "uint8"):
        raise Unsupported("with int8 weights whose zero point is not 0")
    op.constant(1, "weights")
    return ZeroPoints(op.operand(0).zero_point, weights.zero_point)


def _with_bias(op: TfliteOperation, sums: Buffer) -> Buffer:
    if not op.has(2):
        return sums
    bias = op.constant(2, "a bias")
    require(bias.size == ir.shape_of(sums)[-1], "its bias does not suit its weights")
    return op.builder.add(BiasAdd(), sums, op.builder.constant(bias.ravel()))


def _product_factor(op: TfliteOperation) -> Array:
    return np.multiply(op.operand(0).scale, op.operand(1).scales, dtype="float64") / op.result.scale


def _convolution(op: TfliteOperation) -> Buffer:
    sums = op.convolution(_zero_points(op, 3 if op.info.name == "DEPTHWISE_CONV_2D" else 0))
    return _rescaled(op, _with_bias(op, sums), _product_factor(op))


def _fully_connected(op: TfliteOperation) -> Buffer:
    rows, columns = op.rows(), op.builder.transpose(op.tensor(1), (1, 0))
    if op.builder.data_of(op.tensor(1)) is None and not op.has(2):
        zero_points = ZeroPoints(op.operand(0).zero_point, op.operand(1).zero_point)
    else:
        zero_points = _zero_points(op, 0)
    sums = _with_bias(op, op.builder.add(MatMul(zero_points), rows, columns))
    return op.builder.add(Requantize(_product_factor(op), _output(op)), sums)


def _batch_matmul(op: TfliteOperation) -> Buffer:
    if op.operand(1).scales.size > 1:
        raise Unsupported("with a scale for each channel")
    zero_points = ZeroPoints(op.operand(0).zero_point, op.operand(1).zero_point)
    sums = op.builder.add(MatMul(zero_points), *op.matrices())
    return _rescaled(op, sums, _product_factor(op))


def _add_or_sub(op: TfliteOperation) -> Buffer:
    unit = 2 * float(max(op.operand(0).scale, op.operand(1).scale))

    def term(position: int, sign: int) -> Addend:
        x = op.operand(position)
        scales = (
            Scale.near(2**ADD_HEADROOM),
            Scale.near(float(x.scale) / unit, double_rounding=True),
        )
        return Addend(x.zero_point, scales, sign)

    scale = Scale.near(unit / (2**ADD_HEADROOM * float(op.result.scale)), double_rounding=True)
    right = term(1, 1 if op.info.name == "ADD" else -1)
    return op.builder.add(
        QuantizedAdd(term(0, 1), right, scale, _output(op)), op.tensor(0), op.tensor(1)
    )


def _mul(op: TfliteOperation) -> Buffer:
    a, b = op.operand(0), op.operand(1)
    product = op.builder.add(
        QuantizedMultiply(a.zero_point, b.zero_point), op.tensor(0), op.tensor(1)
    )
    return _rescaled(op, product, a.scale.astype("float64") * b.scale / op.result.scale)


def _pool(op: TfliteOperation) -> Buffer:
    kind: Literal["max", "mean"] = "max" if op.info.name == "MAX_POOL_2D" else "mean"
    pooled = op.builder.add(Pooling(kind, op.windows()), op.tensor(0))
    return op.builder.add(Clip(_output(op).low, _output(op).high), pooled)


def _sum_or_mean(op: TfliteOperation) -> Buffer:
    x = op.operand(0)
    sums = op.builder.add(Reduce("sum", op.reduced_axes(), x.zero_point), op.tensor(0))
    count = math.prod(op.shape(0)) // math.prod(ir.shape_of(sums))
    scale = Scale.near(float(x.scale) / float(op.result.scale), double_rounding=True)
    if op.info.name == "MEAN":
        more = min(count.bit_length() - 1, 32, 62 - scale.shift.item())
        scale = replace(
            scale, multiplier=(scale.multiplier << more) // count, shift=scale.shift + more
        )
    return op.without_reduced_axes(op.builder.add(Requantize(scale, _output(op)), sums))


def _relu(op: TfliteOperation) -> Buffer:
    x = op.operand(0)
    factor = x.scale.astype("float64") / op.result.scale
    return _rescaled(op, op.tensor(0), factor, x.zero_point)


def _softmax(op: TfliteOperation) -> Buffer:
    step = op.option("Beta") * float(op.operand(0).scale)
    return op.builder.add(QuantizedSoftmax(step, _output(op)), op.tensor(0))


def _quantize(op: TfliteOperation) -> Buffer:
    x, scale = op.operand(0), float(op.result.scale)
    if x.dtype == "float32":
        return op.builder.add(Quantize(scale, _output(op), to_even=False), op.tensor(0))
    return _rescaled(op, op.tensor(0), np.asarray(float(x.scale) / scale), x.zero_point)


def _dequantize(op: TfliteOperation) -> Buffer:
    x = op.operand(0)
    if x.dtype == "float16":
        return op.builder.elementwise("cast", lambda v: v.astype("float32"), op.tensor(0))
    zero_points, scales = (
        _per_channel(x, values) if values.size > 1 else values[0, ...]
        for values in (x.zero_points, x.scales)
    )
    return op.builder.add(Dequantize(scales, zero_points), op.tensor(0))


def _table(op: TfliteOperation) -> Buffer:
    table = _output(op)(tables.TABLES[op.info.name](op))
    return op.builder.add(TableLookup(table.astype(op.result.dtype)), op.tensor(0))


CONVERTERS: dict[str, Converter] = {
    "ADD": _add_or_sub,
    "AVERAGE_POOL_2D": _pool,
    "BATCH_MATMUL": _batch_matmul,
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _convolution,
    "DEQUANTIZE": _dequantize,
    "FULLY_CONNECTED": _fully_connected,
    "MAX_POOL_2D": _pool,
    "MEAN": _sum_or_mean,
    "MUL": _mul,
    "QUANTIZE": _quantize,
    "SOFTMAX": _softmax,
    "SUB": _add_or_sub,
    "SUM": _sum_or_mean,
    "TRANSPOSE_CONV": _convolution,
    **dict.fromkeys(ACTIVATION_BOUNDS.keys() - {"NONE"}, _relu),
    **dict.fromkeys(tables.TABLES, _table),
}
