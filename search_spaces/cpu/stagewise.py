"""Elementwise operators, pooling and reductions: each stage on its own, in a few trials."""

from collections.abc import Iterable

from search_spaces.cpu.hardware import cpu_of
from search_spaces.cpu.stage_nest import PARALLEL_WORK, Vectors, schedule_stage
from search_spaces.inlining import StageFlow, inline_stages, is_padding
from search_spaces.normal_form import NormalForm, normal_form
from search_spaces.phases import ScheduleBuilder
from search_spaces.space import Params, SearchSpace
from search_spaces.target import Target
from search_spaces.task import Task
from search_spaces.variants import Variant

_LONG_SUM = 32


class StagewiseSpace(SearchSpace):
    """The search space that inlines cheap stages, and vectorizes each of the others alone."""

    name = "stagewise"

    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        self._cpu = cpu_of(target)
        form = self._form()
        task, self._variant = form.task, form.variant
        self._flow = StageFlow.of(task.func, task.constants, task.stages)
        self._largest = max(stage.work for stage in task.stages)
        # Each addition waits for the one before it, so a long sum needs many accumulators.
        self._sums_long = any(stage.work >= _LONG_SUM * stage.size for stage in task.stages)
        may_pay = target.threads > 1 and self._largest >= PARALLEL_WORK // 4
        self.parameters = {
            "vectors": (1, 2, 4, 8) if self._sums_long else (1, 2, 4),
            "parallel": (False, True) if may_pay else (False,),
            "inline_padding": (False, True) if any(map(is_padding, task.stages)) else (False,),
        }

    def first_guesses(self) -> Iterable[Params]:
        yield {
            "vectors": 8 if self._sums_long else 2,
            "parallel": self.target.threads > 1 and self._largest >= PARALLEL_WORK,
            "inline_padding": self.parameters["inline_padding"][-1],
        }

    def variant(self, params: Params) -> Variant:
        return self._variant

    def schedule(self, builder: ScheduleBuilder, params: Params) -> None:
        inlined = self._flow.worth_inlining(padding=bool(params["inline_padding"]))
        inline_stages(builder, inlined)
        vectors = Vectors(self._cpu.vector_bytes, int(params["vectors"]))
        if any(stage.reducer for stage in self._flow.stages):
            # TVM's rfactor fails beside a block that has no loop, as that of a scalar has not.
            for stage in self._flow.stages:
                if not stage.axes and stage not in inlined:
                    builder.unchecked.add_unit_loop(builder.block_of(stage))
        for stage in self._flow.stages:
            if stage not in inlined and stage.buffer not in self._flow.constants:
                large = stage.work >= min(self._largest, PARALLEL_WORK)
                parallel = bool(params["parallel"]) and large
                schedule_stage(builder, builder.block_of(stage), vectors, parallel=parallel)

    def _form(self) -> NormalForm:
        return normal_form(self.task)
