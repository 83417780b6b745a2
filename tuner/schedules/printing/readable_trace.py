"""A stored trace as the lines of a function that a person could have written."""

import json
from dataclasses import replace
from typing import Any

from tvm import s_tir

from search_spaces import ir
from search_spaces.ir import PrimFunc
from search_spaces.traces import apply_trace
from tuner.schedules.printing.loop_names import axis_name, fused_name, remapped_axes, split_names
from tuner.schedules.printing.names import AuthorNames, Identifiers
from tuner.schedules.printing.trace_calls import (
    RandomVariable,
    TraceInstruction,
    read_step,
    spell_call,
)

_RETURN_LISTS = {
    "get_loops",
    "get_child_blocks",
    "get_producers",
    "get_consumers",
    "get_output_blocks",
    "split",
    "loop_partition",
    "cache_inplace",
    "cache_index",
}
#: Stands for the whole function among the nodes of a replay.
_BODY = RandomVariable("")


class ReadableTrace:
    """A stored trace, to be printed as the body of a Python function.

    `func` is the function, under canonical names, that the trace starts from.
    """

    def __init__(self, func: PrimFunc, trace: str, authors: AuthorNames) -> None:
        self._func, self._authors = func, authors
        self._document = json.loads(trace)
        decisions = dict(self._document["decisions"])
        self._steps = [
            read_step(step, decisions.get(i)) for i, step in enumerate(self._document["steps"])
        ]
        # By handle: a sampled number, the first handle of the same loop, and the names to try.
        self._values: dict[RandomVariable, str] = {}
        self._aliases: dict[RandomVariable, RandomVariable] = {}
        self._wishes: dict[RandomVariable, tuple[str, ...]] = {}
        self._final = self._replay(len(self._steps))
        for position, step in enumerate(self._steps):
            self._study(position, step)

    @property
    def intrinsics(self) -> list[str]:
        return list(dict.fromkeys(s.args[1] for s in self._steps if s.method == "tensorize"))

    def lines(self) -> list[str]:
        steps, used = self._live_steps()
        identifiers, names, wishes = Identifiers(), dict(self._values), dict(self._wishes)

        def name_of(handle: RandomVariable) -> str:
            return names[self._aliases.get(handle, handle)]

        lines = []
        for step in steps:
            if step.method == "get_sblock":
                step = replace(step, args=(self._authors.of(step.args[0]),))
            call = spell_call(step, name_of)
            sources = [name_of(handle) for handle in step.inputs]
            if step.method == "split" and step.outputs[0] not in wishes:
                parts = split_names(step.args[0], sources[0], steps)
                wishes |= {handle: (name,) for handle, name in parts.items()}
            for handle in filter(used.__contains__, step.outputs):
                derived = fused_name(sources) if step.method == "fuse" else step.method
                names[handle] = identifiers.new(*wishes.get(handle, [derived]))
            if used.isdisjoint(step.outputs):
                lines.append(call)
                continue
            targets = [names[handle] if handle in used else "_" for handle in step.outputs]
            is_single_item = step.method in _RETURN_LISTS and len(targets) == 1
            lines.append(f"{f'({targets[0]},)' if is_single_item else ', '.join(targets)} = {call}")
        return lines

    def _live_steps(self) -> tuple[list[TraceInstruction], set[RandomVariable]]:
        live: list[TraceInstruction] = []
        used: set[RandomVariable] = set()
        for step in reversed(self._steps):
            only_asks = step.method.startswith(("get_", "sample_", "enter_postproc"))
            if not only_asks or not used.isdisjoint(step.outputs):
                live.append(step)
                used |= {self._aliases.get(h, h) for h in step.inputs if h not in self._values}
        return live[::-1], used

    def _study(self, position: int, step: TraceInstruction) -> None:
        if step.method == "sample_categorical":
            self._values[step.outputs[0]] = repr(step.args[0][step.args[-1]])
        elif step.method in ("sample_perfect_tile", "sample_partitioned_tile"):
            self._values |= dict(zip(step.outputs, map(repr, step.args[-1]), strict=True))
        elif step.method == "get_loops":
            self._study_loops(position, step)
        elif step.method == "get_sblock":
            self._wishes[step.outputs[0]] = (self._authors.of(step.args[0]),)
        else:
            for handle in step.outputs:
                if isinstance(node := self._final.get(handle), s_tir.SBlock):
                    self._wishes[handle] = (self._authors.of(node.name_hint),)

    def _study_loops(self, position: int, step: TraceInstruction) -> None:
        # Later steps destroy loops, so they can be seen only in a schedule that stops here.
        nodes = self._replay(position + 1)
        block = nodes[step.args[0]]
        blocks = [node for node in ir.collect(nodes[_BODY], s_tir.SBlock) if node.iter_vars]
        remapped: list[str] = []
        for earlier in self._steps[:position]:
            if earlier.method == "transform_block_layout" and block.same_as(
                nodes.get(earlier.args[0])
            ):
                remapped = remapped_axes(earlier.args[1].stored)
        for handle in step.outputs:
            loop = nodes[handle]
            first = next(earlier for earlier, node in nodes.items() if node.same_as(loop))
            if first != handle:
                self._aliases[handle] = first
            axis = axis_name(loop, block, blocks, remapped)
            self._wishes[handle] = (axis, f"{self._authors.of(block.name_hint)}_{axis}")

    def _replay(self, count: int) -> dict[RandomVariable, Any]:
        """The blocks and loops that exist after the first steps, oldest handle first."""
        steps = self._document["steps"][:count]
        decisions = [entry for entry in self._document["decisions"] if entry[0] < count]
        schedule = s_tir.Schedule(self._func, seed=1)
        apply_trace(json.dumps(self._document | {"steps": steps, "decisions": decisions}), schedule)
        nodes = {_BODY: schedule.mod["main"].body}
        for step, done in zip(self._steps, schedule.trace.insts, strict=False):
            for handle, output in zip(step.outputs, done.outputs, strict=True):
                if handle not in self._values and (node := _statement(schedule, output)):
                    nodes[handle] = node
        return nodes


def _statement(schedule: Any, output: Any) -> Any:
    if not isinstance(output, s_tir.schedule.SBlockRV | s_tir.schedule.LoopRV):
        return None
    try:
        return schedule.get(output)
    except Exception:  # it was split, fused or inlined away; TVM has no class for this error
        return None
