"""Operators that are the same for every element type: maps, reductions, pooling and copies."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from search_spaces.stages import Reducer
from tuner.graph import operators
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
from tuner.graph.operators import Window


class Malformed(Exception):
    """An operator's operands or attributes do not fit together. The reader adds which one."""


class Unsupported(Exception):
    """A valid form of an operator that cannot be computed, in words that follow its name."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise Malformed(fault)


def pointwise(
    network: Network, name: str, formula: Callable[..., Expr], *tensors: Buffer
) -> Buffer:
    """`formula` gets an element of each tensor. They broadcast as in NumPy."""
    # A parameter of one number has an axis, which must not become one of the result.
    shapes = [ir.shape_of(t) for t in tensors if not network.is_single_parameter(t)]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise Malformed(f"the shapes {' and '.join(map(str, shapes))} do not match") from None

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


def axes_within(axes: Sequence[int], rank: int) -> list[int]:
    require(all(-rank <= axis < rank for axis in axes), f"axes {list(axes)} exceed the rank {rank}")
    return [int(axis) % rank for axis in axes]


def reduce_axes(network: Network, x: Buffer, axes: Sequence[int], reducer: Reducer) -> Buffer:
    """The axes stay, with an extent of 1."""
    shape = ir.shape_of(x)
    axes = sorted(set(axes_within(axes, len(shape))))

    def term(*indices: Expr) -> Expr:
        inner = dict(zip(axes, indices[len(shape) :], strict=True))
        value = load(x, [inner.get(axis, indices[axis]) for axis in range(len(shape))])
        return operators.widened(value) if reducer == "sum" else value

    kept = numbered([1 if axis in axes else extent for axis, extent in enumerate(shape)])
    over = numbered([shape[axis] for axis in axes] or [1], "k")
    formula = term if axes else lambda *indices: term(*indices[:-1])
    return network.add(reduce(reducer, kept, over, formula, reducer))


def positions_of(x: Buffer, windows: Sequence[Window]) -> list[int]:
    """The height and width of what the windows make of an NHWC image."""
    shape = ir.shape_of(x)
    require(len(shape) == 4, f"its input {shape} is not an image")
    for window in windows:
        is_valid = min(window.taps, window.stride, window.dilation) > 0
        require(is_valid and min(window.before, window.after) >= 0, "its window is not valid")
    sizes = [window.positions(n) for window, n in zip(windows, shape[1:3], strict=True)]
    require(min(sizes) > 0, f"its input {shape} is smaller than its window")
    return sizes


def pool(
    network: Network,
    x: Buffer,
    windows: Sequence[Window],
    reducer: Reducer,
    fill: int | None = None,
) -> Buffer:
    """The sum or maximum of each window of an NHWC image. By default, padding does not count."""
    (height, width), (rows, columns) = positions_of(x, windows), windows
    (batch, _, _, channels), dtype = ir.shape_of(x), ir.dtype_of(x)
    outside = identity_of(reducer, dtype) if fill is None else literal(fill, dtype)
    padding = operators.pad(x, "nyxc", {"y": rows, "x": columns}, outside)

    def term(n: Expr, y: Expr, x_: Expr, c: Expr, r: Expr, s: Expr) -> Expr:
        value = load(padding[0].buffer if padding else x, [n, rows.at(y, r), columns.at(x_, s), c])
        return operators.widened(value) if reducer == "sum" else value

    extents = {"n": batch, "y": height, "x": width, "c": channels}
    name = "max_pool" if reducer == "max" else "avg_pool"
    stage = reduce(name, extents, {"r": rows.taps, "s": columns.taps}, term, reducer)
    return network.add(*padding, stage, keep_order=True)


def window_counts(x: Buffer, windows: Sequence[Window]) -> NDArray[np.int64]:
    """How many pixels of the image each window holds: one number, if that is the same for all."""
    counts = []
    for w, extent, size in zip(windows, ir.shape_of(x)[1:3], positions_of(x, windows), strict=True):
        start = np.arange(size) * w.stride - w.before
        first, stop = -(start // w.dilation), -((start - extent) // w.dilation)
        counts.append(np.minimum(stop, w.taps) - np.maximum(first, 0))
    require(min(map(min, counts)) > 0, "a window holds nothing but padding")
    table = np.outer(*counts)[:, :, None]
    return table[0, 0] if (table == table[0, 0]).all() else table


def pad(network: Network, x: Buffer, amounts: Sequence[Sequence[int]], fill: float) -> Buffer:
    """`amounts` has what goes before and after each axis."""
    is_valid = len(amounts) == len(x.shape) and all(min(pair) >= 0 for pair in amounts)
    require(is_valid, f"its padding {amounts} does not suit the shape {ir.shape_of(x)}")
    letters = "".join(chr(ord("a") + axis) for axis in range(len(amounts)))
    windows = {
        letter: Window(1, before=before, after=after)
        for letter, (before, after) in zip(letters, amounts, strict=True)
    }
    stages = operators.pad(x, letters, windows, literal(fill, ir.dtype_of(x)))
    return network.add(*stages, keep_order=True) if stages else x


def take_ranges(network: Network, x: Buffer, ranges: Sequence[range]) -> Buffer:
    shape = ir.shape_of(x)
    is_inside = len(ranges) == len(shape) and all(
        taken and 0 <= taken[0] < extent and 0 <= taken[-1] < extent
        for taken, extent in zip(ranges, shape, strict=True)
    )
    require(is_inside, f"its slice is empty or lies outside the shape {shape}")
    if all(taken == range(extent) for taken, extent in zip(ranges, shape, strict=True)):
        return x

    def element(*at: Expr) -> Expr:
        return load(x, [i * taken.step + taken.start for i, taken in zip(at, ranges, strict=True)])

    return network.add(compute("slice", numbered([len(taken) for taken in ranges]), element))


def take_block(network: Network, x: Buffer, starts: Sequence[int], sizes: Sequence[int]) -> Buffer:
    """A size of -1 takes the rest of its axis."""
    shape = ir.shape_of(x)
    require(len(starts) == len(sizes) == len(shape), f"its bounds do not suit the shape {shape}")
    ranges = [
        range(start, extent if size == -1 else start + size)
        for start, size, extent in zip(starts, sizes, shape, strict=True)
    ]
    return take_ranges(network, x, ranges)


def concat(network: Network, parts: Sequence[Buffer], axis: int) -> Buffer:
    shapes = [ir.shape_of(part) for part in parts]
    (axis,) = axes_within([axis], len(shapes[0]))
    kinds = {(s[:axis], s[axis + 1 :], len(s)) for s in shapes}
    require(
        len(kinds) == len(set(map(ir.dtype_of, parts))) == 1, "its inputs differ in shape or type"
    )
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


def reshape(network: Network, x: Buffer, shape: Sequence[int]) -> Buffer:
    """One extent may be -1, for what is left."""
    size, known = math.prod(ir.shape_of(x)), math.prod(n for n in shape if n != -1)
    full = [size // max(known, 1) if n == -1 else int(n) for n in shape]
    is_valid = math.prod(full) == size and min(full, default=1) > 0
    require(is_valid, f"the shape {ir.shape_of(x)} cannot become {tuple(map(int, shape))}")
    return network.reshape(x, full)


def transpose(network: Network, x: Buffer, axes: Sequence[int]) -> Buffer:
    order = axes_within(axes, len(x.shape))
    require(sorted(order) == list(range(len(x.shape))), f"{list(axes)} is not an order of its axes")
    return network.transpose(x, order)


def check_convolution(x: Buffer, w_shape: Sequence[int], windows: Sequence[Window]) -> int:
    """Returns the number of groups. `x` is NHWC, and `w_shape` is OIHW."""
    positions_of(x, windows)
    groups, left = divmod(ir.shape_of(x)[3], w_shape[1])
    fault = f"its weights do not suit the {ir.shape_of(x)[3]} channels of its input"
    require(groups and not left and w_shape[0] % groups == 0, fault)
    return groups


def check_product(left: Sequence[int], right: Sequence[int]) -> None:
    batches = zip(left[-3::-1], right[-3::-1], strict=False)
    fits = min(len(left), len(right)) > 1 and left[-1] == right[-2]
    fits = fits and all(m == n or 1 in (m, n) for m, n in batches)
    require(fits, f"the shapes {tuple(left)} and {tuple(right)} cannot be multiplied")
