"""TOSA's convolutions, products, pooling and rescale."""

import numpy as np

from search_spaces import ir
from search_spaces.ir import Buffer
from tuner.graph.errors import Unsupported, require
from tuner.graph.integer.scales import SHIFTS, OutputQuantization, Scale
from tuner.graph.operators.products import BiasAdd, Conv, MatMul, ZeroPoints
from tuner.graph.operators.quantization import Requantize
from tuner.graph.operators.reductions import Pooling
from tuner.graph.shapes import check_product, window_counts
from tuner.workloads.tosa.operation import Converter, TosaOperation

PRODUCT_TYPES = (("float32",) * 3, ("int8", "int8", "int32"))
RESCALED_TYPES = ("int8", "uint8", "int16", "uint16", "int32")


def _with_bias(op: TosaOperation, sums: Buffer) -> Buffer:
    require(ir.dtype_of(op.tensor(2)) == op.dtype, "its bias does not suit its weights")
    if not op.is_float:
        op.constant(2, "a bias")
    return op.builder.add(BiasAdd(), sums, op.tensor(2))


def _zero_points(op: TosaOperation, *arguments: tuple[str, int]) -> ZeroPoints | None:
    if op.is_float:
        return None
    return ZeroPoints(*(op.zero_point(name, position, "int8") for name, position in arguments))


def _convolution(op: TosaOperation) -> Buffer:
    op.accept_types(*PRODUCT_TYPES)
    x, weights = op.tensor(0), op.constant(1, "weights")
    require(weights.ndim == 4, f"its weights {weights.shape} do not have 4 axes")
    channels = weights.shape[3 if op.name == "conv2d" else 2]
    require(op.shape(0)[-1:] == (channels,), "its weights do not suit the channels of its input")
    if op.name == "conv2d":
        weights = weights.transpose(0, 3, 1, 2)
    else:
        weights = weights.reshape(*weights.shape[:2], -1, 1).transpose(2, 3, 0, 1)
    conv = Conv(op.windows(weights.shape[2:]), _zero_points(op, ("input_zp", 3), ("weight_zp", 4)))
    return _with_bias(op, op.builder.add(conv, x, op.builder.constant(weights)))


def _product(op: TosaOperation, b: Buffer, *zero_points: tuple[str, int]) -> Buffer:
    op.accept_types(*PRODUCT_TYPES)
    check_product(op.shape(0), ir.shape_of(b))
    return op.builder.add(MatMul(_zero_points(op, *zero_points)), op.tensor(0), b)


def _fully_connected(op: TosaOperation) -> Buffer:
    columns = op.builder.transpose(op.tensor(1), (1, 0))
    return _with_bias(op, _product(op, columns, ("input_zp", 3), ("weight_zp", 4)))


def _matmul(op: TosaOperation) -> Buffer:
    return _product(op, op.tensor(1), ("a_zp", 2), ("b_zp", 3))


def _average_pool(op: TosaOperation) -> Buffer:
    op.accept_types(("float32", "float32"), ("int8", "int8"))
    x, windows = op.tensor(0), op.windows(op.integers("kernel"))
    if op.is_float:
        return op.builder.add(Pooling("mean", windows), x)
    counts = window_counts(op.shape(0), windows)
    bits = np.frexp(counts - 1)[1].astype(np.int64)
    scale = Scale(((2**30 + 1) << bits) // counts, 30 + bits)
    sums = op.builder.add(Pooling("sum", windows, op.zero_point("input_zp", 1, "int8")), x)
    output = OutputQuantization.of("int8", op.zero_point("output_zp", 2, "int8"))
    return op.builder.add(Requantize(scale, output), sums)


def _max_pool(op: TosaOperation) -> Buffer:
    op.accept_types(*((dtype, dtype) for dtype in ("float32", "int8", "int16")))
    return op.extreme(Pooling("max", op.windows(op.integers("kernel"))), "max")


def _scale_of(op: TosaOperation) -> Scale:
    before_1_0 = "DOUBLE_ROUND" if op.attribute("double_round", False) else "SINGLE_ROUND"
    mode = op.attribute("rounding_mode", before_1_0)
    # INEXACT_ROUND allows any result between those of the other two.
    known = ("SINGLE_ROUND", "DOUBLE_ROUND", "INEXACT_ROUND")
    require(mode in known, f"its rounding mode is not one of {', '.join(known)}")
    multiplier, shift = np.array(op.integers("multiplier", 1)), np.array(op.integers("shift", 2))
    channels = op.shape(0)[-1:] if op.attribute("per_channel", False) else (1,)
    require(multiplier.shape == shift.shape == channels, "it has too few or too many multipliers")
    require(0 <= multiplier.min() <= multiplier.max() < 2**31, "a multiplier is outside 0 to 2**31")
    # Converters write larger shifts for pruned channels. Any int32 then becomes 0.
    vanishes = shift > SHIFTS[-1]
    require(shift.min() >= SHIFTS[0], f"its shift {shift.min()} is less than {SHIFTS[0]}")
    is_double = mode == "DOUBLE_ROUND" and bool(op.attribute("scale32", True))
    return Scale(np.where(vanishes, 0, multiplier), np.where(vanishes, 31, shift), is_double)


def _rescale(op: TosaOperation) -> Buffer:
    scale = _scale_of(op)
    source, target = (
        "u" + dtype.removeprefix("u") if op.attribute(flag, False) else dtype
        for dtype, flag in (
            (ir.dtype_of(op.tensor(0)), "input_unsigned"),
            (op.dtype, "output_unsigned"),
        )
    )
    if source not in RESCALED_TYPES or target not in RESCALED_TYPES:
        raise Unsupported(f"from {source} to {target}")
    x, zero_point = _as_type(op, op.tensor(0), source), op.zero_point("input_zp", 3, source)
    output = OutputQuantization.of(target, op.zero_point("output_zp", 4, target))
    return _as_type(op, op.builder.add(Requantize(scale, output, zero_point), x), op.dtype)


def _as_type(op: TosaOperation, x: Buffer, dtype: str) -> Buffer:
    """The same bits, with or without a sign."""
    return (
        x
        if ir.dtype_of(x) == dtype
        else op.builder.elementwise("cast", lambda v: v.astype(dtype), x)
    )


CONVERTERS: dict[str, Converter] = {
    "avg_pool2d": _average_pool,
    "conv2d": _convolution,
    "depthwise_conv2d": _convolution,
    "fully_connected": _fully_connected,
    "matmul": _matmul,
    "max_pool2d": _max_pool,
    "rescale": _rescale,
}
