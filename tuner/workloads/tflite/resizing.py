"""The two resizes of an image. Where each pixel comes from is worked out as LiteRT does it."""

from collections.abc import Callable

import numpy as np
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from tuner.graph.errors import Unsupported, require
from tuner.graph.formulas import compute, literal, load, numbered
from tuner.graph.integer.scales import Array, round_away
from tuner.workloads.tflite.operation import Converter, TfliteOperation

#: LiteRT's int8 and int16 kernels hold a position with this many bits below the point.
FRACTION_BITS = 10
#: With weights of this many bits, its float32 arithmetic on uint8 pixels is exact.
EXACT_BITS = 8


def _sizes(op: TfliteOperation) -> list[tuple[int, int]]:
    """The input's and the result's extent along the rows, and along the columns."""
    sizes = op.integers(1, "a size")
    require(len(op.shape(0)) == 4, f"its input {op.shape(0)} is not an image")
    require(len(sizes) == 2 and min(sizes) > 0, f"{sizes} is not the size of an image")
    return list(zip(op.shape(0)[1:3], sizes, strict=True))


def _ratio(op: TfliteOperation, before: int, after: int) -> tuple[int, int]:
    aligns = op.option("AlignCorners", False) and after > 1
    return before - aligns, after - aligns


def _positions(op: TfliteOperation, before: int, after: int) -> tuple[Array, float]:
    """Of the result's pixels in the input, in float32, and the offset of a pixel's centre."""
    offset = 0.5 * op.option("HalfPixelCenters", False)
    scale = np.divide(*_ratio(op, before, after), dtype=np.float32)
    return (np.arange(after, dtype=np.float32) + offset) * scale, offset


def _table(op: TfliteOperation, values: Array, dtype: str) -> Callable[[Expr], Expr]:
    table = op.builder.parameter(values.astype(dtype))
    return lambda position: load(table, [position])


def _nearest(op: TfliteOperation) -> Buffer:
    def sources(before: int, after: int) -> Callable[[Expr], Expr]:
        to_whole = round_away if op.option("AlignCorners", False) else np.floor
        found = np.minimum(to_whole(_positions(op, before, after)[0]), before - 1)
        if np.array_equal(found, np.arange(after) * before // after):
            return lambda position: position * before // after
        return _table(op, found, "int32")

    x, (batch, _, _, channels), sizes = op.tensor(0), op.shape(0)[:4], _sizes(op)
    row, column = (sources(*each) for each in sizes)
    extents = numbered([batch, sizes[0][1], sizes[1][1], channels])
    return op.builder.formula(
        compute("resize", extents, lambda n, i, j, c: load(x, [n, row(i), column(j), c]))
    )


def _float_neighbours(op: TfliteOperation, before: int, after: int) -> tuple[Array, Array, Array]:
    """Each pixel's two neighbours along an axis, and the weight of the second."""
    positions, offset = _positions(op, before, after)
    positions = positions - offset
    low = np.clip(np.floor(positions), 0, before - 1)
    return low, np.clip(np.ceil(positions), 0, before - 1), positions - low


def _fixed_neighbours(op: TfliteOperation, before: int, after: int) -> tuple[Array, Array, Array]:
    one, (length, steps) = 2**FRACTION_BITS, _ratio(op, before, after)
    scale = (one * length + steps // 2) // steps
    positions = np.arange(after) * scale
    positions += (scale // 2 - one // 2) * op.option("HalfPixelCenters", False)
    low = np.clip(positions // one, 0, before - 1)
    return low, np.clip(-(-positions // one), 0, before - 1), positions / one - low


def _bilinear(op: TfliteOperation) -> Buffer:
    sizes, dtype = _sizes(op), op.operand(0).dtype
    is_both = op.option("AlignCorners", False) and op.option("HalfPixelCenters", False)
    require(not is_both, "it has both aligned corners and half-pixel centres")
    if dtype not in ("float32", "int8", "uint8"):
        raise Unsupported(f"on {dtype}")
    x = op.tensor(0)
    if all(before == after for before, after in sizes):
        return x
    find = _fixed_neighbours if dtype == "int8" else _float_neighbours
    neighbours = [find(op, *each) for each in sizes]
    if dtype == "uint8" and any((weight * 2**EXACT_BITS % 1).any() for *_, weight in neighbours):
        return _in_float32_steps(op, neighbours)
    bits = {"float32": 0, "int8": FRACTION_BITS, "uint8": EXACT_BITS}[dtype]
    for axis, each in enumerate(neighbours, 1):
        x = _along(op, x, axis, each, bits)
    if not bits:
        return x

    def nearest_whole(total: Expr) -> Expr:
        """Halves go away from zero."""
        return ((total + 2 ** (2 * bits - 1) + (total >> 31)) >> 2 * bits).astype(dtype)

    return op.builder.elementwise("round", nearest_whole, x)


def _along(
    op: TfliteOperation, x: Buffer, axis: int, neighbours: tuple[Array, Array, Array], bits: int
) -> Buffer:
    """Interpolates along one axis: in floats, or else in integers that grow by `bits`."""
    dtype, shape = "int32" if bits else "float32", list(ir.shape_of(x))
    low, high = (_table(op, each, "int32") for each in neighbours[:2])
    weight, shape[axis] = _table(op, neighbours[2] * 2**bits, dtype), len(neighbours[2])

    def element(*at: Expr) -> Expr:
        first, second = (
            load(x, [*at[:axis], side(at[axis]), *at[axis + 1 :]]).astype(dtype)
            for side in (low, high)
        )
        return first * (literal(2**bits, dtype) - weight(at[axis])) + second * weight(at[axis])

    return op.builder.formula(compute("resize", numbered(shape), element))


def _in_float32_steps(op: TfliteOperation, neighbours: list[tuple[Array, Array, Array]]) -> Buffer:
    """LiteRT's uint8 kernel, whose roundings decide the ties, so that each must be repeated."""
    rows, columns = (
        [
            (_table(op, low, "int32"), _table(op, 1 - weight, "float32")),
            (_table(op, high, "int32"), _table(op, weight, "float32")),
        ]
        for low, high, weight in neighbours
    )

    def element(n: Expr, i: Expr, j: Expr, c: Expr) -> Expr:
        terms = [
            load(op.tensor(0), [n, row(i), column(j), c]).astype("float32") * down(i) * across(j)
            for column, across in columns
            for row, down in rows
        ]
        # No term is this low, but a product that passes a maximum is not fused with its sum.
        first, *others = (tirx.Max(term, literal(-1024, "float32")) for term in terms)
        return (sum(others, first) + literal(0.5, "float32")).astype("int32").astype("uint8")

    (batch, _, _, channels), sizes = op.shape(0), [len(each[0]) for each in neighbours]
    return op.builder.formula(compute("resize", numbered([batch, *sizes, channels]), element))


CONVERTERS: dict[str, Converter] = {
    "RESIZE_BILINEAR": _bilinear,
    "RESIZE_NEAREST_NEIGHBOR": _nearest,
}
