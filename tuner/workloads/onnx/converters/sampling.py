"""Operators that read an image at coordinates which are data."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from tuner.graph.builder import GraphBuilder
from tuner.graph.errors import Unsupported, require
from tuner.graph.formulas import INDEX, index, literal, load
from tuner.graph.operators.boxes import BoxMeans, within
from tuner.graph.operators.products import BiasAdd, MatMul
from tuner.workloads.onnx.converters.activations import like
from tuner.workloads.onnx.converters.windows import channels_first, windows_of
from tuner.workloads.onnx.node import OnnxNode
from tuner.workloads.onnx.table import converter

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_CUBIC = -0.75


@dataclass(frozen=True)
class _Taps:
    """The pixels of one axis around some coordinates. Each tensor has the taps as its last axis.

    A pixel outside the image has the index -1, and counts as zero.
    """

    pixels: Buffer
    weights: Buffer


def _mirrored(x: Expr, low: float, high: float) -> Expr:
    if low == high:
        return like(low, x)
    period, distance = like(2 * (high - low), x), tirx.abs(x - like(low, x))
    rest = distance - tirx.floor(distance / period) * period
    return tirx.Min(rest, period - rest) + like(low, x)


def _taps(
    builder: GraphBuilder,
    coordinates: Buffer,
    extent: int,
    mode: str,
    fold: Callable[[Expr], Expr] = lambda pixel: pixel,
) -> _Taps:
    """`fold` moves a pixel, as a float, from outside the image into it."""
    count, shape = _TAPS[mode], builder.shape(coordinates)

    def centre(at: Sequence[Expr]) -> tuple[Expr, Expr]:
        """A coordinate, and the pixel of one of its taps."""
        x = load(coordinates, at[:-1])
        offset = (at[-1] - (count - 1) // 2).astype(ir.dtype_of(x))
        return x, tirx.nearbyint(x) if mode == "nearest" else tirx.floor(x) + offset

    def pixel(*at: Expr) -> Expr:
        whole = within(fold(centre(at)[1]), -1, extent).astype(INDEX)
        return tirx.Select(whole < index(extent), whole, index(-1))

    def weight(*at: Expr) -> Expr:
        d = tirx.abs(operator.sub(*centre(at)))
        if mode != "cubic":
            return like(1, d) - d if mode == "linear" else like(1, d)
        near = (d * like(_CUBIC + 2, d) - like(_CUBIC + 3, d)) * d * d + like(1, d)
        far = (((d - like(5, d)) * d + like(8, d)) * d - like(4, d)) * like(_CUBIC, d)
        return tirx.Select(d < like(1, d), near, far)

    full = (*shape, count)
    return _Taps(builder.compute("pixels", full, pixel), builder.compute("weights", full, weight))


def _sample(x: Buffer, leading: Sequence[Expr], axes: Sequence[tuple[_Taps, list[Expr]]]) -> Expr:
    """One weighted pixel. `axes` has each spatial axis's taps, and the place in those."""
    pixels = [load(taps.pixels, at) for taps, at in axes]
    is_inside = functools.reduce(tirx.And, (index(0) <= pixel for pixel in pixels))
    weighted = (load(taps.weights, at) for taps, at in axes)
    value = functools.reduce(tirx.Mul, weighted, load(x, [*leading, *pixels]))
    return tirx.Select(is_inside, value, like(0, x))


@converter("GridSample")
def _grid_sample(
    node: OnnxNode, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Buffer:
    builder, mode = node.builder, mode.removeprefix("bi")
    (batch, channels, *image), (*points, rank) = node.shape(), node.shape(1)
    if "float" not in node.dtype():
        raise Unsupported(f"on {node.dtype()}")
    is_known = mode in _TAPS and padding_mode in ("zeros", "border", "reflection")
    require(is_known, f"it has the mode {mode!r} and the padding {padding_mode!r}")
    fits = rank == len(image) == len(points) - 1 and points[0] == batch
    require(fits, f"its grid {node.shape(1)} does not suit its input {node.shape()}")
    x = node.wide()
    grid = builder.cast(node.tensor(1), ir.dtype_of(x))

    def taps_along(axis: int) -> _Taps:
        extent, margin = image[axis], 0 if align_corners else 0.5

        def fold(place: Expr) -> Expr:
            if padding_mode == "reflection":
                return _mirrored(place, -margin, extent - 1 + margin)
            return within(place, 0, extent - 1) if padding_mode == "border" else place

        def coordinate(*at: Expr) -> Expr:
            share = load(grid, [*at, rank - 1 - axis]) + like(1, x)
            if align_corners:
                place = share * like(0.5, x) * like(extent - 1, x)
            else:
                place = (share * like(extent, x) - like(1, x)) * like(0.5, x)
            return within(place, -(2**23), 2**23)

        return _taps(builder, builder.compute("grid", points, coordinate), extent, mode, fold)

    axes = list(map(taps_along, range(rank)))

    def term(n: Expr, c: Expr, *at: Expr) -> Expr:
        places = ([n, *at[:rank], tap] for tap in at[rank:])
        return _sample(x, [n, c], list(zip(axes, places, strict=True)))

    shape = (batch, channels, *points[1:])
    return node.narrow(builder.reduce("grid_sample", shape, [_TAPS[mode]] * rank, term))


@converter("RoiAlign")
def _roi_align(
    node: OnnxNode,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Buffer:
    """In the mode `max`, ONNX takes the largest of the weighted pixels."""
    if sampling_ratio <= 0 and mode == "max":
        raise Unsupported("in the mode max without a sampling_ratio")
    builder, x, boxes, images = node.builder, node.wide(), node.wide(1), node.tensor(2)
    (_, channels, *image), bins = node.shape(), (output_height, output_width)
    require(len(image) == 2 and node.shape(1) == (*node.shape(2), 4), "its boxes do not suit it")
    is_centred = coordinate_transformation_mode == "half_pixel" and node.opset >= 16

    def span(box: Expr, axis: int) -> tuple[Expr, Expr]:
        """Where a box starts, and the size of its cells."""
        start, end = (
            load(boxes, [box, corner - axis]) * like(spatial_scale, x) - like(is_centred / 2, x)
            for corner in (1, 3)
        )
        length = end - start if is_centred else tirx.Max(end - start, like(1, x))
        return start, length / like(bins[axis], x)

    def span_field(box: Expr, axis: Expr, field: Expr) -> Expr:
        down, across = (tirx.Select(field < index(1), *span(box, each)) for each in (0, 1))
        return tirx.Select(axis < index(1), down, across)

    if sampling_ratio <= 0:
        spans = builder.compute("boxes", (node.shape(1)[0], 2, 2), span_field)
        return node.narrow(builder.add(BoxMeans(bins), x, builder.cast(images, INDEX), spans))

    def taps_along(axis: int) -> _Taps:
        def coordinate(box: Expr, cell: Expr, sample: Expr) -> Expr:
            (start, size), dtype = span(box, axis), ir.dtype_of(x)
            inner = (sample.astype(dtype) + like(0.5, x)) * size / like(sampling_ratio, x)
            return start + cell.astype(dtype) * size + inner

        def snapped(place: Expr) -> Expr:
            is_near = tirx.And(like(-1, x) <= place, place <= like(image[axis], x))
            return tirx.Select(is_near, within(place, 0, image[axis] - 1), like(-2, x))

        places = builder.compute(
            "boxes", (node.shape(1)[0], bins[axis], sampling_ratio), coordinate
        )
        return _taps(builder, builder.elementwise("clip", snapped, places), image[axis], "linear")

    rows, columns = taps_along(0), taps_along(1)

    def term(box: Expr, c: Expr, i: Expr, j: Expr, *inner: Expr) -> Expr:
        axes = [(rows, [box, i, *inner[:2]]), (columns, [box, j, *inner[2:]])]
        return _sample(x, [load(images, [box]), c], axes)

    shape, over = (node.shape(1)[0], channels, *bins), [sampling_ratio, 2] * 2
    if mode == "max":
        return node.narrow(builder.reduce("roi_align", shape, over, term, "max"))
    total = builder.reduce("roi_align", shape, over, term)
    return node.narrow(node.apply("Div", total, float(sampling_ratio**2)))


@converter("MaxRoiPool")
def _max_roi_pool(
    node: OnnxNode, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Buffer:
    """The maximum along rows comes first, and then that of its columns. An empty cell is zero."""
    builder, x, boxes = node.builder, node.wide(), node.wide(1)
    (_, channels, height, width), (count, _), (rows, columns) = (
        node.shape(),
        node.shape(1),
        pooled_shape,
    )
    lowest = literal(-float("inf"), ir.dtype_of(x))

    def bounds(axis: int) -> Buffer:
        def bound(box: Expr, cell: Expr, is_end: Expr) -> Expr:
            scaled = (load(boxes, [box, k - axis]) * like(spatial_scale, x) for k in (2, 4))
            start, end = (tirx.trunc(v + tirx.copysign(like(0.5, x), v)) for v in scaled)
            size = tirx.Max(end - start + like(1, x), like(1, x)) / like(pooled_shape[axis], x)
            edge = (cell + is_end).astype(ir.dtype_of(x)) * size
            whole = tirx.Select(index(0) < is_end, tirx.ceil(edge), tirx.floor(edge)) + start
            return within(whole, 0, (height, width)[axis]).astype(INDEX)

        return builder.compute("bounds", (count, pooled_shape[axis], 2), bound)

    def inside(table: Buffer, box: Expr, cell: Expr, at: Expr) -> Expr:
        return tirx.And(load(table, [box, cell, 0]) <= at, at < load(table, [box, cell, 1]))

    def along_row(box: Expr, c: Expr, y: Expr, j: Expr, k: Expr) -> Expr:
        image = within(load(boxes, [box, 0]), 0, node.shape()[0]).astype(INDEX)
        return tirx.Select(inside(across, box, j, k), load(x, [image, c, y, k]), lowest)

    def along_column(box: Expr, c: Expr, i: Expr, j: Expr, k: Expr) -> Expr:
        return tirx.Select(inside(down, box, i, k), load(partial, [box, c, k, j]), lowest)

    def result(box: Expr, c: Expr, i: Expr, j: Expr) -> Expr:
        tests = [load(t, [box, n, 0]) < load(t, [box, n, 1]) for t, n in ((down, i), (across, j))]
        return tirx.Select(tirx.And(*tests), load(maxima, [box, c, i, j]), like(0, x))

    down, across, shape = bounds(0), bounds(1), (count, channels, rows, columns)
    partial = builder.reduce(
        "roi_pool", (count, channels, height, columns), [width], along_row, "max"
    )
    maxima = builder.reduce("roi_pool", shape, [height], along_column, "max")
    return node.narrow(builder.compute("roi_pool", shape, result))


@converter("DeformConv")
def _deformable_convolution(
    node: OnnxNode,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Buffer:
    """The moved windows are sampled into rows, which then meet the weights in a product."""
    builder, x, (batch, channels, *image) = node.builder, node.wide(), node.shape()
    filters, depth, *taps = node.shape(1)
    windows, rank = windows_of(image, taps, strides, dilations, pads), len(image)
    sizes = [window.positions(extent) for window, extent in zip(windows, image, strict=True)]
    require(channels == depth * group and channels % offset_group == 0, "its groups do not fit")
    points = (batch, offset_group, *taps, *sizes)
    offsets = builder.reshape(node.wide(2), (batch, offset_group, *taps, rank, *sizes))
    mask = builder.reshape(node.wide(4), points) if node.has(4) else None

    def taps_along(axis: int) -> _Taps:
        def coordinate(*at: Expr) -> Expr:
            window, offset = windows[axis], load(offsets, [*at[:-rank], axis, *at[-rank:]])
            start = window.at(at[axis - rank], at[2 + axis]) - window.before
            return within(start.astype(ir.dtype_of(x)) + offset, -2, image[axis] + 1)

        return _taps(builder, builder.compute("offsets", points, coordinate), image[axis], "linear")

    axes = list(map(taps_along, range(rank)))

    def term(n: Expr, g: Expr, *rest: Expr) -> Expr:
        out, c, inner = rest[:rank], g * depth + rest[rank], rest[rank + 1 :]
        point = [n, c // (channels // offset_group), *inner[:rank], *out]
        places = ([*point, tap] for tap in inner[rank:])
        value = _sample(x, [n, c], list(zip(axes, places, strict=True)))
        return value if mask is None else value * load(mask, point)

    rows = builder.reduce("deform", (batch, group, *sizes, depth, *taps), [2] * rank, term)
    weights = builder.transpose(
        builder.reshape(node.wide(1), (group, filters // group, -1)), (0, 2, 1)
    )
    rows = builder.reshape(rows, (batch, group, -1, builder.shape(weights)[1]))
    sums = builder.transpose(builder.add(MatMul(), rows, weights), (0, 2, 1, 3))
    sums = builder.reshape(sums, (batch, *sizes, filters))
    sums = builder.add(BiasAdd(), sums, node.wide(3)) if node.has(3) else sums
    return channels_first(builder, node.narrow(sums))
