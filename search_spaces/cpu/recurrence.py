"""Scans and other loops in which an iteration reads what an earlier one has stored."""

from collections.abc import Iterable

from search_spaces.cpu.hardware import cpu_of
from search_spaces.cpu.stage_nest import PARALLEL_WORK
from search_spaces.errors import NotApplicable
from search_spaces.phases import ScheduleBuilder
from search_spaces.space import Params, SearchSpace
from search_spaces.target import Target
from search_spaces.task import Task
from search_spaces.variants import Variant
from search_spaces.variants.v2.loop_nests import read_recurrences


class RecurrenceSpace(SearchSpace):
    """The search space that runs independent recurrences side by side, each in its own order."""

    name = "recurrence"

    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        self._lanes = cpu_of(target).vector_bytes // 4
        nests = read_recurrences(task.func)
        self._heaviest = nest = max(nests, key=lambda each: each.work)
        if not nest.independent and any(len(each.loops) > 1 for each in nest.assignments):
            raise NotApplicable("none of its loops has independent iterations")
        may_pay = target.threads > 1 and nest.independent and nest.work >= PARALLEL_WORK // 4
        self.parameters = {
            "vectors": (1, 2, 4, 8, 16) if nest.across_lanes else (1,),
            "rows": (1, 2, 3, 4, 6, 8) if nest.independent and not nest.across_lanes else (1,),
            "parallel": (False, True) if may_pay else (False,),
        }

    def first_guesses(self) -> Iterable[Params]:
        guess = {
            name: choices[min(3, len(choices) - 1)] for name, choices in self.parameters.items()
        }
        yield guess | {"parallel": guess["parallel"] and self._heaviest.work >= PARALLEL_WORK}

    def variant(self, params: Params) -> Variant:
        args = {"rows": params["rows"], "parallel": params["parallel"]}
        return Variant("loop_nests", 1, args | {"width": int(params["vectors"]) * self._lanes})

    def schedule(self, builder: ScheduleBuilder, params: Params) -> None:
        """The variant has written the loops."""
