"""Transposed convolutions as a matrix product and an overlap-add, with no inserted zeros.

products[pixel, tap, k] = sum(x[pixel, c] * w[tap, c, k] for c)
result[position, k] = the sum of the products whose pixel and tap land on that position
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from search_spaces.linear import Linear
from search_spaces.stages import Axis, Stage, new_axis, new_stage
from search_spaces.variants.v2.factors import following
from search_spaces.variants.v2.indices import (
    axis_like,
    element,
    guarded,
    inlined,
    is_number,
    like,
    simplified,
)

_MOST_OVERLAPS = 512


@dataclass(frozen=True)
class TransposedAxis:
    """One axis of a transposed convolution.

    Pixel `i` times tap `t` is added to position `i * stride + t * dilation - before`.
    """

    pixels: int
    taps: int
    stride: int
    dilation: int
    before: int

    @property
    def period(self) -> int:
        """The distance between two taps that add to one position."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def overlaps(self) -> int:
        return -(-self.taps // self.period)

    def source(self, position: Expr, rank: int) -> tuple[Expr, Expr, Expr]:
        """The pixel and the tap of a position's `rank`th product, and whether there is one."""
        common, uncut = self.stride // self.period, position + self.before
        inverse = pow(self.dilation // common, -1, self.period)
        tap = uncut // common * inverse % self.period + rank * self.period
        pixel = (uncut - tap * self.dilation) // self.stride
        if self.dilation == 1:
            pixel = uncut // self.stride - rank
        inside = tirx.all(uncut % common == 0, tap < self.taps, pixel >= 0, pixel < self.pixels)
        return pixel, tap, inside


def overlap_add(
    scatters: Sequence[TransposedAxis],
    positions: Sequence[Expr],
    product: Callable[[Sequence[Expr], Sequence[Expr]], Expr],
) -> Expr:
    """The sum of `product(pixels, taps)` over all that land on the positions."""
    terms = []
    for ranks in itertools.product(*(range(each.overlaps) for each in scatters)):
        pixels, taps, inside = zip(
            *map(TransposedAxis.source, scatters, positions, ranks), strict=True
        )
        term = product(pixels, taps)
        terms.append(guarded(tirx.all(*inside), term, like(0, term)))
    return functools.reduce(tirx.Add, terms)


def without_inserted_zeros(
    stage: Stage, loads: Sequence[Expr], producers: Mapping[Buffer, Stage]
) -> list[Stage]:
    """The stages that replace a contraction of `loads`, if one has zeros between its pixels."""
    for image, weights in (loads, loads[::-1]):
        if (producer := producers.get(image.source)) is None:
            continue
        value = producer.value
        for earlier in reversed(list(producers.values())):
            if len(earlier.loads) == 1:
                value = inlined(value, earlier)
        spread = Stage(producer.name, producer.buffer, producer.axes, value)
        found = {
            dimension: window
            for dimension in range(len(image.indices))
            if (window := _read_window(stage, spread, image, weights, dimension))
        }
        if found and math.prod(w.scatter.overlaps for w in found.values()) <= _MOST_OVERLAPS:
            return _rewritten(stage, spread, image, found)
    return [stage]


@dataclass(frozen=True)
class _SpreadWindow:
    """A window that slides over pixels with zeros between them. The first pixel is at `first`."""

    position: Axis
    tap: Axis
    first: int
    scatter: TransposedAxis


def _read_window(
    stage: Stage, spread: Stage, image: Expr, weights: Expr, dimension: int
) -> _SpreadWindow | None:
    axis, index = spread.axes[dimension], Linear.of(image.indices[dimension])
    strides = [
        int(node.b)
        for node in ir.collect(spread.value, (tirx.FloorMod, tirx.Mod))
        if ir.variables_in(node.a) == {axis.var} and isinstance(node.b, tirx.IntImm)
    ]
    used = sorted((a for a in stage.axes if index.coefficient(a.var)), key=lambda a: a.reduces)
    if not strides or [a.reduces for a in used] != [False, True] or len(index.terms) != 2:
        return None
    (position, tap), stride = used, max(strides)
    elsewhere = ir.variables_in([at for i, at in enumerate(image.indices) if i != dimension])
    step = index.coefficient(tap.var)
    if (
        index.coefficient(position.var) != 1
        or position.var in elsewhere | ir.variables_in(weights)
        or tap.var in elsewhere
    ):
        return None

    def is_zero(at: Expr, axes: Sequence[Axis]) -> bool:
        return is_number(simplified(ir.substitute(spread.value, {axis.var: at}), axes), 0)

    pixel = axis_like(axis)
    phases = [p for p in range(stride) if not is_zero(pixel.var * stride + p, [pixel])]
    if stride < 2 or len(phases) != 1:
        return None
    places = range(phases[0], axis.extent, stride)
    ends = [
        next((at for at in order if not is_zero(like(at, axis.var), [])), None)
        for order in (places, places[::-1])
    ]
    if ends[0] is None or ends[1] is None:
        return None
    # position = place - tap * step - constant, and the taps are counted so that it grows with them.
    before = index.constant + max(step, 0) * (tap.extent - 1) - ends[0]
    scatter = TransposedAxis(
        (ends[1] - ends[0]) // stride + 1, tap.extent, stride, abs(step), before
    )
    return _SpreadWindow(position, tap, ends[0], scatter)


def _rewritten(
    stage: Stage, spread: Stage, image: Expr, windows: Mapping[int, _SpreadWindow]
) -> list[Stage]:
    dtype = ir.dtype_of(stage.axes[0].var)
    dense = list(map(axis_like, spread.axes))
    places = [axis.var for axis in dense]
    reads, own = list(image.indices), {axis: axis_like(axis) for axis in stage.axes}
    at = {old.var: new.var for old, new in own.items()}
    reads = [ir.substitute(index, at) for index in reads]
    for dimension, window in windows.items():
        scatter = window.scatter
        dense[dimension] = axis_like(dense[dimension], scatter.pixels)
        places[dimension] = dense[dimension].var * scatter.stride + window.first
        own[window.position] = axis_like(window.position, scatter.pixels)
        own[window.tap] = new_axis(window.tap.name, scatter.taps, dtype)
        reads[dimension], tap = own[window.position].var, own[window.tap].var
        is_flipped = Linear.of(image.indices[dimension]).coefficient(window.tap.var) > 0
        at[window.tap.var] = scatter.taps - 1 - tap if is_flipped else tap
    value = ir.substitute(
        spread.value, dict(zip((a.var for a in spread.axes), places, strict=True))
    )
    pixels = new_stage(f"{stage.name}_pixels", dense, simplified(value, dense))
    taps = [window.tap for window in windows.values()]
    # The taps go beside the filters, so that together they can fill vectors.
    spatial = list(stage.spatial_axes)
    filters = [i for i, a in enumerate(spatial) if a.var not in ir.variables_in(image)]
    cut = max(filters, key=lambda i: (spatial[i].extent, i), default=len(spatial) - 1)
    order = [*spatial[:cut], *taps, *spatial[cut:]]
    axes = [own[axis] for axis in (*order, *(a for a in stage.reducing_axes if a not in taps))]
    term = ir.substitute(ir.replace_node(stage.value, image, element(pixels, reads)), at)
    reduction = ("sum", like(0, term)) if axes[-1].reduces else ()
    products = new_stage(f"{stage.name}_products", axes, simplified(term, axes), *reduction)
    positions = [window.position for window in windows.values()]

    def product(pixel: Sequence[Expr], tap: Sequence[Expr]) -> Expr:
        chosen = dict(zip([*positions, *taps], [*pixel, *tap], strict=True))
        return element(products, [chosen.get(axis, axis.var) for axis in order])

    scatters = [window.scatter for window in windows.values()]
    total = simplified(overlap_add(scatters, [a.var for a in positions], product), spatial)
    return [
        pixels,
        products,
        following(stage, total if is_number(stage.init, 0) else total + stage.init),
    ]
