"""The stages of maps, reductions, pooling and copies, which suit every element type."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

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
from tuner.graph.shapes import Window, axes_within, window_positions


def pointwise(
    network: Network, name: str, formula: Callable[..., Expr], *tensors: Buffer
) -> Buffer:
    """`formula` gets an element of each tensor. They broadcast as in NumPy."""
    # A parameter of one number has an axis, which must not become one of the result.
    shapes = [ir.shape_of(t) for t in tensors if not network.is_single_parameter(t)]
    shape = np.broadcast_shapes(*shapes)

    def element(tensor: Buffer, at: Sequence[Expr]) -> Expr:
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
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def reduce_axes(network: Network, x: Buffer, axes: Sequence[int], reducer: Reducer) -> Buffer:
    """The axes stay, with an extent of 1."""
    shape = ir.shape_of(x)
    axes = sorted(set(axes_within(axes, len(shape))))

    def term(*indices: Expr) -> Expr:
        inner = dict(zip(axes, indices[len(shape) :], strict=True))
        value = load(x, [inner.get(axis, indices[axis]) for axis in range(len(shape))])
        return loop_nests.widened(value) if reducer == "sum" else value

    kept = numbered([1 if axis in axes else extent for axis, extent in enumerate(shape)])
    over = numbered([shape[axis] for axis in axes] or [1], "k")
    formula = term if axes else lambda *indices: term(*indices[:-1])
    return network.add(reduce(reducer, kept, over, formula, reducer))


def pool(
    network: Network,
    x: Buffer,
    windows: Sequence[Window],
    reducer: Reducer,
    fill: int | None = None,
) -> Buffer:
    """The sum or maximum of each window of an NHWC image. By default, padding does not count."""
    (height, width), (rows, columns) = window_positions(ir.shape_of(x), windows), windows
    (batch, _, _, channels), dtype = ir.shape_of(x), ir.dtype_of(x)
    outside = identity_of(reducer, dtype) if fill is None else literal(fill, dtype)
    padding = loop_nests.pad(x, "nyxc", {"y": rows, "x": columns}, outside)

    def term(n: Expr, y: Expr, x_: Expr, c: Expr, r: Expr, s: Expr) -> Expr:
        value = load(padding[0].buffer if padding else x, [n, rows.at(y, r), columns.at(x_, s), c])
        return loop_nests.widened(value) if reducer == "sum" else value

    extents = {"n": batch, "y": height, "x": width, "c": channels}
    name = "max_pool" if reducer == "max" else "avg_pool"
    stage = reduce(name, extents, {"r": rows.taps, "s": columns.taps}, term, reducer)
    return network.add(*padding, stage, keep_order=True)


def pad(network: Network, x: Buffer, amounts: Sequence[Sequence[int]], fill: float) -> Buffer:
    """`amounts` has what goes before and after each axis."""
    letters = "".join(chr(ord("a") + axis) for axis in range(len(amounts)))
    windows = {
        letter: Window(1, before=before, after=after)
        for letter, (before, after) in zip(letters, amounts, strict=True)
    }
    stages = loop_nests.pad(x, letters, windows, literal(fill, ir.dtype_of(x)))
    return network.add(*stages, keep_order=True) if stages else x


def take_ranges(network: Network, x: Buffer, ranges: Sequence[range]) -> Buffer:
    shape = ir.shape_of(x)
    if all(taken == range(extent) for taken, extent in zip(ranges, shape, strict=True)):
        return x

    def element(*at: Expr) -> Expr:
        return load(x, [i * taken.step + taken.start for i, taken in zip(at, ranges, strict=True)])

    return network.add(compute("slice", numbered([len(taken) for taken in ranges]), element))


def concat(network: Network, parts: Sequence[Buffer], axis: int) -> Buffer:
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
