"""The variant that gives a task's layers to the chip.

weights = the weights in whole tiles          once, if they are constant
input = the input with its channels regrouped  on the host, if the DMA cannot read it as it lies
one block that runs all the layers             printed as C by `printing`
result = the result, ungrouped                 likewise
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter
from tvm import s_tir, tirx

from search_spaces import ir
from search_spaces.accelerator.fields import ceil_div
from search_spaces.accelerator.layers.layer import (
    Layer,
    LayerRun,
    LayerTiling,
    Link,
    listed_layers,
    runs_of,
)
from search_spaces.accelerator.layers.recognition import RecognisedLayer
from search_spaces.accelerator.rows import RowChip
from search_spaces.ir import Buffer, Expr, PrimFunc
from search_spaces.stages import Stage, new_axis, new_stage, write_stages
from search_spaces.task import Task
from search_spaces.variants.v1.inlining import FrozenFlow

#: The annotation of the block that the chip runs. It lists BoundRuns.
RUNS_ANNOTATION = "tuner.runs"
_Element = Callable[..., Expr]


@dataclass(frozen=True)
class WeightForm:
    """The shape of a chip's tiles of weights, and how they lie in main memory.

    A tile has `rows` rows of `lanes` elements, with a line every `pitch`. Its lines run along the
    columns, or `by_depth`. With `side_by_side`, the tiles of one tile of columns share their rows.
    """

    depth: int
    columns: int
    channel_width: int
    window: Sequence[int]
    rows: int
    lanes: int
    pitch: int
    by_depth: bool
    side_by_side: bool
    input_dtype: str
    loads_bias: bool

    @classmethod
    def of(cls, chip: RowChip) -> "WeightForm":
        return cls(
            *(chip.depth, chip.columns, chip.channel_width or 0, list(chip.window)),
            *(chip.weight_rows, chip.lanes["weight"], chip.weight_pitch),
            chip.product.transposed_b or chip.product.kind == "dot",
            chip.loads["weight"].cuts_tiles,
            chip.product.dtypes["a"],
            "output" in chip.loads,
        )

    def widths(self, layer: Layer) -> tuple[int, int]:
        mixes = layer.kind == "conv"
        return (self.depth, self.columns) if mixes else (self.channel_width, self.channel_width)


@dataclass(frozen=True)
class ImageView:
    """An image in one of the block's buffers, with the elements between its parts."""

    buffer: int
    image: int
    line: int
    pixel: int
    tile: int
    offset: int = 0


@dataclass(frozen=True)
class BoundRun:
    """A layer's run with its arrays. An image that stays on chip is left out."""

    run: LayerRun
    tiling: LayerTiling
    images: dict[str, ImageView] = field(default_factory=dict)
    buffers: dict[str, int] = field(default_factory=dict)


_RUNS = TypeAdapter(list[BoundRun])


def is_chip_block(statement: Any) -> bool:
    is_block = isinstance(statement, s_tir.SBlockRealize)
    return is_block and RUNS_ANNOTATION in statement.block.annotations


def bound_runs(block: Any) -> list[BoundRun]:
    """What the chip runs for a block, or nothing. Buffers are counted in `reads`, then `writes`."""
    text = block.annotations.get(RUNS_ANNOTATION)
    return _RUNS.validate_json(str(text)) if text else []


def rewrite(
    task: Task,
    *,
    weights: Mapping[str, Any],
    links: Sequence[Link],
    tilings: Sequence[Mapping[str, Any]],
    channel_blocks: Sequence[int],
) -> PrimFunc:
    """`channel_blocks` has the channels that lie together in the host's copy of each end, or 0."""
    rewriter = _ChainRewriter(task, WeightForm(**weights))
    runs = runs_of(rewriter.layers, links, rewriter.form.input_dtype)
    for run, tiling in zip(runs, tilings, strict=True):
        is_last = run is runs[-1]
        rewriter.add(run, LayerTiling(**tiling), channel_blocks[0], channel_blocks[1], is_last)
    return rewriter.function()


class _ChainRewriter:
    """The builder of one task's function, run by run."""

    def __init__(self, task: Task, form: WeightForm) -> None:
        self._task, self.form, self.layers = task, form, listed_layers(task.func)
        self._found = None if self.layers else RecognisedLayer(task, takes_bias=form.loads_bias)
        self.layers = [self._found.layer] if self._found else self.layers
        self._before: list[Stage] = list(self._found.before) if self._found else []
        self._after: list[Stage] = list(self._found.after) if self._found else []
        self._buffers: list[Buffer] = []
        self._written: list[Buffer] = []
        self._bound: list[BoundRun] = []

    def add(
        self, run: LayerRun, tiling: LayerTiling, input_block: int, result_block: int, is_last: bool
    ) -> None:
        layer, found, params = run.layer, self._found, self._task.func.params
        arrays = {name: params[position] for name, position in layer.arrays.items()}
        bound = BoundRun(run, tiling)
        for name in [] if run.reads_chip else ["x0", "x1"][: layer.inputs]:
            source = (
                found.source if found else arrays.get(name, next(reversed(self._written), None))
            )
            block = input_block if found or name in arrays else 0
            bound.images.update(self._input(name, layer, source, block, tiling.pack))
        if found or "weights" in arrays:
            element = found.weight if found else _weight_of(layer, arrays["weights"])
            dtype = found.weight_dtype if found else ir.dtype_of(arrays["weights"])
            arrays["weights"] = self._packed_weights(layer, tiling.pack, element, dtype)
        if layer.has_bias:
            arrays["bias"] = self._in_whole_tiles(layer, found.bias if found else arrays["bias"])
        if is_last and result_block and layer.output and layer.output.per_channel:
            for name in [name for name in ("multipliers", "shifts") if name in arrays]:
                arrays[name] = self._in_whole_tiles(layer, arrays[name])
        bound.buffers.update({n: self._number(b) for n, b in arrays.items() if n[0] != "x"})
        if not run.writes_chip:
            bound.images["out"] = self._result(layer, result_block * is_last, is_last)
        self._bound.append(bound)

    def function(self) -> PrimFunc:
        task, reads = self._task, [each for each in self._buffers if each not in set(self._written)]
        flow = FrozenFlow.of(task.func, task.constants, self._after) if self._after else None
        after = flow.without(flow.worth_inlining()).stages if flow else ()
        needed = {*reads, *(source for stage in after for source in stage.sources)}
        before: list[Stage] = []
        for stage in reversed(self._before):
            if stage.buffer in needed or stage.buffer in set(task.func.params):
                needed.update(stage.sources)
                before.insert(0, stage)
        stand_in = self._stage("chip", [1], lambda _: tirx.const(0), kept=False)
        func = write_stages(task.func, [*before, stand_in, *after])
        root, params = func.body.block, set(func.params)
        statements = ir.statements_of(root.body)
        statements[len(before)] = self._chip_block(reads)
        allocated = [each for each in root.alloc_buffers if not each.same_as(stand_in.buffer)]
        allocated += [each for each in self._written if each not in params]
        root = ir.replace_block(root, body=ir.sequence(statements), alloc_buffers=allocated)
        return func.with_body(s_tir.SBlockRealize([], True, root))

    def _chip_block(self, reads: list[Buffer]) -> Any:
        order = {buffer: i for i, buffer in enumerate([*reads, *self._written])}
        place = [order[buffer] for buffer in self._buffers]
        runs = [
            replace(
                each,
                images={n: replace(v, buffer=place[v.buffer]) for n, v in each.images.items()},
                buffers={name: place[number] for name, number in each.buffers.items()},
            )
            for each in self._bound
        ]
        pointers = [each.access_ptr("r" if i < len(reads) else "rw") for each, i in order.items()]
        block = s_tir.SBlock(
            [],
            list(map(ir.whole_region, reads)),
            list(map(ir.whole_region, self._written)),
            "chip",
            tirx.Evaluate(tirx.call_extern("int32", "tuner_run_layer", *pointers)),
            annotations={RUNS_ANNOTATION: _RUNS.dump_json(runs).decode()},
        )
        return s_tir.SBlockRealize([], True, block)

    def _number(self, buffer: Buffer) -> int:
        if buffer not in set(self._buffers):
            self._buffers.append(buffer)
        return next(i for i, each in enumerate(self._buffers) if each.same_as(buffer))

    def _stage(
        self, name: str, shape: Sequence[int], element: _Element, kept: bool = True
    ) -> Stage:
        axes = [new_axis(f"d{i}", extent, "int32") for i, extent in enumerate(shape)]
        value = element(*(a.var if a.extent > 1 else tirx.const(0, "int32") for a in axes))
        stage = new_stage(f"{name}{len(self._before)}", axes, value)
        self._before += [stage] * kept
        return stage

    def _view(self, buffer: Buffer, shape: Sequence[int], block: int, tile: int) -> ImageView:
        """Of an image of this shape that lies as (images, blocks, lines, pixels, `block`)."""
        _, height, width, channels = shape
        plane, blocks = height * width * block, ceil_div(channels, block)
        steps = plane * blocks, width * block, block, plane if blocks > 1 else tile
        return ImageView(self._number(buffer), *steps)

    def _input(
        self, name: str, layer: Layer, source: Buffer, block: int, packs: bool
    ) -> dict[str, ImageView]:
        shape = layer.batch, layer.y.extent, layer.x.extent, layer.channels
        pixel = self._found.pixel if self._found else _element_of(source, shape)
        dtype, tile = ir.dtype_of(source), self.form.widths(layer)[0]

        def regrouped(image: Expr, group: Expr, y: Expr, x: Expr, lane: Expr) -> Expr:
            channel = group * block + lane
            tests = [channel < layer.channels] * bool(layer.channels % block)
            return _where(tests, pixel(image, y, x, channel), 0, dtype)

        if block:
            copy = [shape[0], ceil_div(layer.channels, block), *shape[1:3], block]
            source = self._stage("regrouped", copy, regrouped).buffer
        view = self._view(source, shape, block or layer.channels, tile)
        if not packs:
            return {name: view}
        (left, right), slide, channels = layer.edges, layer.x, layer.channels
        offset = (left * slide.stride - slide.before) * channels
        views = {name: replace(view, pixel=slide.stride * channels, offset=offset)}

        def edge(image: Expr, y: Expr, number: Expr, tap: Expr, channel: Expr) -> Expr:
            position = tirx.Select(number < left, number, number + (slide.positions - left - right))
            x = position * slide.stride + tap - slide.before
            return _where(
                [x >= 0, x < slide.extent], pixel(image, y, x, channel), layer.fill, dtype
            )

        if left + right:
            edges = self._stage("edges", [*shape[:2], left + right, slide.taps, channels], edge)
            wide = slide.taps * channels
            views["edges"] = self._view(edges.buffer, [*shape[:2], left + right, wide], wide, tile)
        return views

    def _result(self, layer: Layer, block: int, is_last: bool) -> ImageView:
        shape, found, params = layer.result_shape, self._found, self._task.func.params
        result = found.result if found else params[self._task.outputs[0]]
        dtype, target = ir.dtype_of(result) if is_last else self.form.input_dtype, result
        if block or not is_last:
            lanes = block or layer.filters
            stored = [shape[0], ceil_div(layer.filters, lanes), *shape[1:3], lanes]
            target = tirx.decl_buffer(stored, dtype, f"stored{len(self._written)}", layout=None)
        if block:
            axes = [new_axis(f"d{i}", n, "int32") for i, n in enumerate(ir.shape_of(result))]
            plain = Stage("unpacked", result, tuple(axes), tirx.const(0)), [a.var for a in axes]
            stage, (image, y, x, column) = found.result_stage() if found else plain
            at = [image, column // block, y, x, column % block]
            if block >= layer.filters:
                at = [image, 0, y, x, column]
            self._after.insert(0, replace(stage, value=tirx.BufferLoad(target, at)))
        self._written.append(target)
        return self._view(target, shape, block or layer.filters, self.form.widths(layer)[1])

    def _in_whole_tiles(self, layer: Layer, vector: Buffer) -> Buffer:
        """A vector along the columns, for a chip that cannot take part of a tile."""
        tile = self.form.widths(layer)[1]
        if layer.filters % tile == 0:
            return vector
        return self._stage(
            "columns",
            [ceil_div(layer.filters, tile) * tile],
            lambda k: _where(
                [k < layer.filters], tirx.BufferLoad(vector, [k]), 0, ir.dtype_of(vector)
            ),
        ).buffer

    def _packed_weights(self, layer: Layer, packs: bool, element: _Element, dtype: str) -> Buffer:
        """For each tile of columns, a tile for each tile of the depth, pass and tap."""
        form, whole = self.form, layer.packed() if packs else layer
        (depth, columns), (high, wide) = form.widths(layer), form.window
        mixes, is_sum = layer.kind == "conv", layer.kind == "sum"
        taps = (
            [layer.inputs, 1, 1]
            if is_sum
            else [layer.passes, whole.y.taps // high, whole.x.taps // wide]
        )
        tiles = [ceil_div(whole.channels, depth) if mixes else 1, *taps]
        outer = [layer.batch if layer.weights_by_image else 1]
        outer.append(1 if is_sum else ceil_div(layer.filters, columns))

        def weight(image: Expr, column_tile: Expr, *rest: Expr) -> Expr:
            row, (depth_tile, number, r, s), lane = (
                (rest[0], rest[1:5], rest[5]) if form.side_by_side else (rest[4], rest[:4], rest[5])
            )
            line, place = (lane // form.pitch, lane % form.pitch) if form.rows == 1 else (row, lane)
            k, c = (line, place) if form.by_depth else (place, line)
            if high * wide > 1:
                k, r, s = tirx.const(0, "int32"), r * high + line // wide, s * wide + line % wide
            column, channel = column_tile * columns + k, depth_tile * depth + c
            tests = [k < columns, c < depth, column < layer.filters]
            tests.append(channel < whole.channels if mixes else tirx.EQ(c, k))
            if packs:
                channel, s = channel % layer.channels, channel // layer.channels
            channel = channel if mixes else tirx.const(0, "int32")
            return _where(tests, element(image, number, column, channel, r, s), 0, dtype)

        inner = [form.rows, *tiles] if form.side_by_side else [*tiles, form.rows]
        return self._stage("weights", [*outer, *inner, form.lanes], weight).buffer


def _where(tests: Sequence[Expr], value: Expr, otherwise: float, dtype: str) -> Expr:
    fill = tirx.const(otherwise if "float" in dtype else int(otherwise), dtype)
    return tirx.if_then_else(tirx.all(*tests), value, fill) if tests else value


def _element_of(buffer: Buffer, shape: Sequence[int]) -> _Element:
    """Reads a buffer as if it had this shape."""
    own = ir.shape_of(buffer)

    def element(*at: Expr) -> Expr:
        if tuple(shape) == own:
            return tirx.BufferLoad(buffer, list(at))
        flat = sum(i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(at))
        indices = [flat // math.prod(own[axis + 1 :]) % n for axis, n in enumerate(own)]
        return tirx.BufferLoad(buffer, indices)

    return element


def _weight_of(layer: Layer, weights: Buffer) -> _Element:
    if layer.kind == "sum":
        return lambda _, number, *rest: tirx.BufferLoad(weights, [number])
    return lambda _, *at: tirx.BufferLoad(weights, list(at))
