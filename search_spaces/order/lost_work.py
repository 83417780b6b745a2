"""Finds the steps whose loops a later `compute_at` or `reverse_compute_at` builds anew."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import tvm_ffi
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Var
from search_spaces.order.replay import BlockName, TraceStep

MOVES = ("ComputeAt", "ReverseComputeAt")
#: These replace the loops that they are given by those that they return.
RESHAPES = ("Split", "Fuse")
_KINDS = ("Parallel", "Vectorize", "Unroll", "Bind")


@dataclass(frozen=True, eq=False)
class LostWork:
    """A finding that `move`, a `compute_at` or its reverse, discards the `lost` steps."""

    move: TraceStep
    lost: tuple[TraceStep, ...]

    @property
    def block(self) -> BlockName:
        return self.move.before.nest_of(self.move.inputs[0])[0]


def find_lost_work(steps: Sequence[TraceStep]) -> Iterator[LostWork]:
    """One finding for each move that throws something away. No step is in two of them."""
    parts: dict[Var, tuple[Var, ...]] = {}
    # Loops whose shape another step has put to use, so that it lives on without them.
    used: set[Var] = set()
    standing: list[TraceStep] = []

    def leaves(var: Var) -> set[Var]:
        return {leaf for part in parts[var] for leaf in leaves(part)} if var in parts else {var}

    def is_lost(step: TraceStep, dead: set[Var]) -> bool:
        if step.kind not in (*RESHAPES, "Reorder"):
            return not dead.isdisjoint(step.loops)
        final = {leaf for var in step.loops for leaf in leaves(var)}
        return not dead.isdisjoint(final) and used.isdisjoint(final)

    for step in steps:
        if step.kind in MOVES:
            dead = step.before.loops.keys() - step.after.loops.keys()
            if lost := tuple(earlier for earlier in standing if is_lost(earlier, dead)):
                standing = [earlier for earlier in standing if earlier not in lost]
                yield LostWork(step, lost)
        elif step.kind in RESHAPES:
            parts |= dict.fromkeys(set(step.loops) - set(step.made), step.made)
        elif step.kind == "Unannotate":
            standing = [earlier for earlier in standing if not _takes_back(step, earlier)]
        used |= _put_to_use(step)
        if _shapes_loops(step):
            standing.append(step)


def _shapes_loops(step: TraceStep) -> bool:
    if step.kind == "Reorder":
        before, after = (list(state.functions.values()) for state in (step.before, step.after))
        return not tvm_ffi.structural_equal(before, after)
    if step.kind == "Fuse":
        return len(step.loops) > 1
    return step.kind in ("Split", "Annotate", *_KINDS) and bool(step.loops)


def _takes_back(step: TraceStep, earlier: TraceStep) -> bool:
    return (
        earlier.kind == "Annotate"
        and set(earlier.loops) == set(step.loops)
        and earlier.instruction.attrs[0] == step.instruction.attrs[0]
    )


def _put_to_use(step: TraceStep) -> set[Var]:
    if step.kind in ("Blockize", "Tensorize"):
        return {loop.loop_var for loop in ir.collect(step.inputs[0], tirx.For)}
    if step.kind == "RFactor":  # the new block gets a copy of the whole nest
        around = (set(nest.variables) for _, nest in step.before.nests)
        return {var for loops in around if step.loops[0] in loops for var in loops}
    return set()
