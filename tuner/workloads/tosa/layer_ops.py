"""TOSA's convolutions, products, pooling and rescale."""

import operator
from dataclasses import replace

import numpy as np

from search_spaces import ir
from search_spaces.ir import Buffer
from tuner.graph import basics, layers
from tuner.graph.basics import Unsupported, pointwise, require
from tuner.graph.integer import arithmetic, contractions, pooling
from tuner.graph.integer.arithmetic import Term
from tuner.graph.integer.rescale import Sums, materialized, rescale, rescale_wide
from tuner.graph.integer.scales import SHIFTS, Encoding, Scale
from tuner.workloads.tosa.operation import Converter, Operation

PRODUCT_TYPES = (("float32",) * 3, ("int8", "int8", "int32"))
RESCALED_TYPES = ("int8", "uint8", "int16", "uint16", "int32")


def _with_bias(op: Operation, sums: Sums | Buffer) -> Buffer:
    channels = ir.shape_of(sums.tensor if isinstance(sums, Sums) else sums)[-1]
    is_valid = op.shape(2) in ((1,), (channels,)) and ir.dtype_of(op.tensor(2)) == op.dtype
    require(is_valid, "its bias does not suit its weights")
    if isinstance(sums, Sums):
        return _remembered(op, sums.plus(op.constant(2, "a bias")))
    return pointwise(op.network, "bias", operator.add, sums, op.tensor(2))


def _remembered(op: Operation, sums: Sums) -> Buffer:
    tensor = materialized(op.network, sums)
    op.origins.sums[tensor] = sums
    return tensor


def _convolution(op: Operation) -> Buffer:
    op.accept_types(*PRODUCT_TYPES)
    x, weights = op.tensor(0), op.constant(1, "weights")
    require(weights.ndim == 4, f"its weights {weights.shape} do not have 4 axes")
    channels = weights.shape[3 if op.name == "conv2d" else 2]
    require(op.shape(0)[-1:] == (channels,), "its weights do not suit the channels of its input")
    if op.name == "conv2d":
        weights = weights.transpose(0, 3, 1, 2)
    else:
        weights = weights.reshape(*weights.shape[:2], -1, 1).transpose(2, 3, 0, 1)
    windows = op.windows(weights.shape[2:])
    if op.is_float:
        groups = basics.check_convolution(x, weights.shape, windows)
        w = op.network.constant(weights)
        return _with_bias(op, layers.conv2d(op.network, x, w, windows, groups))
    weights = contractions.centred(weights, op.zero_point("weight_zp", 4, "int8"))
    zero_point = op.zero_point("input_zp", 3, "int8")
    return _with_bias(op, contractions.conv2d(op.network, x, zero_point, weights, windows))


def _product(op: Operation, b: Buffer, *zero_points: tuple[str, int]) -> Sums | Buffer:
    op.accept_types(*PRODUCT_TYPES)
    basics.check_product(op.shape(0), ir.shape_of(b))
    if op.is_float:
        return layers.matmul(op.network, op.tensor(0), b)
    a_zero, b_zero = (op.zero_point(name, position, "int8") for name, position in zero_points)
    return contractions.matmul(op.network, op.tensor(0), a_zero, b, b_zero)


def _fully_connected(op: Operation) -> Buffer:
    columns = basics.transpose(op.network, op.tensor(1), (1, 0))
    return _with_bias(op, _product(op, columns, ("input_zp", 3), ("weight_zp", 4)))


def _matmul(op: Operation) -> Buffer:
    product = _product(op, op.tensor(1), ("a_zp", 2), ("b_zp", 3))
    return _remembered(op, product) if isinstance(product, Sums) else product


def _average_pool(op: Operation) -> Buffer:
    op.accept_types(("float32", "float32"), ("int8", "int8"))
    x, windows = op.tensor(0), op.windows(op.integers("kernel"))
    counts = basics.window_counts(x, windows)
    if op.is_float:
        divisors = op.network.constant(counts.astype(np.float32))
        total = basics.pool(op.network, x, windows, "sum")
        return pointwise(op.network, "mean", operator.truediv, total, divisors)
    bits = np.frexp(counts - 1)[1].astype(np.int64)
    scale = Scale(((2**30 + 1) << bits) // counts, 30 + bits)
    sums = pooling.window_sums(op.network, x, op.zero_point("input_zp", 1, "int8"), windows)
    return rescale(
        op.network, sums, scale, Encoding.of("int8", op.zero_point("output_zp", 2, "int8"))
    )


def _max_pool(op: Operation) -> Buffer:
    op.accept_types(*((dtype, dtype) for dtype in ("float32", "int8", "int16")))
    return basics.pool(op.network, op.tensor(0), op.windows(op.integers("kernel")), "max")


def _scale_of(op: Operation) -> Scale:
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


def _rescale(op: Operation) -> Buffer:
    network, origins, scale = op.network, op.origins, _scale_of(op)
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
    output = Encoding.of(target, op.zero_point("output_zp", 4, target))
    sums = origins.sums.get(x, Sums.of(x)).plus(-zero_point)
    is_bytes, is_uniform = source.endswith("int8"), scale.multiplier.size == 1
    if x in origins.pairs and is_uniform and not zero_point and target.endswith("int8"):
        return _as_type(op, arithmetic.add(network, *origins.pairs[x], scale, output), op.dtype)
    if output != Encoding.of("int32"):
        return _as_type(op, rescale(network, sums, scale, output), op.dtype)
    wide = rescale_wide(network, sums, scale)
    origins.sums[wide.tensor] = wide
    term = Term(x, zero_point) if is_bytes else None if zero_point else origins.terms.get(x)
    if term and is_uniform and max(-wide.low.min(), wide.high.max()) < 2**30:
        origins.terms[wide.tensor] = replace(term, scales=(*term.scales, scale))
    return wide.tensor


def _as_type(op: Operation, x: Buffer, dtype: str) -> Buffer:
    """The same bits, with or without a sign."""
    return (
        x
        if ir.dtype_of(x) == dtype
        else pointwise(op.network, "cast", lambda v: v.astype(dtype), x)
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
