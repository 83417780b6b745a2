"""Inputs that find the faults which random ones miss. Winners and exports are checked on them."""

import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from search_spaces import ir
from search_spaces.errors import NotApplicable
from search_spaces.task import Task
from tuner.checking.error_bounds import Array, float_limits, is_float
from tuner.checking.inputs import free_integers, make_inputs

#: `(values, random, rate) -> values`. `rate` is the share of elements that may be spoilers.
Change: TypeAlias = Callable[[Array, np.random.Generator, float], Array]
POSITIVE, NEGATIVE = "smooth positive inputs", "smooth negative inputs"
EXTREME, NOT_FINITE = "extreme inputs", "infinities and NaN"


def hard_kinds(task: Task, *, same_formulas: bool = True) -> list[str]:
    """The kinds that suit a task. A function that has no NumPy form has too rough a bound for any.

    Only a kernel with the `same_formulas` overflows where they do: Winograd spreads an infinity.
    """
    try:
        _ = task.stages
    except NotApplicable:
        return []
    given = [task.func.params[i] for i in task.inputs if i not in task.constants]
    has_floats = any(is_float(ir.dtype_of(each)) for each in given)
    if has_floats and not same_formulas:
        return [NEGATIVE, POSITIVE]
    return [EXTREME, *[NOT_FINITE] * has_floats, NEGATIVE, POSITIVE]


def make_hard_inputs(
    task: Task, seed: int, kind: str, drawn: Mapping[int, Array] | None = None
) -> dict[int, Array]:
    """Indices, divisors, shifts and quantization constants stay as in the random inputs.

    A caller that has those inputs gives them as `drawn`, and they are left as they are.
    """
    inputs, random = dict(drawn or make_inputs(task, seed)), np.random.default_rng(seed % 2**64)
    longest = max(stage.work // max(stage.size, 1) for stage in task.stages)
    # Rare enough that most sums hold no spoiler, or else every result would be NaN.
    rate = 1 / (4 * max(longest, 2))
    free = free_integers(task)
    for i, values in inputs.items():
        # A constant is finite, since a kernel may skip the zeros of padding that meet it.
        is_kept = i in task.constants and kind in (EXTREME, NOT_FINITE)
        if values.size and (i in free or (is_float(values.dtype) and not is_kept)):
            inputs[i] = np.asarray(_CHANGES[kind](values, random, rate), values.dtype)
    return inputs


def smooth_wave(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Values from 0 to 1 that change slowly along every axis."""
    wave = np.zeros((), np.float32)
    for extent in shape:
        angles = np.linspace(0, random.uniform(3, 9), extent) + random.uniform(0, 2 * math.pi)
        wave = wave[..., None] + (np.sin(angles) / (2 * len(shape))).astype(np.float32)
    return np.asarray(wave + 0.5)


def _one_signed(sign: int) -> Change:
    def change(values: Array, random: np.random.Generator, rate: float) -> Array:
        wave = smooth_wave(values.shape, random)
        if is_float(values.dtype):
            return sign * (0.25 + 0.75 * wave)
        low, high = int(values.min()), int(values.max())
        return np.rint((low + high) / 2 + sign * wave * ((high - low) / 2))

    return change


def _extreme(values: Array, random: np.random.Generator, rate: float) -> Array:
    if is_float(values.dtype):
        limits = float_limits(str(values.dtype))
        sizes = [0, limits.smallest_subnormal, limits.smallest_normal, 20, 100, 1e4, limits.max]
        spoilers = [sign * float(size) for size in sizes for sign in (1.0, -1.0)]
        return _sprinkled(values, random, rate, spoilers)
    # Long runs of one end are what saturates a narrow sum.
    ends, wave = np.iinfo(values.dtype), smooth_wave(values.shape, random)
    is_high = (wave > np.median(wave)) ^ (random.random(values.shape, np.float32) < rate)
    return np.array([ends.min, ends.max], values.dtype)[is_high.astype(np.intp)]


def _not_finite(values: Array, random: np.random.Generator, rate: float) -> Array:
    if not is_float(values.dtype):
        return values
    values = _sprinkled(values, random, rate, [np.inf, -np.inf, np.nan])
    if values.ndim > 1 and values.size > 2 * values.shape[-1]:
        values[(0,) * (values.ndim - 1)] = -np.inf  # a row that is all masked
    return values


def _sprinkled(
    values: Array, random: np.random.Generator, rate: float, spoilers: list[float]
) -> Array:
    count = min(max(int(values.size * rate), len(spoilers)), -(-values.size // 2))
    values = values.copy()
    values.flat[random.integers(0, values.size, count)] = np.resize(spoilers, count)
    return values


_CHANGES: Mapping[str, Change] = {
    POSITIVE: _one_signed(1),
    NEGATIVE: _one_signed(-1),
    EXTREME: _extreme,
    NOT_FINITE: _not_finite,
}
