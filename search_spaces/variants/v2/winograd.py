"""Winograd's convolution for float32 windows of any rank, length, stride, dilation and grouping.

The stages are those of version 1. At most two windows are transformed, each brought to stride 1:

- The phases of a stride, the parts of a long window and a third window become more channels.
- The phases of a dilation become more images.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import tvm_ffi
from tvm import tirx

from search_spaces import ir
from search_spaces.errors import NotApplicable
from search_spaces.ir import Expr, PrimFunc, Var
from search_spaces.linear import Linear
from search_spaces.stages import Axis, Stage, new_axis, new_stage, write_stages
from search_spaces.task import Task
from search_spaces.variants.v1 import winograd as first
from search_spaces.variants.v1.factors import bare_factors
from search_spaces.variants.v2.indices import guarded, is_number, like, simplified

# More points than these make the rounding errors grow quickly.
_LONGEST_TILE = 6
Load = Callable[..., Expr]


@dataclass(frozen=True, eq=False)
class TransformedWindow:
    """A window that reads the image at `stride * pixel + dilation * tap`, times a common factor."""

    pixel: Axis
    tap: Axis
    stride: int = 1
    dilation: int = 1

    @property
    def phases(self) -> int:
        return min(self.stride, self.tap.extent)

    @property
    def parts(self) -> int:
        taps = -(-self.tap.extent // self.stride)
        return 1 if taps < _LONGEST_TILE else -(-taps // 4)

    @property
    def taps(self) -> int:
        """The length of the window that is transformed."""
        return -(-self.tap.extent // (self.stride * self.parts))

    def size(self, wanted: int) -> int:
        """The results of one tile."""
        return min(wanted, _LONGEST_TILE + 1 - self.taps, -(-self.pixel.extent // self.dilation))

    def side(self, wanted: int) -> int:
        return self.size(wanted) + self.taps - 1

    def tiles(self, wanted: int) -> int:
        return -(-self.pixel.extent // (self.dilation * self.size(wanted)))


@dataclass(frozen=True, eq=False)
class AnyConvolution:
    """A sum of `image * filters` over `summed` and two windows. The first may have one tap."""

    image: Expr
    filters: Expr
    batch: tuple[Axis, ...]
    slides: tuple[TransformedWindow, TransformedWindow]
    outputs: tuple[Axis, ...]
    summed: tuple[Axis, ...]
    groups: int

    @property
    def batch_parts(self) -> list[int]:
        return [*(axis.extent for axis in self.batch), *(each.dilation for each in self.slides)]

    @property
    def channel_parts(self) -> list[int]:
        """What one group's channels are made of, outermost first."""
        windows = [n for each in self.slides for n in (each.parts, each.phases)]
        summed = [axis.extent for axis in self.summed]
        return [*summed[:-1], *windows, *summed[-1:]]

    @property
    def filter_count(self) -> int:
        return math.prod(axis.extent for axis in self.outputs)

    def tiles(self, size: int) -> int:
        return math.prod(self.batch_parts) * math.prod(each.tiles(size) for each in self.slides)

    def points(self, size: int) -> int:
        return math.prod(each.side(size) for each in self.slides)

    def taps_at(self, channel: Sequence[Expr], taps: Sequence[Expr | int]) -> dict[Var, Expr]:
        """The reduction axes for the digits of a channel and the taps of the short windows."""
        outer = len(self.summed[:-1])
        own = [*channel[:outer], *channel[outer + 4 :]]
        at = dict(zip((axis.var for axis in self.summed), own, strict=True))
        for number, (slide, tap) in enumerate(zip(self.slides, taps, strict=True)):
            part, phase = channel[outer + 2 * number : outer + 2 * number + 2]
            at[slide.tap.var] = (part * slide.taps + tap) * slide.stride + phase
        return at


def read_convolution(stage: Stage, is_constant: Callable[[ir.Buffer], bool]) -> AnyConvolution:
    """Raises NotApplicable unless the stage is a float32 convolution with constant filters."""
    loads = sorted(bare_factors(stage), key=lambda load: is_constant(load.source))
    is_plain = loads and all(ir.dtype_of(each) == "float32" for each in (*loads, stage.value))
    if not is_plain or ir.collect(stage.value, tirx.Cast) or not is_constant(loads[1].source):
        raise NotApplicable("it is not a float32 convolution with constant filters")
    image, filters = (simplified(load, stage.axes) for load in loads)
    in_image, in_filters = ir.variables_in(image), ir.variables_in(filters)
    long = [axis for axis in stage.axes if axis.extent > 1]
    slides = [
        slide
        for index in image.indices
        if (slide := _read_slide(index, long, image)) and slide.pixel.var not in in_filters
    ][-2:]
    if not slides:
        raise NotApplicable("it has no window that is longer than its stride")
    taken = [axis for each in slides for axis in (each.pixel, each.tap)]
    outputs = [a for a in long if not a.reduces and a.var in in_filters]
    batch = [a for a in long if not a.reduces and a not in (*outputs, *taken)]
    offset = Linear.offset_in(image.source, image.indices)
    summed = [a for a in long if a.reduces and a not in taken]
    # Channels come last, even if a window has shorter steps.
    summed.sort(key=lambda a: (a.extent, -abs(offset.stride(a.var) or 0)))
    groups = 1
    for axis in (each for each in outputs if each.var in in_image):
        sizes = [n.b for n in ir.collect(image, tirx.FloorDiv) if n.a.same_as(axis.var)]
        rest = tvm_ffi.structural_map(
            image, (tirx.FloorDiv, lambda n, var=axis.var: n.b if n.a.same_as(var) else n)
        )
        if len(outputs) > 1 or len(sizes) != 1 or axis.var in ir.variables_in(rest):
            raise NotApplicable("its filters do not fall into groups that share their inputs")
        groups = axis.extent // int(sizes[0]) if axis.extent % int(sizes[0]) == 0 else 0
    if not groups or not outputs:
        raise NotApplicable("its filters do not fall into groups that share their inputs")
    dtype = ir.dtype_of(long[0].var)
    none = TransformedWindow(new_axis("y", 1, dtype), new_axis("r", 1, dtype))
    pair = (slides[0], slides[1]) if len(slides) > 1 else (none, slides[0])
    return AnyConvolution(image, filters, tuple(batch), pair, tuple(outputs), tuple(summed), groups)


def _read_slide(index: Expr, axes: Sequence[Axis], image: Expr) -> TransformedWindow | None:
    linear = Linear.of(index)
    used = sorted((a for a in axes if linear.coefficient(a.var) > 0), key=lambda a: a.reduces)
    if len(linear.terms) != 2 or [axis.reduces for axis in used] != [False, True]:
        return None
    if any(sum(a.var in ir.variables_in(at) for at in image.indices) > 1 for a in used):
        return None
    steps = [linear.coefficient(axis.var) for axis in used]
    slide = TransformedWindow(used[0], used[1], *(step // math.gcd(*steps) for step in steps))
    return slide if 1 in (slide.stride, slide.dilation) and slide.taps > 1 else None


def rewrite(task: Task, *, stage: int, image: int, size: int, width: int) -> PrimFunc:
    """`image` is the position of a factor. The weights lie in panels of `width` filters."""
    anchor = task.stages[stage]
    pixels = bare_factors(anchor)[image].source
    conv = read_convolution(anchor, lambda buffer: not buffer.same_as(pixels))
    dtype, (down, across) = ir.dtype_of(conv.outputs[0].var), conv.slides
    depth, per_group = math.prod(conv.channel_parts), conv.filter_count // conv.groups
    tile_parts = [*conv.batch_parts, down.tiles(size), across.tiles(size)]
    channel_parts = [conv.groups, *conv.channel_parts]
    (rows_out, rows_weights, rows_data), (out, weights_matrix, data_matrix) = (
        transforms(each.size(size), each.taps) for each in conv.slides
    )
    extents = {
        **{
            "i": down.side(size),
            "j": across.side(size),
            "a": down.size(size),
            "b": across.size(size),
        },
        **{"p": conv.tiles(size), "c": depth * conv.groups, "d": depth, "k": conv.filter_count},
        **{"panel": -(-conv.filter_count // width), "lane": width},
        **{
            name: s.tiles(size) * s.size(size) + s.taps - 1
            for name, s in zip("yx", conv.slides, strict=True)
        },
        **{f"n{i}": extent for i, extent in enumerate(conv.batch_parts)},
        **{f"c{i}": extent for i, extent in enumerate(channel_parts)},
    }
    stages: list[Stage] = []

    def add(name: str, axes: Sequence[str], value: Load, summed: str = "") -> Load:
        new = [new_axis(axis, extents[axis], dtype, reduces=axis == summed) for axis in axes]
        formula = simplified(value(*(axis.var for axis in new)), new)
        stages.append(
            made := new_stage(name, new, formula, *(("sum", like(0, formula)) if summed else ()))
        )
        return lambda *at: tirx.BufferLoad(made.buffer, [first._index(i, dtype) for i in at])

    def pixel(*at: Expr) -> Expr:
        count = len(conv.batch)
        place = {axis.var: index for axis, index in zip(conv.batch, at, strict=False)}
        for number, slide in enumerate(conv.slides):
            place[slide.pixel.var] = at[count + 2 + number] * slide.dilation + at[count + number]
        place[conv.outputs[0].var] = at[count + 4] * per_group
        load = ir.substitute(conv.image, place | conv.taps_at(at[count + 5 :], (0, 0)))
        inside = [i < n for i, n in zip(load.indices, ir.shape_of(load.source), strict=True)]
        return guarded(tirx.all(*inside), load, like(0, load))

    def weight(i: Expr, j: Expr, panel: Expr, d: Expr, lane: Expr) -> Expr:
        # Lanes past the last filter are never stored, so any weight will do for them.
        k = tirx.min(panel * width + lane, conv.filter_count - 1)
        filters = zip(conv.outputs, _digits(k, [a.extent for a in conv.outputs]), strict=True)
        place = {axis.var: index for axis, index in filters}

        def tap(r: int, s: int) -> Expr:
            at = conv.taps_at(_digits(d, conv.channel_parts), (r, s))
            inside = tirx.all(*(at[each.tap.var] < each.tap.extent for each in conv.slides))
            return guarded(
                inside, ir.substitute(conv.filters, place | at), tirx.const(0, "float32")
            )

        def entry(matrix: first.Matrix, row: Expr, column: int) -> Expr:
            return first._pick(row, [first._number(each[column], "float32") for each in matrix])

        lines = [
            first._total([tap(r, s) * entry(weights_matrix, j, s) for s in range(across.taps)])
            for r in range(down.taps)
        ]
        return first._total([line * entry(rows_weights, i, r) for r, line in enumerate(lines)])

    def along_columns(p: Expr, i: Expr, j: Expr, c: Expr) -> Expr:
        *n, top, left = _digits(p, tile_parts)
        top, left, channel = top * extents["a"], left * extents["b"], _digits(c, channel_parts)
        return first._combine(rows_data, i, lambda row: padded(*n, top + row, left + j, *channel))

    def product(p: Expr, i: Expr, j: Expr, k: Expr, d: Expr) -> Expr:
        return data(p, i, j, k // per_group * depth + d) * weights(i, j, k // width, d, k % width)

    def combined(matrix: first.Matrix, source: Load, dimension: int, order: str) -> Load:
        """One matrix product along a dimension of `source`, whose indices are in `order`."""

        def value(*at: Expr) -> Expr:
            own = [at[int(position)] for position in order]
            before, after = own[:dimension], own[dimension + 1 :]
            return first._combine(matrix, own[dimension], lambda n: source(*before, n, *after))

        return value

    images, channels = (
        [name for name in extents if name[0] == x and name[1:].isdigit()] for x in "nc"
    )
    padded = add("image", [*images, "y", "x", *channels], pixel)
    weights = add("weights", ["i", "j", "panel", "d", "lane"], weight)
    half = add("data_half", "pijc", along_columns)
    data = add("data", "pijc", combined(data_matrix, half, 2, "0123"))
    products = add("products", "pijkd", product, "d")
    rest = add("results_half", "pajk", combined(rows_out, products, 1, "0123"))
    results = add("results", "apbk", combined(out, rest, 2, "1023"))
    y, x = (
        each.pixel.var // each.dilation if each.pixel in anchor.axes else 0 for each in conv.slides
    )
    phases = [each.pixel.var % each.dilation if each.dilation > 1 else 0 for each in conv.slides]
    tile = [*(axis.var for axis in conv.batch), *phases, y // extents["a"], x // extents["b"]]
    k = _flat([axis.var for axis in conv.outputs], [axis.extent for axis in conv.outputs])
    value = results(y % extents["a"], _flat(tile, tile_parts), x % extents["b"], k)
    value = value if is_number(anchor.init, 0) else value + anchor.init
    stages.append(Stage(anchor.name, anchor.buffer, anchor.spatial_axes, value))
    return write_stages(task.func, [*task.stages[:stage], *stages, *task.stages[stage + 1 :]])


def transforms(size: int, taps: int) -> tuple[first.Matrix, first.Matrix, first.Matrix]:
    """A', G and B' of F(size, taps). B' and the scales in G depend only on the number of points."""
    side = size + taps - 1
    if side == 1:
        return [[Fraction(1)]], [[Fraction(1)]], [[Fraction(1)]]
    _, scaled, to_data = first.transforms(side - first.WINDOW + 1)
    points = [row[1] / row[0] for row in scaled[:-1]]

    def powers(count: int) -> first.Matrix:
        infinity = [Fraction(power == count - 1) for power in range(count)]
        return [*([point**power for power in range(count)] for point in points), infinity]

    scales = [*(row[0] for row in scaled[:-1]), Fraction(1)]
    to_weights = [[each * s for each in row] for row, s in zip(powers(taps), scales, strict=True)]
    return [list(column) for column in zip(*powers(size), strict=True)], to_weights, to_data


def _digits(index: Expr, extents: Sequence[int]) -> list[Expr]:
    return [index // math.prod(extents[i + 1 :]) % n for i, n in enumerate(extents)]


def _flat(digits: Sequence[Expr], extents: Sequence[int]) -> Expr:
    return sum(digit * math.prod(extents[i + 1 :]) for i, digit in enumerate(digits))
