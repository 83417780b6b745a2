"""Fixed-point factors and quantized encodings, and what they do to NumPy arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tuner.graph.errors import Unsupported, require

Array = NDArray[Any]
SHIFTS = range(1, 63)


@dataclass(frozen=True, eq=False)
class Scale:
    """A fixed-point factor `multiplier / 2**shift`, for a tensor or for each channel.

    A product is rounded half up. With `double_rounding`, it is first rounded to a multiple of
    2**31, and what is left of the shift rounds half away from zero.
    """

    multiplier: Array
    shift: Array
    double_rounding: bool = False

    @classmethod
    def near(cls, factor: ArrayLike, *, double_rounding: bool = False) -> "Scale":
        """The nearest with a multiplier of 31 bits. A factor below 2**-32 becomes 0."""
        fraction, exponent = np.frexp(np.asarray(factor, np.float64))
        multiplier = round_away(fraction * 2.0**31).astype(np.int64)
        carry = (np.abs(multiplier) == 2**31).astype(np.int64)
        multiplier, shift = multiplier >> carry, 31 - exponent.astype(np.int64) - carry
        if not np.isfinite(fraction).all() or (shift < SHIFTS[0]).any():
            raise Unsupported("with scales that are 2**30 or more apart")
        vanishes = shift > SHIFTS[-1]
        return cls(
            np.where(vanishes, 0, multiplier), np.where(vanishes, 31, shift), double_rounding
        )

    @property
    def factor(self) -> Array:
        return np.ldexp(self.multiplier.astype(np.float64), -self.shift)

    def addend(self, *, negative: bool) -> Array:
        """What rounding adds to a product of that sign before the shift."""
        nudge = (-(2**30) if negative else 2**30) * (self.double_rounding & (self.shift > 31))
        return np.asarray((np.int64(1) << (self.shift - 1)) + nudge)

    def __call__(self, x: ArrayLike) -> Array:
        product = np.asarray(x, np.int64) * self.multiplier
        addend = np.where(product < 0, self.addend(negative=True), self.addend(negative=False))
        return np.asarray((product + addend) >> self.shift)


@dataclass(frozen=True)
class OutputQuantization:
    """The form of stored results: `zero_point` is added, and they stay from `low` to `high`."""

    dtype: str
    zero_point: int
    low: int
    high: int

    @classmethod
    def of(cls, dtype: str, zero_point: int = 0) -> "OutputQuantization":
        limits = np.iinfo(dtype)
        require(limits.min <= zero_point <= limits.max, f"{zero_point} is no zero point of {dtype}")
        return cls(dtype, int(zero_point), int(limits.min), int(limits.max))

    def within(self, low: float, high: float) -> "OutputQuantization":
        least, most = (int(min(max(bound, self.low), self.high)) for bound in (low, high))
        return OutputQuantization(self.dtype, self.zero_point, least, most)

    def __call__(self, values: ArrayLike) -> Array:
        return np.asarray(np.clip(np.add(values, self.zero_point), self.low, self.high))


def every_value(dtype: str) -> Array:
    """The values of an 8-bit type, from the least."""
    return np.arange(256, dtype=np.int64) + np.iinfo(dtype).min


def round_away(x: ArrayLike) -> Array:
    """C's `round`: halves go away from zero."""
    whole = np.trunc(x)
    return np.asarray(whole + np.copysign(np.abs(x - whole) >= 0.5, x))


def scale_equal_to(factor: Array, output: OutputQuantization) -> Scale | None:
    """A scale that encodes every int32 `x` just as `round_away(x * factor)` in float64 does.

    Both are rising staircases, so it is enough to compare them on either side of each step.
    """
    nearest = Scale.near(factor)
    levels = np.arange(output.low, output.high)[:, None, None] - output.zero_point + 0.5
    steps = np.round(levels / factor) + np.arange(-1, 2)[:, None]
    probes = np.clip(steps, -(2**31), 2**31 - 1).reshape(-1, factor.size)
    wanted = output(round_away(probes * factor))
    multiplier, found = nearest.multiplier, np.zeros(factor.shape, bool)
    for change in (0, 1, -1):
        tried = np.clip(nearest.multiplier + change, 0, 2**31 - 1)
        agrees = (output(Scale(tried, nearest.shift)(probes)) == wanted).all(axis=0)
        multiplier, found = np.where(agrees & ~found, tried, multiplier), found | agrees
        if found.all():
            return Scale(multiplier, nearest.shift)
    return None
