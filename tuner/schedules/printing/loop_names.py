"""Names loops after the axes that they run over, and after their place in a tiling."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tvm import s_tir

from search_spaces import ir
from tuner.schedules.printing.trace_calls import RandomVariable, TraceInstruction

_UNNAMED_AXIS = re.compile(r"(v|ax|i)?\d+(_\w+)?")
_LONGEST_FUSED_NAME = 24


def axis_name(loop: Any, block: Any, blocks: Sequence[Any], remapped: Sequence[str]) -> str:
    """`remapped` names the block's axes if `transform_block_layout` has replaced them."""
    realize = next(r for r in ir.collect(loop, s_tir.SBlockRealize) if r.block.same_as(block))
    for position, binding in enumerate(realize.iter_values):
        if loop.loop_var in ir.variables_in(binding):
            var = block.iter_vars[position].var
            others = (str(other.name) for other in _same_axis_elsewhere(var, block, blocks))
            for name in (str(var.name), *remapped[position : position + 1], *others):
                if name and not _UNNAMED_AXIS.fullmatch(name.removeprefix("v_")):
                    return name.removeprefix("v_")
    return str(loop.loop_var.name)


def remapped_axes(index_map: Mapping[str, Any]) -> list[str]:
    """`yx` and `k` for `lambda k, y, x: (y * 28 + x, k)`."""

    def sources(tree: list[Any]) -> list[str]:
        if tree[0] == "index":
            return [index_map["indices"][tree[1]][0]]
        return [name for part in tree[1:] if isinstance(part, list) for name in sources(part)]

    return ["".join(dict.fromkeys(sources(result))) for result in index_map["results"]]


def split_names(
    loop: RandomVariable, name: str, steps: Sequence[TraceInstruction]
) -> dict[RandomVariable, str]:
    """Names all that `loop` is split into, at once or in stages: `k_outer` to `k_inner`."""
    splits = {step.args[0]: step.outputs for step in steps if step.method == "split"}
    names = {}

    def leaves(handle: RandomVariable) -> list[RandomVariable]:
        if handle not in splits:
            return [handle]
        names.update(dict.fromkeys(splits[handle], f"{name}_rest"))
        return [leaf for part in splits[handle] for leaf in leaves(part)]

    final = leaves(loop)
    middles = ["middle"] if len(final) == 3 else [f"middle{i}" for i in range(1, len(final) - 1)]
    places = zip(final, ["outer", *middles, "inner"], strict=False)
    return names | {handle: f"{name}_{place}" for handle, place in places}


def fused_name(sources: Sequence[str]) -> str:
    joined = "_".join(sources)
    return joined if len(joined) <= _LONGEST_FUSED_NAME else "fused"


def _same_axis_elsewhere(var: ir.Var, block: Any, blocks: Sequence[Any]) -> list[ir.Var]:
    """A copy that TVM adds has axes v0, v1...; its neighbours index the same buffers by name."""
    return [
        found
        for region in (*block.writes, *block.reads)
        for dimension, span in enumerate(region.region)
        if span.min.same_as(var)
        for other in blocks
        for their in (*other.writes, *other.reads)
        if their.source.same_as(region.source)
        for found in ir.collect(their.region[dimension].min, type(var))
    ]
