"""An estimate of a layer's cycles, from the same figures that the simulator counts with."""

from typing import NamedTuple

from search_spaces.accelerator.calls import Transfer
from search_spaces.accelerator.fields import ceil_div
from search_spaces.accelerator.layers.plan import LayerPlan

#: The share of a transfer into a single buffer that a chip which tracks hazards cannot hide.
_EXPOSED = 0.6
#: What the host does for each element beside a packed image: a test, a load and a store.
_EDGE_OPERATIONS = 3


class _Work(NamedTuple):
    """The cycles for which something occupies its queue and the bus, and the host's commands."""

    queue: float = 0.0
    bus: float = 0.0
    commands: float = 0.0


def estimated_cycles(plan: LayerPlan) -> float:
    layer, host = plan.layer, plan.chip.description.host
    total = 0.0
    for rows, lines in plan.y.sizes():
        for columns, pixels in plan.x.sizes():
            step, ends = _Step(plan, lines, pixels).cycles()
            total += rows * columns * plan.column_blocks * plan.depth_steps * step
            total += ends * (rows * columns / plan.pixel_blocks)
    if plan.tiling.pack:
        edges = layer.y.extent * sum(plan.run.layer.edges) * layer.channels
        total += edges * _EDGE_OPERATIONS * host.cycles_per_operation
    return total * layer.batch


class _Step:
    """An average step of the pipeline, for blocks of so many lines and pixels of results."""

    def __init__(self, plan: LayerPlan, lines: int, pixels: int) -> None:
        self._plan, self._chip, self._results = plan, plan.chip, (lines, pixels)
        self._lines, self._pixels = plan.y.sums(lines), plan.x.sums(pixels)
        self._column_tiles = plan.all_column_tiles / plan.column_blocks
        self._depth_tiles = plan.all_depth_tiles / plan.depth_steps if plan.mixes else 1

    def cycles(self) -> tuple[float, float]:
        """Those of a step, and those that the first loads and the last store add."""
        plan, chip = self._plan, self._chip
        assert chip.description.fence is not None
        tracks, depth = chip.description.fence.tracks_hazards, plan.depth_steps
        compute, a, b = self._compute(), self._input(), self._weights()
        first, store = self._first_sums(), self._store()
        latency, exposure = chip.dma.latency + chip.product.latency, _EXPOSED if tracks else 1
        rings, turnaround = (
            plan.rings,
            first.queue + store.queue + latency * (1 + bool(first.queue)),
        )
        hides_sums = rings["output"].slots > 1
        exposed = 0 if hides_sums or plan.pixel_blocks * plan.column_blocks == 1 else turnaround
        if plan.layer.kind == "terms" and hides_sums:
            turnaround /= 2
        a_share = 1 / plan.column_blocks if rings["input"].holds else 1
        b_share = 1 / plan.pixel_blocks if rings["weight"].holds else 1
        total = exposed * exposure / depth + (0 if tracks else chip.product.latency)
        for has_a, a_weight in ((True, a_share), (False, 1 - a_share)):
            for has_b, b_weight in ((True, b_share), (False, 1 - b_share)):
                if not a_weight * b_weight:
                    continue
                hidden, waited = first.queue / depth, 0.0
                bus = (first.bus + store.bus) / depth
                commands = compute.commands + (first.commands + store.commands) / depth
                for work, is_due, ring in ((a, has_a, rings["input"]), (b, has_b, rings["weight"])):
                    if is_due and work.queue:
                        bus, commands = bus + work.bus, commands + work.commands
                        hidden += work.queue
                        waited += (work.queue + latency) * exposure * (ring.slots == 1)
                issue = commands * chip.description.host.cycles_per_command
                others = (hidden + latency, bus, issue, hides_sums * turnaround / depth)
                # Queues that are nearly as busy as the busiest get in its way.
                busiest = max(compute.queue + waited, *others) + 0.02 * sum(others)
                total += a_weight * b_weight * busiest
        ends = a.queue + b.queue / (self._column_tiles if tracks else 1) + first.queue + store.queue
        return total, ends + 2 * latency

    def _compute(self) -> _Work:
        plan, product = self._plan, self._chip.product
        if plan.layer.kind == "terms":
            return _Work()
        lines, run = (
            (1, self._lines * self._pixels) if plan.is_flat else (self._lines, self._pixels)
        )
        is_strided = plan.layer.x.stride > plan.x.gather
        height = 1 if is_strided and not product.takes("a_stride") else self._chip.height
        whole, rest = divmod(run, height)
        scale = 1 if product.kind == "gemm" else product.shape[0]
        each = lines * (whole * product.cycles_for(height * scale))
        each += lines * (product.cycles_for(rest) if rest else 0)
        preload = max(product.preload_cycles - product.cycles_for(min(run, height) * scale), 0)
        tiles = self._column_tiles * self._depth_tiles * plan.taps
        changes = self._column_tiles if plan.layer.kind == "sum" else tiles
        calls = tiles * lines * (whole + bool(rest))
        return _Work(tiles * each + changes * preload, 0, calls * product.commands)

    def _input(self) -> _Work:
        plan, layer, call = self._plan, self._plan.layer, self._chip.loads["input"]
        if not plan.rings["input"].bytes:
            return _Work()
        lines, pixels = plan.y.pixels(self._results[0]), plan.x.pixels(self._results[1])
        tiles = self._depth_tiles if plan.mixes else self._column_tiles
        width = min(plan.depth, layer.channels) * self._chip.sizes["input"]
        if not call.cuts_tiles and not self._chip.reads_in_place(layer.channels):
            return self._transfer(call, tiles, lines, pixels * width, 1)
        is_joined = pixels == layer.x.extent and plan.y.gather * plan.x.gather == 1
        runs = (1, lines * pixels) if is_joined else (lines, pixels)
        work = self._transfer(call, *runs, width, tiles)
        return work._replace(commands=work.commands * (2 if layer.x.is_padded else 1))

    def _weights(self) -> _Work:
        chip, tiles = self._chip, self._depth_tiles * self._plan.taps
        call, rows, width = chip.loads["weight"], chip.weight_rows, chip.row_bytes["weight"]
        if self._plan.layer.kind in ("sum", "terms"):
            return _Work()
        if call.cuts_tiles:
            return self._transfer(call, self._column_tiles, rows, width, tiles)
        return self._transfer(call, self._column_tiles, 1, tiles * rows * width, 1)

    def _first_sums(self) -> _Work:
        plan, chip, parts = self._plan, self._chip, [_Work()]
        if plan.layer.has_bias:
            work = self._sums_transfer(chip.loads["output"], chip.sizes["output"])
            rows = self._column_tiles * self._lines * self._pixels
            parts.append(_Work(rows, 0, work.commands) if chip.dma.broadcasts else work)
        if plan.layer.kind == "terms" and chip.term_load:
            parts += [self._sums_transfer(chip.term_load, 1)] * plan.layer.inputs
        return _Work(*map(sum, zip(*parts, strict=True)))

    def _store(self) -> _Work:
        plan, chip, layer = self._plan, self._chip, self._plan.layer
        call = chip.narrow_store if layer.output else chip.raw_store
        assert call is not None
        if layer.pool:
            rows = self._results[0] * self._results[1] * self._column_tiles
            on_bus = rows * plan.columns / chip.dma.bytes_per_cycle
            each = max(layer.pool[0].taps ** 2, chip.dma.request_cycles)
            return _Work(max(rows * each, on_bus), on_bus, 2 * self._column_tiles)
        if plan.run.writes_chip:
            calls = self._column_tiles * self._lines
            return _Work(calls * (self._pixels + chip.dma.call_cycles), 0, calls)
        return self._sums_transfer(call, 1 if layer.output else chip.sizes["output"])

    def _sums_transfer(self, call: Transfer, size: int) -> _Work:
        plan, height = self._plan, self._chip.height
        is_joined = plan.x.count == 1 and (plan.is_flat or not plan.interleaves)
        runs, run = (1, self._lines * self._pixels) if is_joined else (self._lines, self._pixels)
        is_wide = call.takes("tile_stride") or (plan.interleaves and call.tile_stride == height)
        if plan.interleaves:
            runs, run = runs * ceil_div(run, height), ceil_div(run, ceil_div(run, height))
        tiles, width = self._column_tiles, min(plan.columns, plan.layer.filters) * size
        return self._transfer(call, runs * (1 if is_wide else tiles), run, width, tiles**is_wide)

    def _transfer(
        self, call: Transfer, runs: float, rows: int, width: float, tiles: float
    ) -> _Work:
        """`runs` boxes, each of `rows` rows with `tiles` tiles of `width` bytes."""
        dma = self._chip.dma
        row = width * tiles
        widest = min(row if call.cuts_tiles else width, dma.max_row_bytes or row)
        pieces = -(-row // widest)
        requests = pieces * -(-row / pieces // (dma.request_bytes or row))
        calls = runs * pieces * ceil_div(rows, (dma.max_rows or rows) if call.takes("rows") else 1)
        on_bus = runs * rows * row / dma.bytes_per_cycle
        busy = max(on_bus, runs * rows * max(requests * dma.request_cycles, tiles))
        return _Work(busy + calls * dma.call_cycles, on_bus, calls * call.commands)
