"""What a CPU's spaces must keep to when one point serves many sizes, and shares its weights."""

import functools
import math
from collections.abc import Iterator

from search_spaces import ir
from search_spaces.cpu.arrangement import Arrangement, Dim, arrangements
from search_spaces.cpu.contraction import ContractionSpace
from search_spaces.cpu.narrow import NarrowSpace
from search_spaces.cpu.problem import Tiling, sides_of
from search_spaces.cpu.winograd_space import WinogradSpace
from search_spaces.errors import Rejected
from search_spaces.sizes import is_ranged
from search_spaces.space import Params, SearchSpace
from search_spaces.stages import Stage

# With this many blocks for each thread, an uneven share costs little.
_MANY_BLOCKS = 4


@functools.singledispatch
def packed_like(space: SearchSpace, params: Params, other: Params) -> Params:
    """The nearest point that prepares constants as `other` does, a point of another size."""
    return params


@functools.singledispatch
def fit_for_range(space: SearchSpace, params: Params, anchor: Stage) -> Params:
    """The nearest point that also suits smaller sizes. Raises Rejected if there is none.

    `anchor` is the ranged task's heaviest stage.
    """
    return params


@packed_like.register
def _(space: NarrowSpace, params: Params, other: Params) -> Params:
    return {**params, "vectors": other["vectors"]}


@packed_like.register
def _(space: WinogradSpace, params: Params, other: Params) -> Params:
    if all(params[name] == other[name] for name in ("size", "vectors")):
        return params
    rows = min(int(other["rows"]), int(space.parameters["rows"][-1]))
    return {**params, "size": other["size"], "vectors": other["vectors"], "rows": rows}


@packed_like.register
def _(space: ContractionSpace, params: Params, other: Params) -> Params:
    weights = [each for each in space.problem.contraction.operands if each.constant]
    if not any(each.is_plain for each in weights):
        return params
    point, columns = dict(params), str(other["axes"]).rpartition("x")[2]
    names = [str(point["axes"]), str(other["axes"]), *map(str, space.parameters["axes"])]
    alike = (n for n in names if n in space.parameters["axes"] and n.rpartition("x")[2] == columns)
    point["axes"] = axes = next(alike, names[0])
    in_lanes = any(_arrangements(space)[axes].columns.stride(w.offset) != 0 for w in weights)
    if point[side := "vectors" if in_lanes else "rows"] != other[side]:
        if other[side] not in space.parameters[side]:
            raise Rejected("it has no tile as wide as the panels of the shared weights")
        for name in ("rows", "vectors"):
            point[name] = min(int(other[name]), int(space.parameters[name][-1]))
    if space.problem.window:
        inside = ("inner", "unrolled") if len(space.problem.window) > 1 else ("unrolled",)
        if not (point["window"] in inside and other["window"] in inside):
            point |= {name: other[name] for name in ("window", "depth_blocks")}
    return point


@fit_for_range.register
def _(space: WinogradSpace, params: Params, anchor: Stage) -> Params:
    ranged = {axis.var for axis in anchor.axes if is_ranged(axis.extent)}
    for index in (index for load in anchor.loads for index in load.indices):
        if len(used := ir.variables_in(index)) > 1 and used & ranged:
            raise Rejected("its tiles would run past the edge of an image whose size is a range")
    return params


@fit_for_range.register
def _(space: ContractionSpace, params: Params, anchor: Stage) -> Params:
    pairs = zip(space.problem.contraction.anchor.spatial_axes, anchor.spatial_axes, strict=False)
    ranged = {ours for ours, theirs in pairs if is_ranged(theirs.extent)}
    arrangement = _arrangements(space)[str(params["axes"])]
    if any(ranged.intersection(dim.axes[1:]) for dim in arrangement.dims):
        raise Rejected("it joins rows whose length is a range")
    threads = space.target.threads

    def varies(*dims: Dim | None) -> bool:
        return any(ranged.intersection(dim.axes) for dim in dims if dim)

    def is_balanced(point: Params) -> bool:
        """Whether the threads get even shares, however many of the blocks a call has."""
        sides = sides_of(space.problem, arrangement, Tiling(**point))  # type: ignore[arg-type]
        even = math.prod(dim.extent for dim in arrangement.batch if not varies(dim))
        for side in sides[:: -1 if point["order"] == "columns" else 1]:
            if varies(side.dim, side.outer_loop) and side.blocks > 1:
                even *= 1 if side.blocks < 2 * _MANY_BLOCKS * threads else threads
                break
            even *= side.blocks
        return even % threads == 0 or even >= _MANY_BLOCKS * threads

    def neighbours() -> Iterator[Params]:
        for name in ("row_block", "column_block"):
            for order in space.parameters["order"]:
                yield from ({**params, "order": order, name: n} for n in space.parameters[name])

    if not params["parallel"] or not ranged or is_balanced(params):
        return params
    balanced = filter(is_balanced, space.legal_points(neighbours()))
    return min(balanced, key=space.estimate, default=params)


@functools.lru_cache(256)
def _arrangements(space: ContractionSpace) -> dict[str, Arrangement]:
    return arrangements(space.problem.contraction, space.problem.group)
