"""What no instruction can take runs on the host, whose cycles are counted too."""

from collections.abc import Iterable

from search_spaces.errors import NotApplicable
from search_spaces.inlining import StageFlow, inline_stages
from search_spaces.phases import ScheduleBuilder
from search_spaces.space import Params, SearchSpace
from search_spaces.target import Target
from search_spaces.task import Task


class HostSpace(SearchSpace):
    """The space of one point that runs a task on the accelerator's host."""

    name = "accelerator_host"

    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        try:
            flow = StageFlow.of(task.func, task.constants, task.stages)
            self._inlined = flow.worth_inlining(padding=True)
        except NotApplicable:
            self._inlined = []  # a function of any other form runs as it was written

    def first_guesses(self) -> Iterable[Params]:
        return [{}]

    def remarks(self) -> Iterable[str]:
        return ["not tensorized: it runs on the host, and its cycles are counted"]

    def schedule(self, builder: ScheduleBuilder, params: Params) -> None:
        inline_stages(builder, self._inlined)
