"""The TFLite operators on 8-bit tensors, with the roundings of LiteRT's reference kernels.

Where two scales meet as float32 and not as float64, that is the reference's choice too.
"""

from dataclasses import replace

import numpy as np

from search_spaces.ir import Buffer
from tuner.graph import basics
from tuner.graph.basics import Unsupported, require
from tuner.graph.integer import arithmetic, contractions, pooling
from tuner.graph.integer.arithmetic import Term
from tuner.graph.integer.rescale import Sums, rescale, rescale_as_float64
from tuner.graph.integer.scales import Array, Encoding, Scale, round_away
from tuner.graph.integer.softmax import softmax
from tuner.workloads.tflite import tables
from tuner.workloads.tflite.model import TensorInfo
from tuner.workloads.tflite.operation import ACTIVATION_BOUNDS, Converter, Operation

# Both inputs of a sum get this many bits below the point before they are scaled.
ADD_HEADROOM = 20


def _output(op: Operation) -> Encoding:
    result = op.result
    low, high = round_away(np.clip(np.array(op.bounds, np.float32) / result.scale, -999, 999))
    whole = Encoding.of(result.dtype, result.zero_point)
    return whole.within(low + result.zero_point, high + result.zero_point)


def _rescaled(op: Operation, sums: Sums, factor: Array) -> Buffer:
    return rescale(op.network, sums, Scale.near(factor, double=True), _output(op))


def _per_channel(tensor: TensorInfo, values: Array) -> Array:
    return values.reshape([-1 if axis == tensor.axis else 1 for axis in range(len(tensor.shape))])


def _weights(op: Operation, channel_axis: int) -> Array:
    weights = op.operand(1)
    is_aligned = weights.scales.size == 1 or weights.axis == channel_axis
    require(is_aligned, "the scales of its weights are not those of its output channels")
    # The reference takes int8 filters, and weights with several scales, to be symmetric.
    is_dense = op.info.name == "FULLY_CONNECTED" and weights.scales.size == 1
    if weights.zero_points.any() and not (is_dense or weights.dtype == "uint8"):
        raise Unsupported("with int8 weights whose zero point is not 0")
    return contractions.centred(op.constant(1, "weights"), weights.zero_point)


def _with_bias(op: Operation, sums: Sums) -> Sums:
    if not op.has(2):
        return sums
    bias = op.constant(2, "a bias")
    require(bias.size == sums.offset.size, "its bias does not suit its weights")
    return sums.plus(bias.ravel())


def _product_factor(op: Operation, precision: str) -> Array:
    product = np.multiply(op.operand(0).scale, op.operand(1).scales, dtype=precision)
    return np.asarray(product.astype(np.float64) / op.result.scale)


def _convolution(op: Operation) -> Buffer:
    x, weights = op.operand(0), op.filters(_weights(op, 0 if op.info.name == "CONV_2D" else 3))
    windows = op.windows(weights.shape[2:])
    sums = contractions.conv2d(op.network, op.tensor(0), x.zero_point, weights, windows)
    factor = _product_factor(op, "float32" if x.dtype == "uint8" else "float64")
    return _rescaled(op, _with_bias(op, sums), factor)


def _fully_connected(op: Operation) -> Buffer:
    x, rows = op.operand(0), op.rows()
    if op.network.data_of(op.tensor(1)) is None and not op.has(2):
        columns = op.network.transpose(op.tensor(1), (1, 0))
        sums = contractions.matmul(
            op.network, rows, x.zero_point, columns, op.operand(1).zero_point
        )
    else:
        sums = _with_bias(op, contractions.dense(op.network, rows, x.zero_point, _weights(op, 0).T))
    return rescale_as_float64(op.network, sums, _product_factor(op, "float64"), _output(op))


def _batch_matmul(op: Operation) -> Buffer:
    if op.operand(1).scales.size > 1:
        raise Unsupported("with a scale for each channel")
    (a, b), zeros = op.matrices(), [op.operand(position).zero_point for position in (0, 1)]
    sums = contractions.matmul(op.network, a, zeros[0], b, zeros[1])
    return _rescaled(op, sums, _product_factor(op, "float32"))


def _add_or_sub(op: Operation) -> Buffer:
    unit = 2 * float(max(op.operand(0).scale, op.operand(1).scale))

    def term(position: int, sign: int) -> Term:
        x = op.operand(position)
        scales = Scale.near(2**ADD_HEADROOM), Scale.near(float(x.scale) / unit, double=True)
        return Term(op.tensor(position), x.zero_point, scales, sign)

    scale = Scale.near(unit / (2**ADD_HEADROOM * float(op.result.scale)), double=True)
    right = term(1, 1 if op.info.name == "ADD" else -1)
    return arithmetic.add(op.network, term(0, 1), right, scale, _output(op))


def _mul(op: Operation) -> Buffer:
    a, b = op.operand(0), op.operand(1)
    product = arithmetic.multiply(
        op.network, op.tensor(0), a.zero_point, op.tensor(1), b.zero_point
    )
    return _rescaled(op, product, a.scale.astype("float64") * b.scale / op.result.scale)


def _pool(op: Operation) -> Buffer:
    if op.info.name == "MAX_POOL_2D":
        pooled = basics.pool(op.network, op.tensor(0), op.windows(), "max")
    else:
        pooled = pooling.rounded_average(op.network, op.tensor(0), op.windows())
    return basics.clamp(op.network, pooled, _output(op).low, _output(op).high)


def _sum_or_mean(op: Operation) -> Buffer:
    x = op.operand(0)
    sums, count = pooling.axis_sums(op.network, op.tensor(0), x.zero_point, op.reduced_axes())
    scale = Scale.near(float(x.scale) / float(op.result.scale), double=True)
    if op.info.name == "MEAN":
        more = min(count.bit_length() - 1, 32, 62 - scale.shift.item())
        scale = replace(
            scale, multiplier=(scale.multiplier << more) // count, shift=scale.shift + more
        )
    return op.without_reduced_axes(rescale(op.network, sums, scale, _output(op)))


def _relu(op: Operation) -> Buffer:
    x = op.operand(0)
    factor = x.scale.astype("float64") / op.result.scale
    return _rescaled(op, Sums.of(op.tensor(0), x.zero_point), factor)


def _softmax(op: Operation) -> Buffer:
    require(op.shape(0), "its input has no axis")
    step = op.option("Beta") * float(op.operand(0).scale)
    return softmax(op.network, op.tensor(0), step, op.result.dtype)


def _quantize(op: Operation) -> Buffer:
    x, scale = op.operand(0), float(op.result.scale)
    if x.dtype == "float32":
        return arithmetic.quantize(op.network, op.tensor(0), scale, _output(op), to_even=False)
    return _rescaled(op, Sums.of(op.tensor(0), x.zero_point), np.asarray(float(x.scale) / scale))


def _dequantize(op: Operation) -> Buffer:
    x = op.operand(0)
    if x.dtype == "float16":
        return basics.pointwise(op.network, "cast", lambda v: v.astype("float32"), op.tensor(0))
    zero_points, scales = (
        _per_channel(x, values) if values.size > 1 else values[0, ...]
        for values in (x.zero_points, x.scales)
    )
    return arithmetic.dequantize(op.network, Sums.of(op.tensor(0), zero_points), scales)


def _table(op: Operation) -> Buffer:
    table = _output(op)(tables.TABLES[op.info.name](op))
    return arithmetic.look_up(op.network, op.tensor(0), table.astype(op.result.dtype))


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
    **dict.fromkeys(ACTIVATION_BOUNDS.keys() - {"NONE"}, _relu),
    **dict.fromkeys(tables.TABLES, _table),
}
