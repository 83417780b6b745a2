"""The stages of maps, reductions, pooling and copies, which suit every element type."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from search_spaces.stages import Reducer
from tuner.graph import loop_nests
from tuner.graph.formulas import (
    broadcast_load,
    compute,
    identity_of,
    literal,
    load,
    numbered,
    reduce,
)
from tuner.graph.network import Network
from tuner.graph.shapes import Span, Window, axes_within, broadcast, window_positions


def pointwise(
    network: Network,
    name: str,
    formula: Callable[..., Expr],
    *tensors: Buffer,
    as_relax: bool = False,
) -> Buffer:
    """`formula` gets an element of each tensor. They broadcast as in NumPy.

    A result's axis of 1 is read at 0, or `as_relax` does, at its variable. The two compute the
    same, but a task's identity tells them apart, so each format keeps to its own.
    """
    # A parameter of one number has an axis, which must not become one of the result.
    shapes = [ir.shape_of(t) for t in tensors if not network.is_single_parameter(t)]
    shape = broadcast(*shapes)

    def element(tensor: Buffer, at: Sequence[Expr]) -> Expr:
        if as_relax and not network.is_single_parameter(tensor):
            aligned = zip(reversed(ir.shape_of(tensor)), shape[::-1], at[::-1], strict=False)
            return load(tensor, [i if n == whole else 0 for n, whole, i in aligned][::-1])
        is_single = math.prod(ir.shape_of(tensor)) == 1
        return load(tensor, [0] * len(tensor.shape)) if is_single else broadcast_load(tensor, at)

    stage = compute(name, numbered(shape), lambda *at: formula(*(element(t, at) for t in tensors)))
    return network.add(stage)


def clamped(value: Expr, low: float, high: float) -> Expr:
    """Leaves out a bound that the type cannot pass."""
    dtype = ir.dtype_of(value)
    least, most = limits_of(dtype)
    value = tirx.Max(value, literal(low, dtype)) if low > least else value
    return tirx.Min(value, literal(high, dtype)) if high < most else value


def clamp(network: Network, x: Buffer, low: float, high: float) -> Buffer:
    least, most = limits_of(ir.dtype_of(x))
    if low <= least and high >= most:
        return x
    return pointwise(network, "clip", lambda value: clamped(value, low, high), x)


def limits_of(dtype: str) -> tuple[float, float]:
    if "float" in dtype:
        limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
        return float(limits.min), float(limits.max)
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def reduce_axes(
    network: Network,
    x: Buffer,
    axes: Sequence[int],
    reducer: Reducer,
    *,
    keeps_axes: bool = True,
    name: str = "",
) -> Buffer:
    """The axes that are kept have an extent of 1."""
    shape = ir.shape_of(x)
    axes = sorted(set(axes_within(axes, len(shape))))
    kept = [axis for axis in range(len(shape)) if keeps_axes or axis not in axes]

    def term(*indices: Expr) -> Expr:
        at = dict(zip([*kept, *axes], indices, strict=False))
        value = load(x, [at[axis] for axis in range(len(shape))])
        return loop_nests.widened(value) if reducer == "sum" else value

    extents = numbered([1 if axis in axes else shape[axis] for axis in kept])
    over = numbered([shape[axis] for axis in axes] or [1], "k")
    return network.add(reduce(name or reducer, extents, over, term, reducer))


def pool(
    network: Network,
    x: Buffer,
    windows: Sequence[Window],
    reducer: Reducer,
    fill: int | None = None,
) -> Buffer:
    """The sum or maximum of each window of an image whose channels come last.

    By default, padding does not count.
    """
    sizes, rank = window_positions(ir.shape_of(x), windows), len(windows)
    (batch, *_, channels), dtype = ir.shape_of(x), ir.dtype_of(x)
    outside = identity_of(reducer, dtype) if fill is None else literal(fill, dtype)
    axes, taps = loop_nests.window_letters(rank)
    padding = loop_nests.pad(x, f"n{axes}c", dict(zip(axes, windows, strict=True)), outside)

    def term(n: Expr, *indices: Expr) -> Expr:
        at = map(Window.at, windows, indices[:rank], indices[rank + 1 :])
        value = load(padding[0].buffer if padding else x, [n, *at, indices[rank]])
        return loop_nests.widened(value) if reducer == "sum" else value

    extents = dict(zip(f"n{axes}c", (batch, *sizes, channels), strict=True))
    over = {tap: window.taps for tap, window in zip(taps, windows, strict=True)}
    name = "max_pool" if reducer == "max" else "avg_pool"
    return network.add(*padding, reduce(name, extents, over, term, reducer))


def pad(network: Network, x: Buffer, amounts: Sequence[Sequence[int]], fill: float) -> Buffer:
    """`amounts` has what goes before and after each axis."""
    letters = "".join(chr(ord("a") + axis) for axis in range(len(amounts)))
    windows = {
        letter: Window(1, before=before, after=after)
        for letter, (before, after) in zip(letters, amounts, strict=True)
    }
    stages = loop_nests.pad(x, letters, windows, literal(fill, ir.dtype_of(x)))
    return network.add(*stages, keep_order=True) if stages else x


def take_spans(network: Network, x: Buffer, spans: Sequence[Span]) -> Buffer:
    if all(span == Span(0, extent) for span, extent in zip(spans, ir.shape_of(x), strict=True)):
        return x

    def element(*at: Expr) -> Expr:
        return load(x, [i * span.step + span.start for i, span in zip(at, spans, strict=True)])

    return network.add(compute("slice", numbered([span.count for span in spans]), element))


def concat(network: Network, parts: Sequence[Buffer], axis: int) -> Buffer:
    parts = [part for part in parts if ir.shape_of(part)[axis] != 0] or parts[:1]
    shapes = [ir.shape_of(part) for part in parts]
    starts = [0, *itertools.accumulate(shape[axis] for shape in shapes)]

    def element(first: int, stop: int, *at: Expr) -> Expr:
        if stop - first == 1:
            return load(parts[first], [*at[:axis], at[axis] - starts[first], *at[axis + 1 :]])
        middle = (first + stop) // 2
        sides = element(first, middle, *at), element(middle, stop, *at)
        return tirx.if_then_else(at[axis] < starts[middle], *sides)

    shape = [*shapes[0][:axis], starts[-1], *shapes[0][axis + 1 :]]
    formula = functools.partial(element, 0, len(parts))
    return network.add(compute("concat", numbered(shape), formula))
