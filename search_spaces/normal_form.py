"""The form in which the search spaces see a task, however its author spelled it."""

import functools
from dataclasses import dataclass

from search_spaces.analysis import factors_of
from search_spaces.errors import NotApplicable
from search_spaces.stages import Stage, write_stages
from search_spaces.task import RewrittenTask, Task
from search_spaces.variants import DIRECT, Variant
from search_spaces.variants.v2.normalization import normal_stages


@dataclass(frozen=True, eq=False)
class NormalForm:
    """A task as a list of stages in their simplest spelling, and the variant that makes it so."""

    task: Task
    variant: Variant


@functools.lru_cache(512)
def normal_form(task: Task) -> NormalForm:
    """The task itself if it is already normal. Raises NotApplicable if it has no such form."""
    hoisted = []

    def hoists(stage: Stage) -> bool:
        if len(stage.loads) < 2 or factors_of(stage):
            return False
        hoisted.append(stage.name)
        return True

    stages = normal_stages(task, hoists)
    try:
        if tuple(stages) == task.stages:
            return NormalForm(task, DIRECT)
    except NotApplicable:
        pass
    variant = Variant("normalized", 1, {"hoisted": hoisted} if hoisted else {})
    return NormalForm(RewrittenTask(write_stages(task.func, stages), task.constants), variant)
