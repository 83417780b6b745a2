"""The operators whose form the search spaces rely on, as stages. Specs and models share them."""

import functools
from collections.abc import Mapping, Sequence

from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from search_spaces.stages import Stage
from tuner.graph.errors import Unsupported
from tuner.graph.formulas import broadcast_load, compute, literal, load, numbered, reduce
from tuner.graph.shapes import Window, sum_dtype


def widened(value: Expr) -> Expr:
    """The value in the type in which it is summed."""
    dtype = sum_dtype(ir.dtype_of(value))
    return value if dtype == ir.dtype_of(value) else tirx.Cast(dtype, value)


def pad(x: Buffer, axes: str, windows: Mapping[str, Window], fill: Expr) -> list[Stage]:
    """No stage if no window needs padding. `axes` has a letter for each dimension of `x`."""
    padded = {name: window for name, window in windows.items() if window.before or window.after}
    extents = dict(zip(axes, ir.shape_of(x), strict=True))

    def element(*indices: Expr) -> Expr:
        at = dict(zip(axes, indices, strict=True))
        inside = []
        for name, window in padded.items():
            if window.before:
                inside.append(at[name] >= window.before)
            if window.after:
                inside.append(at[name] < window.before + extents[name])
            at[name] -= window.before
        return tirx.if_then_else(functools.reduce(tirx.And, inside), load(x, at.values()), fill)

    grown = {name: w.before + extents[name] + w.after for name, w in padded.items()}
    return [compute("pad", extents | grown, element)] if padded else []


def window_letters(rank: int) -> tuple[str, str]:
    """The letters of an image's spatial axes, and those of their taps."""
    if rank > 4:
        raise Unsupported(f"over {rank} axes")
    return "uzyx"[-rank:], "pqrs"[-rank:]


def convolution(
    x: Buffer,
    w: Buffer,
    windows: Sequence[Window],
    *,
    groups: int = 1,
    fill: int = 0,
    x_axes: str = "ncyx",
    w_axes: str = "kcrs",
    result_axes: str = "nkyx",
) -> list[Stage]:
    """The letters give each tensor's layout: `nyxc` is NHWC, and `krsc` is OHWI."""
    axes, taps = window_letters(len(windows))
    along = dict(zip(axes, windows, strict=True))
    sizes = dict(zip(x_axes, ir.shape_of(x), strict=True))
    sizes |= dict(zip(w_axes, ir.shape_of(w), strict=True))
    sizes |= {axis: window.positions(sizes[axis]) for axis, window in along.items()}
    padding = pad(x, x_axes, along, literal(fill, ir.dtype_of(x)))
    source = padding[0].buffer if padding else x
    summed = taps if groups > 1 and sizes["c"] == 1 else f"c{taps}"

    def product(*indices: Expr) -> Expr:
        at = {"c": 0} | dict(zip(result_axes + summed, indices, strict=True))
        read = at | {a: along[a].at(at[a], at[tap]) for a, tap in zip(axes, taps, strict=True)}
        if groups > 1:
            read["c"] = at["k"] // (sizes["k"] // groups) * sizes["c"] + at["c"]
        pixel = load(source, [read[name] for name in x_axes])
        return widened(pixel) * widened(load(w, [at[name] for name in w_axes]))

    extents, over = ({name: sizes[name] for name in names} for names in (result_axes, summed))
    return [*padding, reduce("conv", extents, over, product)]


def matmul(a: Buffer, b: Buffer, batch: Sequence[int] = ()) -> Stage:
    """(..., m, k) times (..., k, n). The leading axes of each are broadcast to `batch`."""
    (m, depth), n = ir.shape_of(a)[-2:], ir.shape_of(b)[-1]

    def element(buffer: Buffer, leading: Sequence[Expr], row: Expr, column: Expr) -> Expr:
        outer = list(broadcast_load(buffer, [*leading, row, column]).indices)[:-2]
        return widened(load(buffer, [*outer, row, column]))

    def product(*indices: Expr) -> Expr:
        *leading, i, j, k = indices
        return element(a, leading, i, k) * element(b, leading, k, j)

    batch_axes = {"b": batch[0]} if len(batch) == 1 else numbered(batch, "b")
    return reduce("matmul", batch_axes | {"i": m, "j": n}, {"k": depth}, product)
