"""The TFLite operators of dynamic-range models: int8 weights, and float32 inputs and results.

As in LiteRT, each call quantizes each row or image of the input, and multiplies bytes.
"""

import numpy as np

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from tuner.graph.errors import Unsupported, require
from tuner.graph.integer.packed import PackedMatrix
from tuner.graph.integer.scales import Array
from tuner.graph.operators.dynamic import DynamicQuantize, IntegerConv, IntegerMatMul
from tuner.graph.operators.packed import PackedGather
from tuner.workloads.tflite.float_ops import with_bias
from tuner.workloads.tflite.operation import Converter, TfliteOperation


def is_dynamic_range(op: TfliteOperation) -> bool:
    if op.info.name not in CONVERTERS or not op.has(1):
        return False
    return (op.operand(1).dtype, op.result.dtype) == ("int8", "float32")


def _scales(op: TfliteOperation, axis: int) -> Array:
    """Those of the weights, which may differ along the axis of the output channels."""
    weights = op.operand(1)
    require(weights.scales.size, f"tensor {weights.name} has no scale")
    if weights.zero_points.any():
        raise Unsupported("dynamic-range quantized, with a zero point")
    if weights.scales.size > 1 and (weights.axis - axis) % len(weights.shape):
        raise Unsupported("with scales that are not those of its output channels")
    return weights.scales


def _quantized(op: TfliteOperation, x: Buffer, kept_axes: int, symmetric: bool) -> list[Buffer]:
    require(ir.dtype_of(x) == "float32", "its input is not float32")
    require(not op.has(2) or op.operand(2).dtype == "float32", "its bias is not float32")
    return op.builder.add_with_results(DynamicQuantize("int8", kept_axes, symmetric), x)


def _scaled(op: TfliteOperation, sums: Buffer, steps: Buffer, scales: Array) -> Buffer:
    def real(total: Expr, step: Expr, scale: Expr) -> Expr:
        return total.astype("float32") * (step * scale)

    builder = op.builder
    return with_bias(op, builder.elementwise("scale", real, sums, steps, builder.parameter(scales)))


def _product(op: TfliteOperation, rows: Buffer, weights: Buffer, scales: Array) -> Buffer:
    symmetric = not op.option("AsymmetricQuantizeInputs", False)
    codes, steps, zeros = _quantized(op, rows, len(rows.shape) - 1, symmetric)
    none = op.builder.constant(np.zeros((), np.int8))
    sums = op.builder.add(IntegerMatMul(), codes, none if symmetric else zeros, weights, none)
    return _scaled(op, sums, steps, scales)


def _fully_connected(op: TfliteOperation) -> Buffer:
    rows = op.rows()
    return _product(op, rows, op.builder.transpose(op.tensor(1), (1, 0)), _scales(op, 0))


def _batch_matmul(op: TfliteOperation) -> Buffer:
    if op.operand(1).scales.size > 1:
        raise Unsupported("dynamic-range quantized, with a scale for each channel")
    rows, weights = op.matrices()
    return _product(op, rows, weights, _scales(op, 0))


def _convolution(op: TfliteOperation) -> Buffer:
    """LiteRT gives the input a zero point unless the convolution is dense and has one scale."""
    w, is_depthwise = op.filters(), op.info.name == "DEPTHWISE_CONV_2D"
    scales, (_, depth, *taps) = _scales(op, 3 if is_depthwise else 0), ir.shape_of(w)
    conv = IntegerConv(op.windows(taps))
    symmetric = not is_depthwise and depth == op.shape(0)[-1] and (scales == scales[0]).all()
    codes, steps, zeros = _quantized(op, op.tensor(0), 1, bool(symmetric))
    zeros = op.builder.constant(np.zeros((), np.int8)) if symmetric else zeros
    return _scaled(op, op.builder.add(conv, codes, zeros, w), steps, scales)


def _embedding_lookup(op: TfliteOperation) -> Buffer:
    table = op.constant(1, "a table")
    require(
        table.ndim > 1 and op.operand(0).dtype == "int32", "it is not given a table and indices"
    )
    rows = table.reshape(len(table), -1)
    packed = PackedMatrix.of(rows, _scales(op, 0)[:, None], np.zeros(()), rows.shape[1])
    found = op.builder.add(PackedGather(packed), op.tensor(0))
    return op.builder.reshape(found, (*op.shape(0), *table.shape[1:]))


CONVERTERS: dict[str, Converter] = {
    "BATCH_MATMUL": _batch_matmul,
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _convolution,
    "EMBEDDING_LOOKUP": _embedding_lookup,
    "FULLY_CONNECTED": _fully_connected,
}
