"""The tilings that a layer can have, and those of them that the estimate likes best."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from search_spaces.accelerator.fields import ceil_div
from search_spaces.accelerator.layers.cost import estimated_cycles
from search_spaces.accelerator.layers.layer import Layer, LayerRun, LayerTiling
from search_spaces.accelerator.layers.plan import LayerPlan, tile_widths
from search_spaces.accelerator.rows import RowChip
from search_spaces.accelerator.tiling import block_sizes

TilingChoices = Mapping[str, Sequence[Any]]
_EITHER = (False, True)
#: Which loop is outermost, and which operands are held.
_STRATEGIES: Sequence[Mapping[str, bool]] = (
    {},
    {"hold_a": True},
    {"hold_a": True, "hold_b": True},
    {"columns_first": True, "hold_b": True},
    {"columns_first": True, "hold_a": True, "hold_b": True},
)
_DESCENTS = 4


def tiling_choices(chip: RowChip, layer: Layer, *, may_pack: bool) -> TilingChoices:
    """The values that each field of a LayerTiling may have. The first of each always fits best."""
    depth, columns = tile_widths(chip, layer)
    _, height, width, _ = layer.result_shape
    widths = [min(n * chip.height, width) for n in block_sizes([ceil_div(width, chip.height)])]
    narrow = [n for n in block_sizes([width]) if n < chip.height or layer.pool]
    channels = [layer.channels, *[layer.packed().channels] * may_pack]
    mixes, has_weights = layer.kind == "conv", layer.kind in ("conv", "depthwise")
    store = chip.narrow_store if layer.output else chip.raw_store
    has_fixed_tiles = store is not None and store.tile_stride == chip.height
    return {
        "lines": block_sizes([height]),
        "pixels": sorted({*narrow, *widths}),
        "column_tiles": block_sizes([ceil_div(layer.filters, columns)]),
        "depth_tiles": block_sizes(ceil_div(n, depth) for n in channels) if mixes else [1],
        "columns_first": _EITHER[: 1 + has_weights],
        "hold_a": _EITHER[: 1 + mixes],
        "hold_b": _EITHER[: 1 + has_weights],
        "double_a": _EITHER[: 1 + (layer.kind != "terms")],
        "double_b": _EITHER[: 1 + has_weights],
        "double_out": _EITHER,
        "interleave": _EITHER[: 1 + (has_fixed_tiles and not layer.pool)],
        "pack": _EITHER[: 1 + may_pack],
        "by_line": _EITHER[: 1 + (has_fixed_tiles and height > 1 and layer.x.taps == 1)],
    }


def effective(plan: LayerPlan) -> LayerTiling:
    """The tiling without the settings that make no difference to its plan."""
    tiling, rings = plan.tiling, plan.rings
    has_weights = plan.layer.kind in ("conv", "depthwise")
    tiling = replace(
        tiling,
        columns_first=tiling.columns_first and min(plan.pixel_blocks, plan.column_blocks) > 1,
        hold_a=rings["input"].holds,
        hold_b=rings["weight"].holds and has_weights,
        interleave=plan.interleaves and plan.column_tiles > 1,
        by_line=tiling.by_line and plan.y.block > 1,
    )
    for name in ("double_a", "double_b", "double_out"):
        single = replace(tiling, **{name: False})
        if LayerPlan(plan.chip, plan.run, single, plan.reserved).rings == rings:
            tiling = single
    return tiling


def best_tilings(
    chip: RowChip, run: LayerRun, reserved: int, choices: TilingChoices
) -> list[tuple[float, LayerTiling]]:
    """The ends of descents from the best points of a coarse grid, with their estimates."""
    costs: dict[LayerTiling, float] = {}

    def cost(tiling: LayerTiling) -> float:
        if tiling not in costs:
            plan = LayerPlan(chip, run, tiling, reserved)
            costs[tiling] = math.inf if plan.overflow() else estimated_cycles(plan)
        return costs[tiling]

    def descend(tiling: LayerTiling) -> LayerTiling:
        for name in [*choices] * 2:
            tiling = min([tiling, *(replace(tiling, **{name: n}) for n in choices[name])], key=cost)
        return tiling

    leaders = [min(grid, key=cost) for grid in _grids(choices, chip.height)]
    starts = [*sorted(leaders, key=cost)[:_DESCENTS], LayerTiling()]
    ends = dict.fromkeys(descend(start) for start in starts if cost(start) < math.inf)
    return sorted(((cost(end), end) for end in ends), key=lambda each: each[0])


def _grids(choices: TilingChoices, height: int) -> Iterator[list[LayerTiling]]:
    """For each strategy, double-buffered blocks whose sizes are about powers of two."""
    widest = choices["pixels"][-1]
    shapes = [(1, n) for n in _doubling(choices["pixels"]) if min(height, widest) <= n < widest]
    shapes += [(n, widest) for n in _doubling(choices["lines"])]
    shapes += [(n, m) for n in _doubling(choices["lines"])[1:4] for _, m in shapes[:2]]
    depths = _doubling(choices["depth_tiles"])
    depths = sorted({depths[-1], *(n for n in depths if n >= 4)})[::-1][::2]
    doubled = {name: choices[name][-1] for name in ("double_a", "double_b", "double_out")}
    sizes = list(
        itertools.product(dict.fromkeys(shapes), _doubling(choices["column_tiles"]), depths)
    )
    for strategy in _STRATEGIES:
        if all(True in choices[name] for name in strategy):
            for interleave, pack in itertools.product(choices["interleave"], choices["pack"]):
                fixed = {**doubled, **strategy, "interleave": interleave, "pack": pack}
                yield [LayerTiling(*shape, *tiles, **fixed) for shape, *tiles in sizes]


def _doubling(sizes: Sequence[int]) -> list[int]:
    kept = [sizes[0]]
    for size in sizes[1:]:
        if size >= 1.7 * kept[-1] or size == sizes[-1]:
            kept.append(size)
    return kept
