"""Replays a trace and keeps what each step saw, so that a loop can be followed through it.

A loop is known by its variable, which stays the same while the loops around it change.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV

from search_spaces import ir
from search_spaces.ir import PrimFunc, Var

#: The name of a function, and of a block in it.
BlockName = tuple[str, str]


@dataclass(frozen=True, eq=False)
class BlockNest:
    """A block and the `For` nodes around it, outermost first."""

    realize: Any
    loops: tuple[Any, ...]

    @property
    def variables(self) -> list[Var]:
        return [loop.loop_var for loop in self.loops]

    def axes_of(self, var: Var) -> tuple[int, ...]:
        """The positions of the block's axes that the loop runs over."""
        bindings = enumerate(self.realize.iter_values)
        return tuple(axis for axis, value in bindings if var in ir.variables_in(value))


@dataclass(frozen=True, eq=False)
class ScheduleState:
    """The functions of a schedule at one moment."""

    functions: Mapping[str, PrimFunc]

    @cached_property
    def nests(self) -> list[tuple[BlockName, BlockNest]]:
        return [
            ((name, str(nest.realize.block.name_hint)), nest)
            for name, func in self.functions.items()
            for nest in _nests(func.body, ())
        ]

    @cached_property
    def loops(self) -> dict[Var, Any]:
        return {loop.loop_var: loop for _, nest in self.nests for loop in nest.loops}

    def nest_of(self, block: Any) -> tuple[BlockName, BlockNest]:
        return next(each for each in self.nests if each[1].realize.block.same_as(block))

    def nest_named(self, name: BlockName) -> BlockNest | None:
        return next((nest for found, nest in self.nests if found == name), None)


@dataclass(frozen=True, eq=False)
class TraceStep:
    """One instruction of a replayed trace, with the schedule before and after it.

    `inputs` holds nodes in place of handles: a `For`, an `SBlock`, or None for a location that is
    no loop. `made` holds the variables of the loops that the instruction returned.
    """

    position: int
    instruction: Any
    decision: Any
    inputs: tuple[Any, ...]
    made: tuple[Var, ...]
    before: ScheduleState
    after: ScheduleState

    @property
    def kind(self) -> str:
        return str(self.instruction.kind.name)

    @property
    def only_asks(self) -> bool:
        return self.kind.startswith(("Get", "Sample"))

    @property
    def loops(self) -> list[Var]:
        return [node.loop_var for node in self.inputs if isinstance(node, tirx.For)]

    @property
    def rebuilt(self) -> list[Var]:
        """The new loops for which the step returned no handle."""
        known = {*self.before.loops, *self.made}
        return [var for var in self.after.loops if var not in known]


def replay(module: Any, trace: Any) -> list[TraceStep]:
    schedule = s_tir.Schedule(module, seed=1)
    states: list[ScheduleState] = []
    inputs: list[tuple[Any, ...]] = []
    made: list[tuple[Var, ...]] = []

    def look_back() -> None:
        functions = schedule.mod.functions_items()
        states.append(
            ScheduleState(
                {str(k.name_hint): f for k, f in functions if isinstance(f, tirx.PrimFunc)}
            )
        )
        if inputs:
            outputs = schedule.trace.insts[len(inputs) - 1].outputs
            nodes = [_node(schedule, handle) for handle in outputs]
            made.append(tuple(node.loop_var for node in nodes if isinstance(node, tirx.For)))

    # TVM asks before every step, not only before one that samples.
    def watch(_instruction: Any, handles: Any, _attrs: Any, decision: Any) -> Any:
        look_back()
        inputs.append(tuple(_node(schedule, handle) for handle in handles))
        return decision

    trace.apply_to_schedule(schedule, remove_postproc=False, decision_provider=watch)
    look_back()
    return [
        TraceStep(i, each, trace.get_decision(each), inputs[i], made[i], states[i], states[i + 1])
        for i, each in enumerate(trace.insts)
    ]


def extent_of(loop: Any) -> int | None:
    """None for a symbolic size."""
    return int(loop.extent) if isinstance(loop.extent, tirx.IntImm) else None


def _node(schedule: Any, handle: Any) -> Any:
    if isinstance(handle, LoopRV | SBlockRV):
        return schedule.get_sref(handle).stmt
    if isinstance(handle, tirx.Expr) and ir.variables_in(handle):
        return schedule.get(handle)
    return handle


def _nests(statement: Any, around: tuple[Any, ...]) -> Iterator[BlockNest]:
    if isinstance(statement, tirx.For):
        yield from _nests(statement.body, (*around, statement))
    elif isinstance(statement, s_tir.SBlockRealize):
        yield BlockNest(statement, around)
        yield from _nests(statement.block.body, ())
    elif isinstance(statement, tirx.SeqStmt):
        for each in statement.seq:
            yield from _nests(each, around)
    else:
        for field in ("body", "then_case", "else_case"):
            if (part := getattr(statement, field, None)) is not None:
                yield from _nests(part, around)
