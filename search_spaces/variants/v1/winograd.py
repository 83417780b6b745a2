"""Winograd's convolution F(m x m, 3 x 3), as a rewrite of a task.

The image is cut into tiles `p` that give m x m results each. With n = m + 2:

    data[p, i, j, c]     = B' tile B          n x n values for each tile and channel
    weights[i, j, c, k]   = G  filter G'       computed once
    products[p, i, j, k] = sum over c         n x n matmuls, in place of 9 m m multiplications
    results[a, p, b, k]  = A' products A

In 8 bits it is exact for m = 2: twice G is whole, data and weights fit in int16, and the results
are four times the sums. The channels `c` are then summed in pairs, for a dot-product instruction.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import tvm_ffi
from tvm import tirx

from search_spaces import ir
from search_spaces.errors import NotApplicable
from search_spaces.ir import Expr, PrimFunc
from search_spaces.linear import Linear
from search_spaces.stages import Axis, Stage, new_axis, new_stage, write_stages
from search_spaces.task import Task
from search_spaces.variants.v1.factors import bare_factors

WINDOW = 3
_POINTS = (0, 1, -1, 2, -2)
Matrix = list[list[Fraction]]


@dataclass(frozen=True, eq=False)
class Convolution:
    """A sum over `c`, `r` and `s` of `image[batch, y + r, x + s, c] * filters[k, c, r, s]`.

    The dimensions of both may be in any order.
    """

    image: Expr
    filters: Expr
    batch: tuple[Axis, ...]
    y: Axis
    x: Axis
    k: Axis
    c: Axis
    r: Axis
    s: Axis

    @property
    def is_integer(self) -> bool:
        return ir.dtype_of(self.image) != "float32"

    @property
    def dtype(self) -> str:
        """That of the transformed data and weights."""
        return "int16" if self.is_integer else "float32"

    def tile_counts(self, size: int) -> tuple[int, int, int]:
        """Images, and tiles down and across each."""
        images = math.prod(axis.extent for axis in self.batch)
        return images, -(-self.y.extent // size), -(-self.x.extent // size)


def read_convolution(stage: Stage) -> Convolution:
    """Raises NotApplicable unless the stage is a dense 3x3 convolution of stride 1."""
    loads = bare_factors(stage)
    for image, filters in (loads, loads[::-1]) if loads else ():
        indices = [Linear.of(index) for index in image.indices]
        pairs = [
            (pixel, tap)
            for pixel in stage.spatial_axes
            for tap in stage.reducing_axes
            if tap.extent == WINDOW
            and any(
                len(index.terms) == 2
                and index.coefficient(pixel.var) == index.coefficient(tap.var) == 1
                for index in indices
            )
        ]
        if len(pairs) != 2:
            continue
        (y, r), (x, s) = pairs
        in_image, in_filters = ir.variables_in(image), ir.variables_in(filters)
        channels = [axis for axis in stage.reducing_axes if axis not in (r, s)]
        others = [axis for axis in stage.spatial_axes if axis not in (y, x)]
        outputs = [axis for axis in others if axis.var in in_filters]
        once = all(
            sum(a.var in ir.variables_in(i) for i in image.indices) == 1 for a in (y, x, r, s)
        )
        if (
            len(channels) == len(outputs) == 1
            and outputs[0].var not in in_image
            and not {y.var, x.var} & in_filters
            and once
            and _has_plain_types(stage, *loads)
        ):
            batch = tuple(axis for axis in others if axis not in outputs)
            return Convolution(image, filters, batch, y, x, outputs[0], channels[0], r, s)
    raise NotApplicable("it is not a dense 3x3 convolution of stride 1 in float32 or 8 bits")


def _has_plain_types(stage: Stage, left: Expr, right: Expr) -> bool:
    dtypes = {ir.dtype_of(left), ir.dtype_of(right)}
    wide = "int32" if dtypes <= {"int8", "uint8"} else "float32"
    product = left.astype(wide) * right.astype(wide)
    return (wide == "int32" or dtypes == {wide}) and tvm_ffi.structural_equal(stage.value, product)


def rewrite(task: Task, *, stage: int, size: int, width: int) -> PrimFunc:
    """`size` is m. The weights are laid out in panels of `width` output channels."""
    anchor = task.stages[stage]
    conv, side = read_convolution(anchor), size + WINDOW - 1
    images, down, across = conv.tile_counts(size)
    to_results, to_weights, to_data = transforms(size)
    panels = -(-conv.k.extent // width)
    extents = {
        **dict.fromkeys("ij", side),
        **dict.fromkeys("ab", size),
        "n": images,
        "y": down * size + WINDOW - 1,
        "x": across * size + WINDOW - 1,
        "p": images * down * across,
        "c": conv.c.extent,
        "pair": conv.c.extent // 2,
        "g": 2,
        # A guard on the lanes would keep the instruction from matching.
        "k": panels * width if conv.is_integer else conv.k.extent,
        "panel": panels,
        "lane": width,
    }
    stages: list[Stage] = []

    def add(
        name: str, axes: str, value: Callable[..., Expr], summed: str = ""
    ) -> Callable[..., Expr]:
        dtype = ir.dtype_of(conv.c.var)
        new = [new_axis(a, extents[a], dtype, reduces=a in summed.split()) for a in axes.split()]
        formula = value(*(axis.var for axis in new))
        reduction = ("sum", tirx.const(0, ir.dtype_of(formula))) if summed else ()
        stages.append(made := new_stage(name, new, formula, *reduction))
        return lambda *at: tirx.BufferLoad(made.buffer, [_index(each, dtype) for each in at])

    def tile_corner(p: Expr) -> tuple[Expr, Expr, Expr]:
        return p // (down * across), p // across % down * size, p % across * size

    def along_columns(p: Expr, i: Expr, j: Expr, c: Expr) -> Expr:
        n, top, left = tile_corner(p)
        return _combine(to_data, i, lambda row: image(n, top + row, left + j, c))

    def weight(i: Expr, j: Expr, panel: Expr, c: Expr, lane: Expr, *g: Expr) -> Expr:
        return _weight(conv, to_weights, i, j, c * 2 + g[0] if g else c, panel * width + lane)

    def product(p: Expr, i: Expr, j: Expr, k: Expr, c: Expr, *g: Expr) -> Expr:
        factors = (
            data(p, i, j, c * 2 + g[0] if g else c),
            weights(i, j, k // width, c, k % width, *g),
        )
        left, right = (each.astype(ir.dtype_of(anchor.buffer)) for each in factors)
        return left * right

    image = add("image", "n y x c", lambda n, y, x, c: _pixel(conv, n, y, x, c))
    weights = add(
        "weights", "i j panel pair lane g" if conv.is_integer else "i j panel c lane", weight
    )
    half = add("data_half", "p i j c", along_columns)
    data = add(
        "data", "p i j c", lambda p, i, j, c: _combine(to_data, j, lambda at: half(p, i, at, c))
    )
    summed = "pair g" if conv.is_integer else "c"
    products = add("products", f"p i j k {summed}", product, summed)
    rest = add(
        "results_half",
        "p a j k",
        lambda p, a, j, k: _combine(to_results, a, lambda at: products(p, at, j, k)),
    )
    results = add(
        "results",
        "a p b k",
        lambda a, p, b, k: _combine(to_results, b, lambda at: rest(p, a, at, k)),
    )
    n: Expr = 0
    for axis in conv.batch:
        n = n * axis.extent + axis.var
    y, x = conv.y.var, conv.x.var
    value = results(y % size, (n * down + y // size) * across + x // size, x % size, conv.k.var)
    if conv.is_integer:
        value >>= tirx.const(2, "int32")
    if getattr(anchor.init, "value", None) != 0:
        value += anchor.init
    stages.append(Stage(anchor.name, anchor.buffer, anchor.spatial_axes, value))
    return write_stages(task.func, [*task.stages[:stage], *stages, *task.stages[stage + 1 :]])


def transforms(size: int) -> tuple[Matrix, Matrix, Matrix]:
    """A', G and B', by Toom-Cook interpolation at a few small points and at infinity."""
    points = [Fraction(point) for point in _POINTS[: size + WINDOW - 2]]

    def powers(count: int) -> Matrix:
        infinity = [Fraction(power == count - 1) for power in range(count)]
        return [*([point**power for power in range(count)] for point in points), infinity]

    def with_roots(roots: Sequence[Fraction]) -> list[Fraction]:
        coefficients = [Fraction(1)] + [Fraction(0)] * len(points)
        for root in roots:
            shifted = [Fraction(0), *coefficients[:-1]]
            coefficients = [
                up - root * same for up, same in zip(shifted, coefficients, strict=True)
            ]
        return coefficients

    others = [[other for other in points if other != point] for point in points]
    scales = [
        math.prod(p - other for other in rest) for p, rest in zip(points, others, strict=True)
    ]
    return (
        [list(column) for column in zip(*powers(size), strict=True)],
        [[each / s for each in row] for row, s in zip(powers(WINDOW), [*scales, 1], strict=True)],
        [with_roots(roots) for roots in (*others, points)],
    )


def _pixel(conv: Convolution, n: Expr, y: Expr, x: Expr, c: Expr) -> Expr:
    """The image with its channels last, and zeros up to a whole number of tiles."""
    zero = tirx.const(0, ir.dtype_of(c))
    at = {conv.y.var: y, conv.x.var: x, conv.r.var: zero, conv.s.var: zero, conv.c.var: c}
    for axis in reversed(conv.batch):
        at[axis.var], n = n % axis.extent, n // axis.extent
    inside = tirx.all(y < conv.y.extent + WINDOW - 1, x < conv.x.extent + WINDOW - 1)
    pixel = ir.substitute(conv.image, at).astype(conv.dtype)
    return tirx.if_then_else(inside, pixel, tirx.const(0, conv.dtype))


def _weight(conv: Convolution, matrix: Matrix, i: Expr, j: Expr, c: Expr, k: Expr) -> Expr:
    def tap(r: int, s: int) -> Expr:
        taps = {conv.r.var: r, conv.s.var: s, conv.c.var: c, conv.k.var: last}
        at = {var: _index(value, ir.dtype_of(c)) for var, value in taps.items()}
        return ir.substitute(conv.filters, at).astype(conv.dtype)

    def entry(row: Expr, column: int) -> Expr:
        scale = 2 if conv.is_integer else 1
        return _pick(row, [_number(each[column] * scale, conv.dtype) for each in matrix])

    # Lanes past the last channel are never stored, so any weight will do for them.
    last = tirx.min(k, conv.k.extent - 1)
    rows = [_total([tap(r, s) * entry(j, s) for s in range(WINDOW)]) for r in range(WINDOW)]
    return _total([row * entry(i, r) for r, row in enumerate(rows)])


def _combine(matrix: Matrix, row: Expr, element: Callable[[int], Expr]) -> Expr:
    """One row of `matrix @ elements`. Once the loop over `row` is unrolled, no choice is left."""

    def weighted(weights: list[Fraction]) -> Expr:
        # A term of weight 1 goes first, so that each other term is one multiply-add.
        order = sorted(enumerate(weights), key=lambda each: each[1] != 1)
        terms = [(element(at), weight) for at, weight in order if weight]
        return _total([x if w == 1 else x * _number(w, ir.dtype_of(x)) for x, w in terms])

    return _pick(row, [weighted(weights) for weights in matrix])


def _pick(index: Expr, choices: list[Expr]) -> Expr:
    value = choices[-1]
    for position in reversed(range(len(choices) - 1)):
        value = tirx.Select(index == position, choices[position], value)
    return value


def _number(value: Fraction, dtype: str) -> Expr:
    return tirx.const(float(value) if dtype == "float32" else int(value), dtype)


def _total(terms: list[Expr]) -> Expr:
    return sum(terms[1:], terms[0])


def _index(value: Expr, dtype: str) -> Expr:
    return tirx.const(value, dtype) if isinstance(value, int) else value
