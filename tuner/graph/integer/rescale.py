"""Scales integers and stores them in a narrow type, in the cheapest form that is exact.

The usual form takes the high half of one 32-bit product, and stays in 32-bit lanes:

    (high((x + bias) << 2, multiplier) + addend) >> shift

`addend` holds the rounding and the zero point. Dropping the low half changes nothing, because
all that is added to the product is a multiple of it. Where the bounds of `x` do not rule out an
overflow, the formula is computed in 64 bits.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from tuner.graph.basics import clamped, limits_of, pointwise
from tuner.graph.formulas import literal
from tuner.graph.integer.scales import Array, OutputQuantization, Scale, scale_equal_to
from tuner.graph.network import Network

INT32 = OutputQuantization.of("int32")


@dataclass(frozen=True, eq=False)
class Sums:
    """The integers `tensor + offset`, which lie from `low` to `high`. The arrays broadcast."""

    tensor: Buffer
    offset: Array
    low: Array
    high: Array

    @classmethod
    def of(cls, tensor: Buffer, zero_point: ArrayLike = 0, terms: int = 1) -> "Sums":
        """A quantized tensor less its zero point, or with `terms`, sums of that many of them."""
        offset = -np.asarray(zero_point, np.int64) * terms
        low, high = (np.multiply(bound, terms) for bound in limits_of(ir.dtype_of(tensor)))
        return cls(tensor, offset, low + offset, high + offset)

    def plus(self, bias: ArrayLike) -> "Sums":
        more = np.asarray(bias, np.int64)
        return Sums(self.tensor, self.offset + more, self.low + more, self.high + more)


def rescale(network: Network, sums: Sums, scale: Scale, output: OutputQuantization) -> Buffer:
    return within_bounds(network, _rescaled(network, sums, scale, output), output)


def rescale_wide(network: Network, sums: Sums, scale: Scale) -> Sums:
    """To int32, for more arithmetic."""
    ends = [INT32(scale(INT32(end))) for end in (sums.low, sums.high)]
    tensor = rescale(network, sums, scale, INT32)
    return Sums(tensor, np.zeros((), np.int64), np.minimum(*ends), np.maximum(*ends))


def rescale_as_float64(
    network: Network, sums: Sums, factor: Array, output: OutputQuantization
) -> Buffer:
    """`round(x * factor)` as float64 computes it, in integers unless no multiplier does that."""
    if (scale := scale_equal_to(factor, output)) is not None:
        return rescale(network, sums, scale, output)
    unit = 2.0 ** int(np.frexp(factor.max())[1])

    def formula(x: Expr, offset: Expr, fraction: Expr) -> Expr:
        product = (x + offset).astype("float64") * (fraction * literal(unit, "float64"))
        return rounded_away(product, OutputQuantization.of(output.dtype, output.zero_point))

    constants = _parameter(network, sums.offset), network.parameter(factor / unit)
    result = pointwise(network, "rescale", formula, sums.tensor, *constants)
    return within_bounds(network, result, output)


def rounded_away(value: Expr, output: OutputQuantization) -> Expr:
    """Encodes a float, with halves going away from zero."""
    dtype = ir.dtype_of(value)
    near = clamped(value, output.low - output.zero_point, output.high - output.zero_point)
    # Doubling is exact, and so nothing here is rounded twice or fused with the product before.
    halves = (near * literal(2, dtype)).astype("int32")
    whole = tirx.Select(halves < 0, halves, halves + 1) >> 1
    return (whole + output.zero_point).astype(output.dtype)


def materialized(network: Network, sums: Sums) -> Buffer:
    """`tensor + offset` as an int32 tensor."""
    if not sums.offset.any() and ir.dtype_of(sums.tensor) == "int32":
        return sums.tensor
    offset = _parameter(network, sums.offset)
    return pointwise(network, "bias", lambda x, b: x.astype("int32") + b, sums.tensor, offset)


def saturated(value: Expr, dtype: str) -> Expr:
    return clamped(value, *limits_of(dtype)).astype(dtype)


def within_bounds(network: Network, tensor: Buffer, output: OutputQuantization) -> Buffer:
    """An activation's bounds are parameters, so that layers of one shape share a task."""
    ends = zip(
        (tirx.Max, tirx.Min), (output.low, output.high), limits_of(output.dtype), strict=True
    )
    needed = {node: bound for node, bound, limit in ends if bound != limit}

    def formula(value: Expr, *bounds: Expr) -> Expr:
        for node, bound in zip(needed, bounds, strict=True):
            value = node(value, bound)
        return value

    bounds = [_parameter(network, bound, output.dtype) for bound in needed.values()]
    return pointwise(network, "clip", formula, tensor, *bounds) if bounds else tensor


def _rescaled(network: Network, sums: Sums, scale: Scale, output: OutputQuantization) -> Buffer:
    offset, low, high, multiplier, shift = np.broadcast_arrays(
        sums.offset, INT32(sums.low), INT32(sums.high), scale.multiplier, scale.shift
    )
    sums, scale = (
        Sums(sums.tensor, offset, low, high),
        Scale(multiplier, shift, scale.double_rounding),
    )
    reach = np.maximum(-low, high)
    is_whole = not (multiplier & ((1 << shift) - 1)).any()
    if is_whole and scale.multiplier.size == 1 and (reach * (multiplier >> shift) < 2**30).all():
        return _by_whole_factor(network, sums, (multiplier >> shift).item(), output)
    # Pruned channels have extreme biases and scales, but only one result.
    first = output(scale(low))
    is_fixed = first == output(scale(high))
    sums = replace(sums, offset=np.where(is_fixed, 0, offset))
    scale = Scale(
        np.where(is_fixed, 0, multiplier), np.where(is_fixed, 33, shift), scale.double_rounding
    )
    zero_point = np.where(is_fixed, first, output.zero_point)
    # Below an activation that starts at zero, it does not matter how a negative product rounds.
    by_sign = scale.double_rounding and output.low < output.zero_point and bool((shift > 31).any())
    lift = max(2 * scale.double_rounding, 33 - int(scale.shift.min()), 0)
    fits = (np.where(is_fixed, 0, reach) << lift < 2**31).all() and scale.shift.max() + lift < 62
    if fits and (np.abs(zero_point) < 2**16).all():
        return _in_32_bits(network, sums, scale, zero_point, output.dtype, by_sign, lift)
    return _in_64_bits(network, sums, scale, zero_point, output.dtype, by_sign)


def _by_whole_factor(
    network: Network, sums: Sums, factor: int, output: OutputQuantization
) -> Buffer:
    offset = sums.offset.item()
    if factor == 1 and offset == -output.zero_point and ir.dtype_of(sums.tensor) == output.dtype:
        return sums.tensor

    def formula(x: Expr) -> Expr:
        return saturated((x.astype("int32") + offset) * factor + output.zero_point, output.dtype)

    return pointwise(network, "rescale", formula, sums.tensor)


def _in_32_bits(
    network: Network,
    sums: Sums,
    scale: Scale,
    zero_point: Array,
    dtype: str,
    by_sign: bool,
    lift: int,
) -> Buffer:
    """`x` is shifted left by `lift`, so that every bit that rounding reads is in the high half."""
    shift = scale.shift + lift - 32
    addends = [addend >> (32 - lift) for addend in _addends(scale, by_sign)]
    is_folded = bool((np.abs(zero_point) << shift < 2**29).all())
    last = [addend + (zero_point << shift) for addend in addends] if is_folded else addends

    def formula(x: Expr, offset: Expr, multiplier: Expr, shift: Expr, *rest: Expr) -> Expr:
        lifted = (x.astype("int32") + offset) << lift
        high = ((lifted.astype("int64") * multiplier.astype("int64")) >> 32).astype("int32")
        result = (
            high + (tirx.Select(lifted < 0, rest[1], rest[0]) if by_sign else rest[0])
        ) >> shift
        return saturated(result if is_folded else result + rest[-1], dtype)

    arrays = [sums.offset, scale.multiplier, shift, *last, *([] if is_folded else [zero_point])]
    constants = [_parameter(network, array) for array in arrays]
    return pointwise(network, "rescale", formula, sums.tensor, *constants)


def _in_64_bits(
    network: Network, sums: Sums, scale: Scale, zero_point: Array, dtype: str, by_sign: bool
) -> Buffer:
    def formula(*values: Expr) -> Expr:
        x, offset, multiplier, shift, zero, *addends = (value.astype("int64") for value in values)
        addend = tirx.Select(x + offset < 0, addends[1], addends[0]) if by_sign else addends[0]
        return saturated((((x + offset) * multiplier + addend) >> shift) + zero, dtype)

    arrays = sums.offset, scale.multiplier, scale.shift, zero_point
    constants = [_parameter(network, array) for array in arrays]
    constants += [_parameter(network, addend, "int64") for addend in _addends(scale, by_sign)]
    return pointwise(network, "rescale", formula, sums.tensor, *constants)


def _addends(scale: Scale, by_sign: bool) -> list[Array]:
    return [scale.addend(negative=negative) for negative in (False, True)[: 1 + by_sign]]


def _parameter(network: Network, values: ArrayLike, dtype: str = "int32") -> Buffer:
    return network.parameter(np.asarray(values).astype(dtype))
