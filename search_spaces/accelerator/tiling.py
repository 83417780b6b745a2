"""One point of a tiled space, worked out: its loops, what it holds on chip, and its cost."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from search_spaces.accelerator.calls import Instruction
from search_spaces.accelerator.description import Description, Direction
from search_spaces.accelerator.fields import bytes_of
from search_spaces.accelerator.memory import Request, cleared_elements, plan_memory
from search_spaces.variants.v1.tile_layout import TileLayout
from search_spaces.variants.v1.tile_problem import TileLoop

#: The accumulators stay on chip while the third group of loops, the reducing one, runs.
OUT_LEVEL = 2


@dataclass(frozen=True, eq=False)
class BlockTiling:
    """The division of a problem into blocks of tiles, for one point of a tiled space.

    The `groups` of loops step from block to block, outermost first, and a block has `blocks` tiles
    along each loop. An array at level n is moved inside the first n groups, with all that the other
    groups need.
    """

    description: Description
    instruction: Instruction
    layout: TileLayout
    groups: Sequence[Sequence[TileLoop]]
    blocks: Mapping[TileLoop, int]
    levels: Mapping[str, int]
    doubled: frozenset[str]
    repacked: Sequence[str] = ()

    @cached_property
    def block_extents(self) -> dict[TileLoop, int]:
        return {loop: self.blocks[loop] * tile for loop, tile in self.layout.tiles.items()}

    @cached_property
    def counts(self) -> dict[TileLoop, int]:
        return {loop: -(-loop.extent // size) for loop, size in self.block_extents.items()}

    @cached_property
    def extents(self) -> dict[TileLoop, int]:
        """Each loop's extent, with the padding that makes every block whole."""
        return {loop: self.counts[loop] * size for loop, size in self.block_extents.items()}

    @property
    def rows(self) -> int:
        return self.layout.tiles[self.layout.taken[0]]

    def repeats(self, level: int) -> int:
        return math.prod(self.counts[loop] for group in self.groups[:level] for loop in group)

    def held(self, array: str, level: int) -> list[int]:
        """The shape of the part of an array that is on chip, if it is moved at this level."""
        cut = {loop: self.block_extents[loop] for group in self.groups[:level] for loop in group}
        return self.layout.shape(array, self.extents | cut)

    def require_room(self) -> None:
        instruction, requests = self.instruction, []
        for name, level in self.levels.items() if self.description.memory else ():
            elements = math.prod(self.held(name, level))
            if name == "out":
                elements = cleared_elements(elements, self.description.fill_for(instruction))
            size, slots = bytes_of(instruction.dtypes[name]), 1 + (name in self.doubled)
            requests.append(Request(instruction.roles[name], elements, size, slots))
        plan_memory(self.description, requests)

    def cycles(self) -> float:
        """An estimate, without the stages around the block, which no point changes."""
        arrays = self.layout.problem.arrays
        copied = [name for name in self.repacked if not arrays[name].constant]
        elements = sum(math.prod(self.held(name, 0)) for name in copied)
        host = elements * self.description.host.cycles_per_element
        if (dma := self.description.dma) is None:
            return host + self.compute_cycles()
        moves = {name: self._move_cycles(name) for name in self.levels}
        last = max(self.levels.values())
        step = self.compute_cycles() / self.repeats(last)
        # The first loads and the last store have nothing to hide behind.
        total = sum(moves.values()) + 2 * dma.latency + step
        for level in range(1, last + 1):
            due = [name for name in moves if self.levels[name] >= level]
            hidden = [moves[name] for name in due if name in self.doubled]
            exposed = [moves[name] + dma.latency for name in due if name not in self.doubled]
            each = max(step, sum(hidden) + dma.latency * bool(hidden)) + sum(exposed)
            total += (self.repeats(level) - self.repeats(level - 1)) * each
        return host + total

    def compute_cycles(self) -> float:
        instruction, layout = self.instruction, self.layout
        calls = math.prod(self.extents[loop] // tile for loop, tile in layout.tiles.items())
        b = layout.problem.arrays["b"]
        shared = math.prod(size for loop, size in self.blocks.items() if not b.index_of(loop))
        each = instruction.cycles_for(self.rows)
        total = calls * (each + max(instruction.preload_cycles - each, 0) / shared)
        if fill := self.description.fill_for(instruction):
            total += math.prod(self.held("out", 0)) * fill.cycles / math.prod(fill.shape)
        return total

    def _move_cycles(self, name: str) -> float:
        dma, size = self.description.dma, bytes_of(self.instruction.dtypes[name])
        assert dma is not None
        direction: Direction = "store" if name == "out" else "load"
        (call,) = dma.serving(direction, self.instruction.roles[name])
        shape, strides = self.held(name, self.levels[name]), self.layout.strides[name]
        if name in self.repacked:
            whole = self.held(name, 0)
            strides = [math.prod(whole[dim + 1 :]) for dim in range(len(whole))]
        run, rest = 1, [each for each in zip(shape, strides, strict=True) if each[0] > 1]
        while rest and rest[-1][1] == run:
            run *= rest.pop()[0]
        row = min(run * size, dma.max_row_bytes or math.inf)
        rows = math.prod(shape) // run * math.ceil(run * size / row)
        requests = math.ceil(row / (dma.request_bytes or row))
        height = max([run * size / row, *(extent for extent, _ in rest)])
        calls = rows / min(height, (dma.max_rows or height) if call.takes("rows") else 1)
        per_row = max(row / dma.bytes_per_cycle, requests * dma.request_cycles)
        return rows * per_row + calls * dma.call_cycles


def block_sizes(tile_counts: Iterable[int]) -> list[int]:
    """Sizes that cut these counts into blocks with little left over."""
    sizes = {1}
    for count in tile_counts:
        even = {-(-count // parts) for parts in range(1, min(count, 512) + 1)}
        even |= set(range(1, min(count, 64)))
        close = sorted(size for size in even if -count % size <= count // 8)
        exact = [size for size in close if count % size == 0]
        is_rich = len(exact) >= max(4, len(close) / 2)
        sizes.update(exact if is_rich else close[:: len(close) // 12 + 1])
        sizes.update(exact)
    return sorted(sizes)
