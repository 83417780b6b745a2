"""Moves the steps that a `compute_at` discards to after it, onto the loops that it builds.

A move is a `compute_at` or a `reverse_compute_at`. It gives the block a smaller region, so a split
keeps its inner factors and loses outer ones.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx
from tvm.s_tir.schedule import Instruction, InstructionKind, LoopRV, SBlockRV

from search_spaces.errors import SpaceError, tvm_reason
from search_spaces.ir import Var
from search_spaces.order.lost_work import MOVES, RESHAPES, LostWork, find_lost_work
from search_spaces.order.replay import BlockName, BlockNest, TraceStep, extent_of, replay


class Unrepairable(SpaceError):
    """The reason why a move cannot be repaired.

    `position` is the step that is in the way, and the message says what that step does.
    """

    def __init__(self, position: int, reason: str) -> None:
        super().__init__(reason)
        self.position = position


@dataclass(frozen=True, eq=False)
class Repair:
    """A repaired trace, with the moves that were repaired and those that could not be.

    Moves are given by their positions in the original trace.
    """

    trace: Any
    repaired: tuple[int, ...]
    refused: dict[int, Unrepairable]


def repair(module: Any, trace: Any) -> Repair:
    """Repairs each move that it can. One repair can call for another, so it looks again."""
    origins = list(range(len(trace.insts)))
    repaired: list[int] = []
    refused: dict[int, Unrepairable] = {}
    for _ in range(len(origins) ** 2):
        steps = replay(module, trace)
        found = (f for f in find_lost_work(steps) if origins[f.move.position] not in refused)
        if (finding := next(found, None)) is None:
            break
        move = origins[finding.move.position]
        try:
            try:
                rewrite = _Rewrite(module, steps, finding, keep_unit_loops=False)
            except Unrepairable:  # a later step may need a loop of one iteration
                rewrite = _Rewrite(module, steps, finding, keep_unit_loops=True)
        except Unrepairable as obstacle:
            refused[move] = Unrepairable(origins[obstacle.position], str(obstacle))
        else:
            trace, origins = rewrite.trace, [origins[i] for i in rewrite.origins]
            repaired.append(move)
    return Repair(trace, tuple(sorted(set(repaired) - set(refused))), refused)


@dataclass(frozen=True)
class _NewLoop:
    """A loop of the new trace."""

    handle: Any
    extent: int | None


class _Rewrite:
    """A copy of a trace in which one finding's lost steps come after its move.

    The constructor writes it, or raises Unrepairable.
    """

    def __init__(
        self, module: Any, steps: Sequence[TraceStep], finding: LostWork, *, keep_unit_loops: bool
    ) -> None:
        self._module, self._finding, self._keep_unit_loops = module, finding, keep_unit_loops
        self._instructions: list[Any] = []
        self._decisions: dict[Any, Any] = {}
        self.origins: list[int] = []
        self._position = 0
        # By a loop of the old trace. None stands for one that no longer exists.
        self._loops: dict[Var, _NewLoop | None] = {}
        self._handles: dict[Any, Any] = {}
        self._blocks: dict[BlockName, Any] = {}
        # The loops that a split or a fuse has replaced, and the outermost that came of each.
        self._spent: dict[Any, _NewLoop] = {}

        self._nest, self._own = _own_loops(finding)
        self._deferred = _dependent_steps(steps, finding, self._own)
        needed = {var for step in steps if not step.only_asks for var in step.loops}
        for name, nest in steps[0].before.nests:
            if needed & set(nest.variables) - self._loops.keys():
                self._look_up(name, nest, [v for v in nest.variables if v not in self._loops])
        at = finding.move.position + 1
        early = [step for step in steps[:at] if step not in self._deferred]
        for step in [*early, *self._deferred, *steps[at:]]:
            self._position = step.position
            self._write(step)
        self._replayed()

    @property
    def trace(self) -> Any:
        return s_tir.Trace(self._instructions, self._decisions)

    def _write(self, step: TraceStep) -> None:
        if step.only_asks and (step.kind != "SampleComputeLocation" or step.made):
            return  # each answer is looked up anew, or written as a number
        if step.kind in (*RESHAPES, "Reorder"):
            {"Split": self._split, "Fuse": self._fuse, "Reorder": self._reorder}[step.kind](step)
            return
        attrs = list(step.instruction.attrs)
        if step.kind in MOVES and self._keep_unit_loops and step in self._moved_now:
            attrs[0] = True
        pairs = zip(step.instruction.inputs, step.inputs, strict=True)
        inputs = [self._input(step, handle, node) for handle, node in pairs]
        outputs = [type(handle)() for handle in step.instruction.outputs]
        self._append(step.kind, inputs, attrs, outputs, step.decision)
        self._handles |= dict(zip(step.instruction.outputs, outputs, strict=True))
        made = [handle for handle in outputs if isinstance(handle, LoopRV)]
        for var, handle in zip(step.made, made, strict=False):
            self._loops[var] = _NewLoop(handle, extent_of(step.after.loops[var]))
        unknown = set(step.rebuilt)
        for name, nest in step.after.nests:
            is_the_move = step is self._finding.move and name == self._finding.block
            if (wanted := [var for var in nest.variables if var in unknown]) or is_the_move:
                unknown -= set(wanted)
                fresh = self._look_up(name, nest, wanted)
                if is_the_move:
                    self._loops |= {v: fresh.get(self._nest.axes_of(v)) for v in self._own}

    @property
    def _moved_now(self) -> list[TraceStep]:
        return [self._finding.move, *self._deferred]

    def _input(self, step: TraceStep, handle: Any, node: Any) -> Any:
        if isinstance(node, tirx.For):
            loop = self._loops.get(node.loop_var)
            while step.kind == "DecomposeReduction" and loop and loop.handle in self._spent:
                loop = self._spent[loop.handle]
            if loop is None:
                raise Unrepairable(step.position, "needs a loop that the move does not rebuild")
            return self._unspent(loop).handle
        if isinstance(handle, LoopRV | SBlockRV):
            return self._handles.get(handle) or self._block(step.before.nest_of(node)[0])
        return node

    def _split(self, step: TraceStep) -> None:
        loop = self._loops.get(step.loops[0])
        self._loops |= dict.fromkeys(step.made)
        if loop is None:
            return
        factors = [None if factor is None else int(factor) for factor in step.inputs[1:]]
        extents = [extent_of(step.after.loops[var]) for var in step.made]
        kept = list(step.made)
        if loop.extent is not None and loop.extent != extent_of(step.inputs[0]):
            extents = [*_fitted([extent or 1 for extent in extents[1:]], loop.extent)]
            if not self._keep_unit_loops:
                kept = [var for var, n in zip(kept, extents, strict=True) if n != 1] or kept[-1:]
                extents = [extent for extent in extents if extent != 1]
            factors = [None, *extents[1:]]
        if len(kept) == 1:
            self._loops[kept[0]] = loop
            return
        parts = [_NewLoop(LoopRV(), extent) for extent in extents]
        numbers = [factor and tirx.IntImm("int32", factor) for factor in factors]
        self._reshape(step, [loop], numbers, parts)
        self._loops |= dict(zip(kept, parts, strict=True))

    def _fuse(self, step: TraceStep) -> None:
        loops = [loop for var in step.loops if (loop := self._loops.get(var))]
        fused = next(iter(loops), None)
        if len(loops) > 1:
            fused = _NewLoop(LoopRV(), math.prod(loop.extent or 0 for loop in loops) or None)
            self._reshape(step, loops, [], [fused])
        self._loops[step.made[0]] = fused

    def _reorder(self, step: TraceStep) -> None:
        order = step.loops
        if order and any(self._loops.get(var) is None for var in order):
            # The loops that stay would otherwise change places with other ones than before.
            nest = next(n for _, n in step.after.nests if set(order) <= set(n.variables))
            places = [i for i, var in enumerate(nest.variables) if var in set(order)]
            order = nest.variables[places[0] : places[-1] + 1]
        handles = [self._unspent(loop).handle for var in order if (loop := self._loops.get(var))]
        if len(handles) > 1:
            self._append("Reorder", handles, [], [])

    def _reshape(
        self, step: TraceStep, old: list[_NewLoop], more: list[Any], new: list[_NewLoop]
    ) -> None:
        inputs = [self._unspent(loop).handle for loop in old]
        attrs = list(step.instruction.attrs)
        self._append(step.kind, [*inputs, *more], attrs, [loop.handle for loop in new])
        self._spent |= dict.fromkeys(inputs, new[0])

    def _unspent(self, loop: _NewLoop) -> _NewLoop:
        if loop.handle in self._spent:
            raise Unrepairable(self._position, "works on a loop that those steps would replace")
        return loop

    def _look_up(
        self, name: BlockName, old: BlockNest, wanted: list[Var]
    ) -> dict[tuple[int, ...], _NewLoop]:
        """Finds the loops that stand for `wanted`, and returns the newest by their axes."""
        last = next((step for step in reversed(self._replayed()) if not step.only_asks), None)
        nest = last.after.nest_named(name) if last else old
        if nest is None:
            raise Unrepairable(self._position, f"would no longer make the block {name[1]}")
        found = [_NewLoop(LoopRV(), extent_of(loop)) for loop in nest.loops]
        self._append("GetLoops", [self._block(name)], [], [loop.handle for loop in found])
        newest = set(last.rebuilt if last else wanted)
        fresh = [pair for pair in zip(nest.variables, found, strict=True) if pair[0] in newest]
        by_axes = {nest.axes_of(var): loop for var, loop in fresh}
        if last and last.kind in MOVES and len(fresh) == len(nest.realize.iter_values):
            by_axes = {(axis,): loop for axis, (_, loop) in enumerate(fresh)}
        by_axes.pop((), None)
        if len(fresh) == len(wanted):
            self._loops |= {var: loop for var, (_, loop) in zip(wanted, fresh, strict=True)}
        else:
            self._loops |= {var: by_axes.get(old.axes_of(var)) for var in wanted}
        return by_axes

    def _block(self, name: BlockName) -> Any:
        if name not in self._blocks:
            self._blocks[name] = SBlockRV()
            self._append("GetSBlock", [], [name[1], name[0]], [self._blocks[name]])
        return self._blocks[name]

    def _append(
        self, kind: str, inputs: list[Any], attrs: list[Any], outputs: list[Any], choice: Any = None
    ) -> None:
        self._instructions.append(Instruction(InstructionKind.get(kind), inputs, attrs, outputs))
        self.origins.append(self._position)
        if choice is not None:
            self._decisions[self._instructions[-1]] = choice

    def _replayed(self) -> list[TraceStep]:
        try:
            return replay(self._module, self.trace)
        except Exception as error:
            schedule = s_tir.Schedule(self._module, seed=1)
            try:
                self.trace.apply_to_schedule(schedule, remove_postproc=False)
            except Exception:
                position = self.origins[len(schedule.trace.insts)]
                raise Unrepairable(position, f"would then fail: {tvm_reason(error)}") from None
            raise


def _own_loops(finding: LostWork) -> tuple[BlockNest, list[Var]]:
    """The block's nest before the first lost step, and the loops of it that the move replaces."""
    first = finding.lost[0]
    nest = first.before.nest_named(finding.block)
    if nest is None:
        raise Unrepairable(first.position, "comes before the block is made")
    touched = {var for step in finding.lost for var in step.loops}
    dead = finding.move.before.loops.keys() - finding.move.after.loops.keys()
    start = min(i for i, var in enumerate(nest.variables) if var in touched | dead)
    own = nest.variables[start:]
    axes = [nest.axes_of(var) for var in own if nest.axes_of(var)]
    if any(len(each) > 1 for each in axes) or len(set(axes)) < len(axes):
        raise Unrepairable(first.position, "starts from loops that are not one to each axis")
    return nest, own


def _dependent_steps(
    steps: Sequence[TraceStep], finding: LostWork, own: list[Var]
) -> list[TraceStep]:
    """The lost steps, and those before the move that build on them."""
    loops, handles, deferred = set(own), set(), []
    for step in steps[finding.lost[0].position : finding.move.position]:
        if step.only_asks:
            continue
        if loops & set(step.loops) or any(each in handles for each in _handles_of(step)):
            deferred.append(step)
            loops |= {*step.made, *step.rebuilt}
            handles |= set(step.instruction.outputs)
    return deferred


def _handles_of(step: TraceStep) -> Iterator[Any]:
    return (each for each in step.instruction.inputs if isinstance(each, LoopRV | SBlockRV))


def _fitted(inner: Sequence[int], extent: int) -> list[int]:
    """The extents of a split with these inner factors, each cut down to what is left."""
    extents = []
    for factor in reversed(inner):
        extents.append(min(factor, extent))
        extent = math.ceil(extent / extents[-1])
    return [extent, *reversed(extents)]
