"""Activations of one 8-bit input: each result, less its zero point, as LiteRT computes it."""

from collections.abc import Callable

import numpy as np

from tuner.graph.errors import require
from tuner.graph.integer.scales import Array, Scale, every_value, round_away
from tuner.workloads.tflite.operation import TfliteOperation


def _centred_inputs(op: TfliteOperation) -> Array:
    return every_value(op.operand(0).dtype) - op.operand(0).zero_point


def _through_float32(function: Callable[[Array], Array]) -> Callable[[TfliteOperation], Array]:
    def table(op: TfliteOperation) -> Array:
        with np.errstate(over="ignore"):
            values = function(_centred_inputs(op).astype(np.float32) * op.operand(0).scale)
        return round_away(values * (1 / op.result.scale))

    return table


def _correctly_rounded(function: Callable[[Array], Array], x: Array) -> Array:
    """NumPy's own float32 functions are less accurate than a C library's."""
    return function(x.astype(np.float64)).astype(np.float32)


def _leaky_relu(op: TfliteOperation) -> Array:
    x, scale = _centred_inputs(op), op.operand(0).scale
    above, below = (
        Scale.near(float(scale) * float(slope) / float(op.result.scale), double_rounding=True)(x)
        for slope in (1, op.option("Alpha"))
    )
    return np.where(x >= 0, above, below)


def _hard_swish(op: TfliteOperation) -> Array:
    """`x * (gate + 1) / 2` in 16-bit fixed point, where the gate is `x / 3` kept from -1 to 1."""

    def short(factor: Array) -> tuple[int, int]:
        scale = Scale.near(factor)
        return min((scale.multiplier.item() + 2**15) >> 16, 2**15 - 1), 31 - scale.shift.item()

    def saturated(values: Array) -> Array:
        return np.clip(values, -(2**15), 2**15 - 1)

    def times(values: Array, multiplier: int) -> Array:
        return (values * multiplier + 2**14) >> 15

    def shifted(values: Array, exponent: int) -> Array:
        if exponent >= 0:
            return saturated(values << exponent)
        return round_away(values * 2.0**exponent).astype(np.int64)

    x, fine_scale = _centred_inputs(op) << 7, op.operand(0).scale / 128
    multiplier, exponent = short(fine_scale / op.result.scale)
    gate_multiplier, gate_exponent = short(fine_scale / np.float32(3 / 2**15))
    require(exponent <= 0, "the scale of its result is too small for that of its input")
    early = max(gate_exponent - 1, 0)
    gate = shifted(times(shifted(x, early), gate_multiplier), gate_exponent - early)
    product = ((gate + 2**15) >> 1) * times(x, multiplier)
    return shifted(np.trunc(product / 2**15).astype(np.int64), exponent)


TABLES: dict[str, Callable[[TfliteOperation], Array]] = {
    "HARD_SWISH": _hard_swish,
    "LEAKY_RELU": _leaky_relu,
    "LOGISTIC": _through_float32(lambda x: 1 / (1 + _correctly_rounded(np.exp, -x))),
    "TANH": _through_float32(lambda x: _correctly_rounded(np.tanh, x)),
}
