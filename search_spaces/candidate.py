"""One schedule of a task, as text: the form in which it is stored, sent and exported."""

from dataclasses import dataclass
from typing import Any

from tvm import s_tir

from search_spaces.program import Program, split_program
from search_spaces.target import Target
from search_spaces.task import Task
from search_spaces.traces import apply_trace
from search_spaces.variants import Variant


@dataclass(frozen=True)
class Candidate:
    """A schedule in its stored form: a rewrite of the task, and a trace to replay on the result."""

    variant: Variant
    trace: str

    def replay(self, task: Task, target: Target) -> Any:
        """The `s_tir.Schedule` at the end of the trace. Raises ReplayError."""
        target.register_intrinsics()
        schedule = s_tir.Schedule(self.variant.apply(task), seed=1)
        apply_trace(self.trace, schedule)
        return schedule

    def program(self, task: Task, target: Target) -> Program:
        return split_program(task, self.replay(task, target).mod["main"])
