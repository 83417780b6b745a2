"""Finds the 2-D box that a DMA call should move in the loops of a copy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from search_spaces.accelerator.calls import Transfer
from search_spaces.accelerator.nests import Leaf, least
from search_spaces.errors import Rejected
from search_spaces.ir import Var
from search_spaces.linear import Linear


@dataclass(frozen=True, eq=False)
class FusedLoop:
    """Neighbouring loops of a copy, fused into one.

    `chip`, `memory` and `bounds` say what a step adds to the two offsets and to each bound.
    """

    loops: tuple[Var, ...]
    extent: int
    chip: int
    memory: int
    bounds: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class BoxCopy:
    """A copy that moves one 2-D box at each pass through the `outer` loops.

    The offsets and bounds are those of the box's first corner.
    """

    outer: Mapping[Var, int]
    rows: FusedLoop
    columns: FusedLoop
    chip: Linear
    memory: Linear
    bounds: Sequence[Linear]


def plan_boxes(leaf: Leaf, chip: Linear, chain: Mapping[Var, int], call: Transfer) -> BoxCopy:
    bounds = [each for each in leaf.bounds if least(each, {**chain, **leaf.loops}) < 0]
    forms = [chip, leaf.offset, *bounds]
    if not all(isinstance(term, tirx.Var) for form in forms for term, _ in form.terms):
        raise Rejected("a copy to or from on-chip memory has no constant strides")
    runs: list[FusedLoop] = []
    for var, extent in reversed(list(leaf.loops.items())):
        on_chip, in_memory, *steps = (form.coefficient(var) for form in forms)
        run = FusedLoop((var,), extent, on_chip, in_memory, tuple(steps))
        if extent > 1 and runs and _continues(runs[-1], run):
            runs[-1] = replace(
                runs[-1], loops=(*runs[-1].loops, var), extent=runs[-1].extent * extent
            )
        elif extent > 1:
            runs.append(run)
    single = FusedLoop((), 1, 1, 1, (0,) * len(bounds))
    is_usable = bool(runs) and runs[0].chip == 1
    columns = (
        runs[0] if is_usable and (runs[0].memory == 1 or call.takes("column_stride")) else single
    )
    chip_stride = "dst_stride" if leaf.kind == "load" else "src_stride"
    others = [
        run
        for run in runs
        if run is not columns
        and not any(a and b for a, b in zip(run.bounds, columns.bounds, strict=True))
    ]
    rows = max(
        others,
        key=lambda run: (call.takes(chip_stride) or run.chip == columns.extent, run.extent),
        default=replace(single, chip=columns.extent, memory=columns.extent),
    )
    inside = {*rows.loops, *columns.loops}
    outer = {var: extent for var, extent in leaf.loops.items() if var not in inside}
    chip, memory, *bounds = (
        Linear(tuple(each for each in form.terms if each[0] not in inside), form.constant)
        for form in forms
    )
    return BoxCopy(outer, rows, columns, chip, memory, bounds)


def _continues(inner: FusedLoop, outer: FusedLoop) -> bool:
    pairs = zip(
        (inner.chip, inner.memory, *inner.bounds),
        (outer.chip, outer.memory, *outer.bounds),
        strict=True,
    )
    return all(step * inner.extent == next_step for step, next_step in pairs)
