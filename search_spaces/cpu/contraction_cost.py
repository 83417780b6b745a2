"""Estimates a tiling's cycles. The estimate picks the first guesses, and the search corrects it.

Its fitted constants are in `cost_constants.py`. Those here are facts of the hardware.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from search_spaces import ir
from search_spaces.analysis import Operand
from search_spaces.cpu.arrangement import Arrangement, Dim, needs_repacking, slides
from search_spaces.cpu.cost_constants import FITTED, CostConstants
from search_spaces.cpu.guards import MOST_RANGES
from search_spaces.cpu.problem import PAGE_BYTES, Problem, Side, Tiling, sides_of
from search_spaces.linear import Linear
from search_spaces.stages import Stage

# Common to the cores of the last ten years: two multiply-adds and two loads a cycle.
_PER_CYCLE = 2
_LINE_BYTES = 64
# Lines at one offset of a page share a set of the L1 cache, which holds about this many.
_WAYS = 8
# Rows that are not evenly spaced each need a register for their address.
_ADDRESS_REGISTERS = 10
# A tile of at most this many steps overlaps the next one.
_SHORT_SUM = 32
# A tile reads its rows side by side. The core fetches shorter rows ahead as one stream, and each
# longer row as a stream of its own.
_FEWEST_ROW_BYTES, _MOST_ROW_BYTES = 128, 1024


class Cost(NamedTuple):
    """An estimate of a kernel's cycles on one thread, by cause.

    `share` is the part of them that the busiest thread gets, and `launch` is what threads add.
    """

    arithmetic: float
    loops: float
    memory: float
    copies: float
    epilogue: float
    share: float
    launch: float

    @property
    def total(self) -> float:
        work = self.arithmetic + self.loops + self.memory + self.copies + self.epilogue
        return work * self.share + self.launch


@dataclass(frozen=True)
class _OperandAccess:
    """How the loop nest reads one operand.

    `by_row` and `by_column` say whether its index depends on the tile's rows and on its columns. It
    is `strided` if each step of the K axis reads another cache line. It is `streamed` if it is far
    larger than the L2 cache, and the rows of a tile are one long run of it.
    """

    operand: Operand
    by_row: bool
    by_column: bool
    bytes: int
    element_bytes: int
    column_step: int
    repacked: bool
    strided: bool
    streamed: bool


class CostEstimator:
    """An analytical model of the cycles that the tilings of one arrangement take."""

    def __init__(self, problem: Problem, arrangement: Arrangement) -> None:
        self._problem, self._arrangement = problem, arrangement
        self._accesses = [self._access(operand) for operand in problem.contraction.operands]
        self._repeats = math.prod(dim.extent for dim in arrangement.batch)
        self._groups = math.prod(dim.extent for dim in arrangement.groups)
        rows, operands = arrangement.rows, problem.contraction.operands
        along_a_line = rows and replace(rows, axes=rows.axes[-1:])
        self._lanes_slide, self._rows_slide = (
            any(slides(operand, dim, problem.window) for operand in operands)
            for dim in (arrangement.columns, along_a_line)
        )
        row_steps = [(rows.stride(each.offset), each) for each in operands if rows]
        self._rows_are_uneven = any(step is None for step, _ in row_steps)
        self._line_length = along_a_line.extent if along_a_line else 1
        self._rows_share_a_set = any(
            step and step * ir.bytes_per_element(each.dtype) % PAGE_BYTES == 0
            for step, each in row_steps
            if not each.constant
        )
        taps = [
            (each.offset.stride(axis.var) or 0) * ir.bytes_per_element(each.dtype)
            for each in operands
            for axis in problem.window[-1:]
            if not each.constant
        ]
        # The sets of the L1 cache over which the pixels under a window are spread.
        self._window_sets = PAGE_BYTES // math.gcd(PAGE_BYTES, max(taps, default=0) or 1)
        epilogue = problem.contraction.epilogue
        self._epilogue_loads = len(ir.loads_in(epilogue.stage.value)) if epilogue else 0
        self._result_bytes = ir.bytes_per_element(ir.dtype_of(_result_stage(problem).buffer))
        self._has_short_sums = problem.steps <= _SHORT_SUM and not (problem.window or problem.dot)
        self.stores_contiguously = _result_stride(problem, arrangement.columns) == 1

    def cost(self, tiling: Tiling, fit: CostConstants = FITTED) -> Cost:
        problem = self._problem
        rows, columns = sides_of(problem, self._arrangement, tiling)
        lanes = columns.tile // tiling.vectors
        outer_steps = (rows.elements // rows.extent) * (columns.elements // columns.extent)
        tiles = self._repeats * outer_steps * rows.tiles * columns.tiles
        per_step = sum(
            count * other * self._step_cycles(fit, tiling, height, width / lanes)
            for height, count in tile_sizes(rows.extent, rows.tile)
            for width, other in tile_sizes(columns.extent, columns.tile)
        )
        blocks = self._repeats * rows.blocks * columns.blocks
        threads = problem.threads if tiling.parallel else 1
        full_blocks = self._repeats * rows.units / rows.block_units
        full_blocks *= columns.units / columns.block_units
        steps = problem.steps * math.prod(
            share
            for share, mode in zip(
                problem.unpadded_shares, (tiling.left, tiling.right), strict=True
            )
            if mode == "inline"
        )
        return Cost(
            arithmetic=per_step * self._repeats * outer_steps * steps,
            loops=tiles * self._loop_cycles(fit, tiling) + blocks * fit.block_start,
            memory=self._memory_cycles(fit, tiling, rows, columns, tiles),
            copies=self._copy_cycles(fit, tiling, rows, columns),
            epilogue=self._epilogue_cycles(fit, tiling, rows.elements * columns.elements, lanes),
            share=min(-(-blocks // threads) / full_blocks, 1.0),
            launch=self._thread_cycles(fit, tiling, rows, columns) if tiling.parallel else 0,
        )

    def can_prefetch(self, tiling: Tiling, rows: Side, columns: Side) -> bool:
        """Whether a block has several panels of an operand that is too large for the cache.

        The core fetches a panel of constants ahead by itself, unless several tiles share it.
        """
        shares_rows = tiling.order == "rows"
        panels, tiles = (rows, columns) if shares_rows else (columns, rows)
        if panels.outer_loop or panels.block_units == 1:
            return False

        def is_late(access: _OperandAccess, mode: str) -> bool:
            if access.operand.constant:
                return tiles.block_units > 1 and access.bytes > self._problem.cpu.l2_bytes / 2
            return access.streamed and mode == "direct" and tiling.depth_blocks == 1

        return any(
            access.operand.is_plain
            and (access.by_row, access.by_column) == (shares_rows, not shares_rows)
            and is_late(access, mode)
            for access, mode in zip(self._accesses, (tiling.left, tiling.right), strict=True)
        )

    def _thread_cycles(
        self, fit: CostConstants, tiling: Tiling, rows: Side, columns: Side
    ) -> float:
        """The cost of the launch, and of the data that moves between cores.

        Threads that divide the channels each read all pixels, which in a model another core wrote.
        """
        threads = self._problem.threads
        if (
            self._repeats >= threads * self._groups
            or columns.blocks * self._groups == 1
            or (tiling.order == "rows" and rows.blocks >= threads)
            or not any(each.operand.constant and each.by_column for each in self._accesses)
        ):
            return fit.parallel_launch
        moved: float = sum(each.bytes for each in self._accesses if not each.operand.constant)
        if self.stores_contiguously and columns.block_elements * self._result_bytes % _LINE_BYTES:
            # They write into the same cache lines, which then go back and forth.
            moved += fit.false_sharing_moves * rows.elements * columns.blocks * _LINE_BYTES
        return fit.parallel_launch + moved * fit.byte_between_cores

    def _step_cycles(self, fit: CostConstants, tiling: Tiling, rows: int, width: float) -> float:
        """The cycles of one step of a tile that has `rows` rows and is `width` vectors wide."""
        vectors, dot = math.ceil(width), self._problem.dot
        loads = float(vectors > width)  # a part of a vector is loaded in pieces
        for access in self._accesses:
            per_row = vectors * access.column_step**2 if access.by_column else 1
            loads += per_row * (rows if access.by_row else 1)
        spare = 2 if dot and not dot.accumulates else 1
        latency = fit.short_step_latency if self._has_short_sums else fit.step_latency
        if self._rows_are_uneven:
            loads += max(rows - _ADDRESS_REGISTERS, 0) * fit.loads_per_spilled_address
        if self._rows_share_a_set:
            loads += max(rows + 2 - _WAYS, 0) * fit.loads_per_set_conflict
        if self._problem.k_axis is None and self._problem.window:
            # A short reduction overlaps the next tile's, and a window's inputs stay in registers.
            latency = fit.short_step_latency
            spare += 2 + self._problem.window[-1].extent * vectors
            # Such a tile has no loop, so a large one only fills the instruction cache.
            loads += max(rows * vectors - 8, 0) * fit.loads_per_depthwise_accumulator
        elif self._rows_slide and tiling.window != "outer":
            # Where LLVM sees that rows are neighbours, it keeps what the next tap loads again.
            spare += rows * (not self._rows_are_uneven or self._line_length % tiling.rows == 0)
        spilled = max(rows * vectors + vectors + spare - self._problem.cpu.registers, 0)
        busiest = max(rows * vectors / _PER_CYCLE, loads / _PER_CYCLE, latency)
        return busiest + min(spilled, 4) * fit.spilled_register + loads * fit.unhidden_load

    def _loop_cycles(self, fit: CostConstants, tiling: Tiling) -> float:
        """The cycles that one tile spends on its loops, guards and spills."""
        problem = self._problem
        window = [axis.extent for axis in problem.window]
        unrolled = {"outer": 1, "unrolled": math.prod(window)}.get(tiling.window)
        body = tiling.unroll * (unrolled or math.prod(window[-1:]))
        k_extent = problem.k_axis.extent // tiling.depth_blocks if problem.k_axis else 1
        entries = (
            problem.steps / k_extent / (body / tiling.unroll) if k_extent > tiling.unroll else 1
        )
        accumulators = tiling.rows * tiling.vectors
        crowding = max(body * accumulators - fit.free_body_size, 0) / fit.body_size_per_cycle
        pushed_out = max(
            accumulators + self._epilogue_loads * tiling.vectors - problem.cpu.registers, 0
        )
        in_a_burst = max(accumulators - problem.cpu.registers / 2, 0) * self._has_short_sums
        rolled = "inline" in (tiling.left, tiling.right) and tiling.window != "unrolled"
        stalls = fit.padding_guard_stall * rolled + fit.sliding_lanes_stall * self._lanes_slide
        if rolled and problem.k_axis and tiling.window == "inner":
            # The guard of a padded row then comes at every step, between the multiply-adds.
            stalls += fit.inner_padding_guard_stall
        if rolled and (max(window, default=0) > MOST_RANGES or len(window) == 1):
            # There are too many kinds of edge to partition the loop, so each row keeps its guard.
            stalls += tiling.rows
        if problem.k_axis is None and tiling.window != "unrolled":
            stalls += 1
        elif problem.k_axis is None and tiling.epilogue == "tile" and problem.has_long_epilogue:
            stalls += fit.long_epilogue_stall
        if problem.k_axis and len(window) > 1 and tiling.window == "unrolled":
            stalls += fit.unrolled_window_stall
        if problem.k_axis and tiling.window in ("inner", "unrolled") and window:
            lines = (tiling.rows + window[-1] - 1) * math.prod(window[:-1])
            stalls += fit.window_conflict_stall * (lines > self._window_sets * _WAYS)
            stalls += fit.deep_window_stall * (len(window) > 2)
        if problem.dot and not problem.dot.accumulates and body > 1:
            # LLVM reorders the integer additions of an unrolled loop, and runs out of registers.
            stalls += max(accumulators - problem.cpu.registers / 2, 0)
        return (
            problem.steps * (fit.loop_iteration / body + crowding + stalls)
            + entries * fit.loop_entry
            + accumulators
            * fit.accumulator_reload
            * tiling.depth_blocks
            * (tiling.depth_blocks > 1)
            + pushed_out * fit.epilogue_spill
            + in_a_burst * fit.short_sum_accumulator
            + fit.tile_start
        )

    def _memory_cycles(
        self, fit: CostConstants, tiling: Tiling, rows: Side, columns: Side, tiles: int
    ) -> float:
        cpu, steps = self._problem.cpu, self._problem.steps
        panel_steps = steps / tiling.depth_blocks
        operand_bytes = sum(access.bytes for access in self._accesses)
        resident = operand_bytes <= cpu.l2_bytes * fit.resident_l2_threshold
        cycles = 0.0
        for access, mode in zip(self._accesses, (tiling.left, tiling.right), strict=True):
            if access.by_row == access.by_column:
                cycles += access.bytes * fit.l3_byte * self._passes(fit, tiling, access, columns)
                continue
            if self._groups > 1 and access.by_row and not access.strided:
                cycles += access.bytes * fit.l3_byte * self._group_passes(fit, tiling, access, rows)
            own, other = (rows, columns) if access.by_row else (columns, rows)
            step_bytes = own.tile * access.element_bytes * self._problem.group
            # A window reads each element many times, which makes its footprint smaller.
            reads = self._repeats * own.elements / own.tile * step_bytes * steps
            density = min(2 * access.bytes / reads, 1.0)
            panel = step_bytes * panel_steps * density
            block = access.bytes / self._repeats * own.block_elements / own.elements
            stays = (tiling.order == "rows") == access.by_row
            other_tiles = other.block_elements / other.tile
            streamed = tiles * steps * step_bytes * density
            # In a copy whose lines are a large power of two apart, a panel has only a few sets of
            # the L1 cache, and is no better than what it was copied from.
            apart = math.gcd(own.block_elements * access.element_bytes, PAGE_BYTES)
            is_wide = access.by_column and own.block_elements > own.tile
            is_wide &= panel_steps * apart > cpu.l1_bytes * fit.reused_l1_threshold
            if access.strided and (is_wide or not (mode == "block" and access.operand.is_plain)):
                # Each step of the K axis is in another cache line, unless the window is inside.
                new_lines = steps / self._steps_per_line(tiling)
                cycles += tiles * new_lines * fit.strided_step * (2 if access.by_column else 1)
                cycles += (
                    tiles * steps * fit.page_step * self._problem.steps_by_pages(access.operand)
                )
            if access.operand.constant and own.tiles > 1 and not own.has_panels:
                cycles += tiles * steps * fit.unpacked_step
            reused = panel if stays else block / tiling.depth_blocks
            if reused <= cpu.l1_bytes * fit.reused_l1_threshold:
                streamed /= other_tiles
            fits = reused <= cpu.l2_bytes * fit.reused_l2_threshold
            shared = block if stays else access.bytes
            kept = resident or shared <= cpu.l2_bytes * fit.block_l2_threshold
            is_prefetched = tiling.prefetch and stays
            hidden = fit.prefetched_share if is_prefetched and access.operand.constant else 0
            piece = panel_steps * access.element_bytes * self._problem.group
            if access.streamed and piece <= _MOST_ROW_BYTES and not is_prefetched:
                cycles += access.bytes * fit.late_row_byte * (mode == "direct")
            fetched = access.bytes * (1 if kept else other.blocks) * (1 - hidden)
            cycles += streamed * (fit.l2_byte if fits else fit.l3_byte) + fetched * fit.l3_byte
        return cycles

    def _passes(
        self, fit: CostConstants, tiling: Tiling, access: _OperandAccess, columns: Side
    ) -> float:
        """What it costs to read an operand that no tiles share, against one pass in order.

        With the columns outside, a depthwise convolution takes a few channels of every pixel.
        """
        is_cached = access.bytes / self._repeats <= self._problem.cpu.l2_bytes / 2
        if tiling.order == "rows" or columns.tiles == 1 or is_cached or access.operand.constant:
            return 1
        return fit.strip_passes * max(_LINE_BYTES / (columns.tile * access.element_bytes), 1)

    def _group_passes(
        self, fit: CostConstants, tiling: Tiling, access: _OperandAccess, rows: Side
    ) -> float:
        """Each group takes a strip of channels from an image, or from a band that may be cached."""
        band = rows.block_elements / rows.elements if tiling.order == "rows" else 1
        held = band * access.bytes * self._groups / self._repeats
        # Without a window each strip is used once, so it must come in the order of memory.
        room = self._problem.cpu.l2_bytes if self._problem.window else 4 * PAGE_BYTES
        return fit.strip_passes * min(held / room, 1)

    def _steps_per_line(self, tiling: Tiling) -> int:
        window = self._problem.window
        inside = {"outer": [], "rows": window[-1:]}.get(tiling.window, window)
        return math.prod(axis.extent for axis in inside)

    def _copy_cycles(self, fit: CostConstants, tiling: Tiling, rows: Side, columns: Side) -> float:
        cycles = 0.0
        for access, mode in zip(self._accesses, (tiling.left, tiling.right), strict=True):
            if access.operand.constant or mode in ("direct", "inline"):
                continue
            per_byte = fit.copied_byte
            is_turned = self._problem.steps_by_pages(access.operand) and not access.by_column
            if access.repacked or (is_turned and mode == "block"):
                per_byte = fit.repacked_element / access.element_bytes
            times, held = 1.0, float(access.bytes)
            if mode == "block":
                held /= self._repeats * rows.blocks * columns.blocks
                times = (1 if access.by_row else rows.blocks) * (
                    1 if access.by_column else columns.blocks
                )
                if self._problem.window:  # neighbouring blocks overlap
                    own = rows if access.by_row else columns
                    lines = own.units if own.outer_loop else own.extent
                    times *= 1 + (self._problem.window[0].extent - 1) * (own.blocks - 1) / lines
            if held * times > self._problem.cpu.l2_bytes / 2:
                per_byte += 2 * fit.l3_byte
            elif held * times > self._problem.cpu.l1_bytes * fit.reused_l1_threshold:
                per_byte += 2 * fit.l2_byte
            cycles += access.bytes * per_byte * times
        return cycles

    def _epilogue_cycles(
        self, fit: CostConstants, tiling: Tiling, results: int, lanes: int
    ) -> float:
        if tiling.epilogue == "tile":
            vector, element = fit.tile_epilogue_vector, fit.tile_epilogue_element
        else:
            vector, element = fit.block_epilogue_vector, fit.block_epilogue_element
        return results * self._repeats * (vector / lanes if self.stores_contiguously else element)

    def _access(self, operand: Operand) -> _OperandAccess:
        arrangement, group = self._arrangement, self._problem.group
        step = arrangement.columns.stride(operand.offset)
        element_bytes = ir.bytes_per_element(operand.dtype)
        k_axis = self._problem.k_axis
        k_stride_bytes = (operand.offset.stride(k_axis.var) or 0) * element_bytes if k_axis else 0
        repacked = needs_repacking(operand, arrangement.columns, group)
        row_step = arrangement.rows.stride(operand.offset) if arrangement.rows else 0
        row = self._problem.steps * group
        size = math.prod(ir.shape_of(operand.buffer)) * element_bytes
        has_long_rows = row_step == row and row * element_bytes >= _FEWEST_ROW_BYTES
        return _OperandAccess(
            operand,
            by_row=row_step != 0,
            by_column=step != 0,
            bytes=size,
            element_bytes=element_bytes,
            column_step=1 if operand.is_plain or not step else step // group,
            repacked=repacked,
            strided=not operand.constant and (repacked or k_stride_bytes > _LINE_BYTES),
            streamed=has_long_rows
            and not operand.constant
            and size > 2 * self._problem.cpu.l2_bytes,
        )


def tile_sizes(extent: int, tile: int) -> list[tuple[int, int]]:
    """The size of the full tiles and of the remainder, each with how many there are."""
    full, rest = divmod(extent, tile)
    return [(size, count) for size, count in ((tile, full), (rest, 1)) if size and count]


def _result_stage(problem: Problem) -> Stage:
    epilogue = problem.contraction.epilogue
    return epilogue.stage if epilogue else problem.contraction.anchor


def _result_stride(problem: Problem, columns: Dim) -> int | None:
    epilogue, stage = problem.contraction.epilogue, _result_stage(problem)
    offset = Linear.offset_in(stage.buffer, [axis.var for axis in stage.spatial_axes])
    return columns.stride(offset, epilogue.axes if epilogue else None)
