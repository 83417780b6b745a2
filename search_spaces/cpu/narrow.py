"""Matmuls of 4-bit and 8-bit weights, which stay packed and are unpacked in registers.

prepare: weights, scales and zero points, packed by vector of columns
data, copied step by step
for panel of columns, block of rows (parallel):
    for step of the K axis:
        unpack the step's weights into registers
        for row in block: sums[row, panel] += data[step, row] . weights
    epilogue
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from tvm import s_tir

from search_spaces import ir
from search_spaces.analysis import epilogue_of, is_contraction, kept_axis, summary_of
from search_spaces.cpu.contraction_nest import hide_reads
from search_spaces.cpu.hardware import cpu_of
from search_spaces.cpu.narrow_cost import FEW_ROWS, NarrowCost
from search_spaces.cpu.stage_nest import PARALLEL_WORK, Vectors, schedule_stage
from search_spaces.errors import NotApplicable, Rejected
from search_spaces.inlining import StageFlow, inline_stages
from search_spaces.phases import Block, Loop, ScheduleBuilder
from search_spaces.space import Params, SearchSpace
from search_spaces.stages import Stage
from search_spaces.target import Target
from search_spaces.task import Task
from search_spaces.variants import Variant
from search_spaces.variants.narrow.instructions import BYTE_PRODUCTS
from search_spaces.variants.narrow.product import read_product

_ROW_BLOCKS = (4, 8, 16, 32, 64, 128, 256)
_LARGEST_TILE = 128
_LINE_BYTES = 64
_SHUFFLED_BYTES = 16


class NarrowSpace(SearchSpace):
    """The search space of a matmul whose constant weights are integers of 8 bits or fewer."""

    name = "narrow"
    transferable = True

    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        self._cpu = cpu = cpu_of(target)
        if not (sums := [each for each in task.stages if is_contraction(each)]):
            raise NotApplicable("no block is a sum of products")
        self._position = task.stages.index(max(sums, key=lambda each: each.work))
        self._product = product = read_product(task, self._position)
        features = (each for each in BYTE_PRODUCTS if each in cpu.features and product.data_bytes)
        self._feature = next(features, None)
        self._bytes = BYTE_PRODUCTS[self._feature] if self._feature else None
        self._lanes = self._bytes.lanes if self._bytes else cpu.vector_bytes // 4
        self._rows = product.rows[-1].extent if product.rows else 1
        self._cost = NarrowCost(product, cpu, target.threads, self._bytes, self._lanes, self._rows)
        has_few_rows = self._rows <= FEW_ROWS
        may_scale_sums = not self._bytes and product.dtype == "float32" and has_few_rows
        self.parameters = {
            "vectors": range(1, min(-(-product.column.extent // self._lanes), 6) + 1),
            "step": [
                step
                for step in ((8, 16, 32) if self._bytes else (4, 8, 16, 32))
                if not any(block % step for block in product.blocks)
                if not self._bytes or step >= 2 * product.run
            ],
            "row_block": _ROW_BLOCKS,
            "order": ("columns", "rows"),
            "unroll": (1, 2) if self._rows > 1 else (1,),
            "scales": ("weights", "sums") if may_scale_sums else ("weights",),
            "prefetch": (False, True),
            "parallel": (False, True) if target.threads > 1 else (False,),
        }

    def variant(self, params: Params) -> Variant:
        args = {name: params[name] for name in ("vectors", "step", "prefetch")}
        fixed = {"stage": self._position, "instruction": self._feature, "lanes": self._lanes}
        forms = {"scales_sums": params["scales"] == "sums", "spread": self._is_spread(params)}
        return Variant("narrow_weights", 1, fixed | args | forms)

    def remarks(self) -> Iterator[str]:
        yield f"weights stay packed in {self._product.bits} bits, and are unpacked in registers"
        if self._bytes:
            yield f"multiplies bytes with {self._bytes.instruction}, within its range"
        else:
            reason = "the CPU has no product of bytes"
            reason = reason if self._product.data_bytes else "its data is not quantized"
            yield f"multiplies in {self._product.dtype}: {reason}"

    def normalize(self, params: Params) -> Params:
        blocks = self._cost.row_blocks(params)
        size = next(size for size in _ROW_BLOCKS if -(-self._rows // size) <= blocks)
        return {**params, "row_block": size, "order": params["order"] if blocks > 1 else "columns"}

    def check(self, params: Params) -> None:
        if params["scales"] == "sums" and int(params["step"]) < 8:
            raise Rejected("sums are scaled after 8 elements or more")
        if int(params["vectors"]) * int(params["step"]) > _LARGEST_TILE:
            raise Rejected("the unrolled loop is too long")

    def estimate(self, params: Params) -> float:
        return sum(self._cost.cycles(params))

    def features(self, params: Params) -> Sequence[float]:
        parts, product = self._cost.cycles(params), self._product
        sizes = self._rows, product.column.extent, product.k.extent, self._cost.block_rows(params)
        return [
            *(int(params[name]) for name in ("vectors", "step", "unroll", "prefetch", "parallel")),
            *(params["order"] == "rows", params["scales"] == "sums"),
            *(part / sum(parts) for part in parts),
            *map(math.log2, sizes),
            *(product.bits, bool(self._bytes), product.dtype == "int32"),
        ]

    def first_guesses(self) -> Iterator[Params]:
        """The best point by the estimate for each of the best few tiles."""
        names = list(self.parameters)
        every = itertools.product(*self.parameters.values())
        points = self.legal_points(dict(zip(names, each, strict=True)) for each in every)
        ranked = sorted(points, key=self.estimate, reverse=True)
        best = {(point["vectors"], point["step"]): point for point in ranked}
        yield from sorted(best.values(), key=self.estimate)[:4]

    def schedule(self, builder: ScheduleBuilder, params: Params) -> None:
        present = {
            b.name_hint for b in ir.collect(builder.unchecked.mod["main"].body, s_tir.SBlock)
        }
        flow = StageFlow.of(self.task.func, self.task.constants, self.task.stages)
        anchor = self._product.anchor
        # What the sum reads stays whole, since the rewritten sum reads it more than once.
        inlined = flow.worth_inlining(keep=anchor.sources)
        inlined = [stage for stage in inlined if stage.name in present]
        inline_stages(builder, inlined)
        flow = flow.without(inlined)
        (anchor,) = (stage for stage in flow.stages if stage.name == anchor.name)
        last = anchor
        if epilogue := epilogue_of(anchor, flow):
            builder.compute_inline(builder.block_of(anchor))
            last = epilogue.stage
        column = epilogue.axes[self._product.column] if epilogue else self._product.column
        result, products = builder.block_of(last), builder.get_sblock("products")
        hide_reads(builder, result, flow.stages[: flow.stages.index(anchor)])

        dimension = last.spatial_axes.index(column)
        summary = summary_of(flow.stages, flow.params) if flow.stages[-2:-1] == (last,) else None
        if not (summary and kept_axis(summary, dimension) and self._has_panels(params)):
            summary = None

        blocks, block, step, unrolled = self._tile(builder, products, params, bool(summary))
        if not self._is_spread(params):
            builder.reverse_compute_at(result, block)
        if summary:
            builder.reverse_compute_at(builder.block_of(summary), blocks)
        self._shape_result(builder, result, last, dimension, self._is_spread(params))

        parallel, vectors = bool(params["parallel"]), Vectors(self._cpu.vector_bytes)
        self._shape_data(builder, params)
        for name in ("data_scales", "data_totals", "data_offsets"):
            if name in present:
                schedule_stage(builder, builder.get_sblock(name), vectors)
        for stage in flow.stages:
            is_left = stage.name in present and stage not in (anchor, last, summary)
            if is_left and stage.buffer not in flow.constants:
                large = stage.work >= PARALLEL_WORK
                schedule_stage(
                    builder, builder.block_of(stage), vectors, parallel=parallel and large
                )
        if parallel:
            # This comes first, since TVM refuses it once a reduction below is decomposed.
            builder.unchecked.parallel(blocks)
        if summary:
            panel = Vectors(self._cpu.vector_bytes, int(params["vectors"]))
            schedule_stage(builder, builder.block_of(summary), panel)
        builder.unroll(unrolled)
        builder.decompose_reduction(products, step)

    def _has_panels(self, params: Params) -> bool:
        """Whether all rows of a panel of columns are done before the next panel."""
        is_matrix = len(self._product.rows) == 1
        return params["order"] == "columns" and is_matrix and not self._is_spread(params)

    def _is_spread(self, params: Params) -> bool:
        """It is no choice, since a trial has its weights in the cache and sees no gain."""
        rows = math.prod(axis.extent for axis in self._product.rows)
        return rows <= FEW_ROWS and int(params["vectors"]) > 1

    def _tile(
        self, builder: ScheduleBuilder, products: Block, params: Params, by_panel: bool
    ) -> tuple[Loop, Loop, Loop, Loop]:
        """Returns the loop for threads, that over blocks, that over steps, and the rows to unroll.

        The first two are one, unless each thread is to have whole panels.
        """
        *batch, panel, step, row = builder.get_loops(products)
        unroll = int(params["unroll"])
        block, row, unrolled = builder.split(
            row, [None, -(-self._cost.block_rows(params) // unroll), unroll]
        )
        outer = (panel, block) if params["order"] == "columns" else (block, panel)
        builder.reorder(*outer, step, row, unrolled)
        if by_panel:
            return panel, block, step, unrolled
        blocks = builder.fuse(*batch, *outer)
        return blocks, blocks, step, unrolled

    def _shape_result(
        self, builder: ScheduleBuilder, result: Block, stage: Stage, column: int, is_whole: bool
    ) -> None:
        loops = builder.get_loops(result)[-len(stage.spatial_axes) :]
        vector, lane = builder.split(loops.pop(column), [None, self._lanes])
        builder.reorder(*loops, vector, lane)
        if not is_whole:
            builder.unroll(vector)
        builder.vectorize(lane)

    def _shape_data(self, builder: ScheduleBuilder, params: Params) -> None:
        """Copies a few rows at a time, so that it reads and writes whole cache lines."""
        *batch, step, row, element = builder.get_loops(builder.get_sblock("data"))
        step_bytes = int(params["step"]) * (1 if self._bytes else 4)
        rows = min(max(_LINE_BYTES // step_bytes, 1), self._rows)
        lines, row = builder.split(row, [None, rows])
        builder.reorder(lines, step, row, element)
        outer = builder.fuse(*batch, lines)
        unrolled = [row]
        if self._product.dtype == "int32" and int(params["step"]) > _SHUFFLED_BYTES:
            groups, element = builder.split(element, [None, _SHUFFLED_BYTES])
            unrolled.append(groups)
        size = self._rows * self._product.k.extent * (1 if self._bytes else 4)
        if params["parallel"] and size >= 4 * PARALLEL_WORK:
            builder.parallel(outer)
        for loop in unrolled:
            builder.unroll(loop)
        builder.vectorize(element)
