"""Finds the settings with which a chip's stores and loads round as a model's format does."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from search_spaces.accelerator.layers.layer import LoadScaling, OutputStage
from search_spaces.accelerator.rows import RowChip
from tuner.graph.integer.arithmetic import Term
from tuner.graph.integer.scales import Array, OutputQuantization, Scale, every_value, round_away

#: Sums this far to either side of a step include it, however it is rounded.
_AROUND_A_STEP = np.arange(-3, 4)
#: Two roundings of numbers that are less than this apart differ by at most one step.
_NEARLY_A_STEP = 0.99


class StaysOnHost(Exception):
    """The error for a step that the chip cannot do. Its text says why, and what would help."""


@dataclass(frozen=True, eq=False)
class Rounding:
    """What a format makes of a sum: `rounded(sum)`, near `sum * factor`, encoded as `output`.

    `factor` has one number, or one for each channel. `scale` is `rounded` in fixed point, if the
    format defines it so.
    """

    factor: Array
    rounded: Callable[[Array], Array]
    output: OutputQuantization
    scale: Scale | None = None

    @classmethod
    def of(cls, scale: Scale | Array, output: OutputQuantization) -> "Rounding":
        if not isinstance(scale, Scale):
            return cls(scale.ravel(), lambda sums: round_away(sums * scale.ravel()), output)
        parts = (each.ravel() for each in np.broadcast_arrays(scale.multiplier, scale.shift))
        flat = Scale(next(parts), next(parts), scale.double_rounding)
        return cls(flat.factor, flat, output, flat)


@dataclass(frozen=True, eq=False)
class StoreSettings:
    """The settings of a store. `bias` has to be added to the sums first."""

    stage: OutputStage
    factor: np.float32 | Scale
    bias: Array | int = 0

    def __call__(self, sums: Array) -> Array:
        if isinstance(self.factor, Scale):
            scaled = self.factor(sums + self.bias)
        else:
            scaled = np.rint(np.asarray(sums + self.bias).astype(np.float32) * self.factor)
        return np.asarray(np.clip(scaled + self.stage.zero_point, self.stage.low, self.stage.high))

    def arrays(self, channels: int) -> dict[str, Array]:
        if not isinstance(self.factor, Scale):
            return {"scale": np.array([self.factor], np.float32)}
        count = channels if self.stage.per_channel else 1
        tables = {"multipliers": self.factor.multiplier, "shifts": self.factor.shift}
        return {name: np.resize(each, count).astype(np.int32) for name, each in tables.items()}


def fit_store(chip: RowChip, wanted: Rounding, steps: int) -> StoreSettings:
    """Settings whose results are within `steps` of the format's for every sum.

    Where the store cannot clamp as narrowly as is wanted, their bounds are wider. Raises
    StaysOnHost.
    """
    store, output, factor = chip.narrow_store, wanted.output, wanted.factor
    if store is None or store.scaling is None:
        raise StaysOnHost("no store of this chip requantizes")
    if np.ptp(factor) and not store.takes("multipliers"):
        raise StaysOnHost(
            "the weights have a scale for each channel, and the chip's store takes only one; "
            f"quantize them per tensor{'' if steps else ', as ONNX'}"
        )
    limits, bias = np.iinfo(output.dtype), np.zeros(1, np.int64)
    low, high = output.low, output.high
    if not store.takes("low"):
        low, high = 0 if store.takes("relu") and low >= 0 else limits.min, limits.max
    zero_point = output.zero_point if store.takes("zero_point") else 0
    if zero_point != output.zero_point:
        with np.errstate(divide="ignore"):
            bias = np.rint(np.clip(output.zero_point / factor, -(2**31), 2**31)).astype(np.int64)
        is_near = np.abs(bias * factor - output.zero_point).max() < _NEARLY_A_STEP
        if not (is_near and np.abs(bias).max() < 2**30 and "output" in chip.loads):
            raise StaysOnHost("the chip's store adds no zero point; quantize symmetrically")
    stage = OutputStage(store.scaling, zero_point, low, high, False, store.takes("multipliers"))
    scale = wanted.scale
    is_native = scale and store.scaling == "integer" and not bias.any()
    if scale and is_native and (store.takes("round_twice") or not scale.double_rounding):
        return StoreSettings(replace(stage, round_twice=scale.double_rounding), scale)
    # Both are rising staircases, so it is enough to compare them around each step.
    levels = np.arange(output.low, output.high + 1)[:, None, None] - output.zero_point + 0.5
    sums = np.round(levels / np.maximum(factor, 2.0**-40)) + _AROUND_A_STEP[:, None]
    sums = np.clip(sums, -(2**30), 2**30).reshape(-1, factor.size).astype(np.int64)
    right = output(wanted.rounded(sums))
    for candidate in _near_factors(factor, store.scaling):
        settings = StoreSettings(stage, candidate, bias)
        if np.abs(np.clip(settings(sums), output.low, output.high) - right).max() <= steps:
            return settings
    how = "one float scale" if store.scaling == "float" else "a single rounding"
    raise StaysOnHost(
        f"the format's rounding is to be kept bit for bit, and {how} does not give it; quantize "
        f"the model as ONNX, which allows one step{', per tensor' * (not stage.per_channel)}"
    )


def _near_factors(factor: Array, scaling: str) -> Iterator[np.float32 | Scale]:
    if scaling == "float":
        nearest = np.float32(factor[0])
        yield from (nearest, *(np.nextafter(nearest, np.float32(end)) for end in (np.inf, 0)))
        return
    scale = Scale.near(factor)
    for change in (0, 1, -1):
        yield Scale(np.clip(scale.multiplier + change, 0, 2**31 - 1), scale.shift)


@dataclass(frozen=True, eq=False)
class SumSettings:
    """A way to add two tensors: by `loads` that scale them, or else with `weights` on the array."""

    store: StoreSettings
    bias: int
    loads: tuple[LoadScaling, ...] = ()
    weights: tuple[int, ...] = ()


def fit_sum(
    chip: RowChip, left: Term, right: Term, scale: Scale, output: OutputQuantization, steps: int
) -> SumSettings:
    """The way that agrees with the format on most of the 65,536 pairs of inputs.

    It is within `steps` on all of them. The terms are of the chip's type. Raises StaysOnHost.
    """
    wanted = output(scale(left.values()[:, None] + right.values()))
    values, unit = every_value(output.dtype), scale.factor.item()
    real = left.slope * (values - left.zero_point)[:, None] + right.slope * (
        values - right.zero_point
    )
    real = output(real * unit)
    found, reason = [], None
    for a, b, way, bias, factor in _ways_to_add(chip, left, right, scale):
        try:
            store = fit_store(chip, Rounding.of(factor, output), steps=1)
        except StaysOnHost as refusal:
            reason = reason or refusal
            continue
        results = np.clip(store(a[:, None] + b + bias), output.low, output.high)
        is_near = np.abs(results - real).max() < 0.5 + _NEARLY_A_STEP
        can_start = "output" in chip.loads or not bias
        if np.abs(results - wanted).max() <= steps and is_near and can_start:
            loads = tuple(each for each in way if isinstance(each, LoadScaling))
            weights = tuple(each for each in way if isinstance(each, int))
            found.append(((results != wanted).sum(), SumSettings(store, bias, loads, weights)))
    if found:
        return min(found, key=lambda each: each[0])[1]
    raise reason or StaysOnHost(
        "the chip cannot scale its two inputs as the format does; give them one scale"
        + ("" if steps else ", or quantize the model as ONNX, which allows one step")
    )


_Way = tuple[Array, Array, tuple[LoadScaling | int, ...], int, Scale]


def _ways_to_add(chip: RowChip, left: Term, right: Term, scale: Scale) -> Iterator[_Way]:
    """What each input's values add to the sums, how, the bias, and the factor of the store."""
    dtype, terms, load = chip.product.dtypes["a"], (left, right), chip.term_load
    values, limits = every_value(dtype), np.iinfo(dtype)
    largest = max(abs(term.slope) for term in terms)
    if not largest:
        return
    can_add = load is not None and chip.chooses_to_add(load)
    if load and can_add and load.scaling == "integer":
        loads = [_as_load(term, load.takes) for term in terms]
        a, b = (
            Scale(np.asarray(each.multiplier), np.asarray(each.shift), each.round_twice)(
                (values - each.zero_point) << each.left_shift
            )
            for each in loads
        )
        missing = (
            t.slope * (each.zero_point - t.zero_point) for t, each in zip(terms, loads, strict=True)
        )
        yield a, b, tuple(loads), round(sum(missing)), scale
    elif can_add:
        scales = [np.float32(term.slope / largest) for term in terms]
        a, b = (np.rint(values.astype(np.float32) * each).astype(np.int64) for each in scales)
        a, b = (np.clip(each, limits.min, limits.max) for each in (a, b))
        bias = -round(sum(term.slope / largest * term.zero_point for term in terms))
        yield (
            a,
            b,
            tuple(LoadScaling(float(s)) for s in scales),
            bias,
            Scale.near(largest * scale.factor),
        )
    if chip.channel_width:
        ratio = Fraction(min(abs(term.slope) for term in terms) / largest).limit_denominator(127)
        p, q = (round(term.slope / largest * ratio.denominator) for term in terms)
        slope = (left.slope * p + right.slope * q) / (p * p + q * q)
        bias = -(p * left.zero_point + q * right.zero_point)
        yield values * p, values * q, (p, q), bias, Scale.near(slope * scale.factor)


def _as_load(term: Term, takes: Callable[[str], bool]) -> LoadScaling:
    """Formats scale a term by a power of two and then by a fraction, and so does a load."""
    *first, last = term.scales or [Scale.near(1.0)]
    lift = np.log2(np.prod([scale.factor.item() for scale in first]))
    if not (takes("left_shift") and lift.is_integer() and 0 <= lift <= 22):
        lift, last = 0, Scale.near(abs(term.slope), double_rounding=last.double_rounding)
    return LoadScaling(
        zero_point=term.zero_point * takes("zero_point"),
        left_shift=int(lift),
        multiplier=term.sign * last.multiplier.item(),
        shift=last.shift.item(),
        round_twice=last.double_rounding and takes("round_twice"),
    )
