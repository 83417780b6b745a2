"""One tiling of one layer, worked out: how many blocks it has, and where they lie on chip."""

from dataclasses import dataclass

from search_spaces.accelerator.fields import Role, ceil_div, round_up
from search_spaces.accelerator.layers.layer import Layer, LayerRun, LayerTiling, Slide
from search_spaces.accelerator.rows import RowChip
from search_spaces.errors import Rejected


@dataclass(frozen=True)
class AxisPlan:
    """The blocks along one axis of an image. The load takes every `gather`th pixel."""

    slide: Slide
    pool: Slide
    block: int
    gather: int

    @property
    def count(self) -> int:
        return ceil_div(self.pool.positions, self.block)

    def sums(self, results: int) -> int:
        return min(self.pool.span(results), self.slide.positions)

    def pixels(self, results: int) -> int:
        slide = self.slide
        return (self.sums(results) - 1) * (slide.stride // self.gather) + slide.span(1)

    def sizes(self) -> list[tuple[int, int]]:
        """How many blocks there are of each number of results."""
        whole, rest = divmod(self.pool.positions, self.block)
        return [(whole, self.block), *[(1, rest)] * bool(rest)]


@dataclass(frozen=True)
class Ring:
    """On-chip buffers of `bytes` each, which the blocks of one operand take in turn."""

    bytes: int
    slots: int
    holds: bool = False


def tile_widths(chip: RowChip, layer: Layer) -> tuple[int, int]:
    """The channels in a tile of the input, and in a tile of the sums."""
    if layer.kind == "conv":
        return chip.depth, chip.columns
    assert chip.channel_width is not None
    return chip.channel_width, chip.channel_width


def resident_bytes(chip: RowChip, layer: Layer) -> int:
    """The room that the layer's whole input takes on chip, with its padding."""
    tiles = ceil_div(layer.channels, tile_widths(chip, layer)[0])
    return tiles * layer.y.padded * layer.x.padded * chip.row_bytes["input"]


class LayerPlan:
    """The numbers that follow from a layer and its tiling.

    `reserved` bytes of the input's memory hold what stays on chip between layers.
    """

    def __init__(self, chip: RowChip, run: LayerRun, tiling: LayerTiling, reserved: int) -> None:
        self.chip, self.run, self.tiling, self.reserved = chip, run, tiling, reserved
        layer = self.layer = run.layer.packed() if tiling.pack else run.layer
        self.mixes = layer.kind == "conv"
        self.depth, self.columns = tile_widths(chip, layer)
        self.all_column_tiles = ceil_div(layer.filters, self.columns)
        self.all_depth_tiles = ceil_div(layer.channels, self.depth)
        self.column_tiles = min(tiling.column_tiles, self.all_column_tiles)
        self.depth_tiles = min(tiling.depth_tiles, self.all_depth_tiles) if self.mixes else 1
        self.column_blocks = ceil_div(self.all_column_tiles, self.column_tiles)
        self.depth_steps = layer.inputs if layer.kind == "sum" else 1
        if self.mixes:
            self.depth_steps = ceil_div(self.all_depth_tiles, self.depth_tiles)
        pools = layer.pool or (None, None)
        self.y = self._axis(layer.y, pools[0], tiling.lines)
        self.x = self._axis(layer.x, pools[1], tiling.pixels)
        self.pixel_blocks = self.y.count * self.x.count
        self.taps = layer.passes * layer.y.taps * layer.x.taps // (chip.window[0] * chip.window[1])
        pitch = layer.x.padded if run.reads_chip else self.x.pixels(self.x.block)
        is_dense = layer.y.stride == self.y.gather and layer.x.stride == self.x.gather
        self.is_flat = is_dense and layer.x.taps == 1 and pitch == self.x.sums(self.x.block)
        self.is_flat &= not (tiling.by_line or (run.reads_chip and self.x.count > 1))
        self.interleaves = tiling.interleave and layer.pool is None
        self.rings: dict[Role, Ring] = {
            "input": self._input_ring(),
            "weight": self._weight_ring(),
            "output": self._output_ring(),
        }

    def overflow(self) -> str | None:
        """Why it does not fit the chip, if it does not."""
        description = self.chip.description
        for name, used in self.used_bytes().items():
            if used > (size := description.memory[name].size):
                return f"it needs {used:,} bytes of memory {name}, which has {size:,}"
        most = self.chip.dma.max_pool_extent
        if self.layer.pool and most and max(a.sums(a.block) for a in (self.y, self.x)) > most:
            return f"a store pools at most {most} pixels along an axis"
        return None

    def require_room(self) -> None:
        if reason := self.overflow():
            raise Rejected(reason)

    def used_bytes(self) -> dict[str, int]:
        used = {}
        for name, memory in self.chip.description.memory.items():
            rings = [ring for role, ring in self.rings.items() if role in memory.holds]
            used[name] = sum(ring.bytes * ring.slots for ring in rings)
            used[name] += self.reserved * ("input" in memory.holds)
        return used

    def sum_rows(self, lines: int, pixels: int) -> int:
        """The rows that one tile of columns takes for a block with so many sums."""
        if not self.interleaves:
            return lines * pixels
        height = self.chip.height
        return (
            round_up(lines * pixels, height) if self.is_flat else lines * round_up(pixels, height)
        )

    def _axis(self, slide: Slide, pool: Slide | None, block: int) -> AxisPlan:
        pool = pool or Slide(slide.positions, slide.positions)
        gather = slide.stride if slide.taps == 1 and not self.run.reads_chip else 1
        return AxisPlan(slide, pool, min(block, pool.positions), gather)

    def _ring(self, size: int, holds: bool, doubles: bool, users: int, is_outer: bool) -> Ring:
        """`users` blocks differ in this operand, and they are in the outer loop if `is_outer`."""
        blocks = users * self.depth_steps
        if holds:
            return Ring(size, min(self.depth_steps + doubles if is_outer else blocks, blocks), True)
        steps = self.pixel_blocks * self.column_blocks * self.depth_steps
        return Ring(size, min(1 + doubles, steps))

    def _input_ring(self) -> Ring:
        tiling = self.tiling
        if self.run.reads_chip or self.layer.kind == "terms":
            return Ring(0, 1)
        tiles = self.depth_tiles if self.mixes else self.column_tiles
        size = tiles * self.y.pixels(self.y.block) * self.x.pixels(self.x.block)
        is_outer = not tiling.columns_first or self.column_blocks == 1
        holds = self.mixes and tiling.hold_a and self.column_blocks > 1
        size *= self.chip.row_bytes["input"]
        return self._ring(size, holds, tiling.double_a, self.pixel_blocks, is_outer)

    def _weight_ring(self) -> Ring:
        tiling, tile = self.tiling, self.chip.weight_rows * self.chip.row_bytes["weight"]
        if self.layer.kind in ("sum", "terms"):
            return Ring(tile * (self.layer.kind == "sum"), self.depth_steps, True)
        size = self.column_tiles * self.depth_tiles * self.taps * tile
        holds = tiling.hold_b and self.pixel_blocks > 1
        return self._ring(size, holds, tiling.double_b, self.column_blocks, tiling.columns_first)

    def _output_ring(self) -> Ring:
        rows = self.sum_rows(self.y.sums(self.y.block), self.x.sums(self.x.block))
        rows = round_up(rows * self.column_tiles, self.chip.fill.shape[0] if self.chip.fill else 1)
        slots = min(1 + self.tiling.double_out, self.pixel_blocks * self.column_blocks)
        return Ring(rows * self.chip.row_bytes["output"], slots)
