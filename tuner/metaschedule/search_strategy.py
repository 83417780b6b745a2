"""Our search as a MetaSchedule SearchStrategy."""

import statistics
from collections.abc import Sequence
from typing import Any

from optuna.samplers import BaseSampler
from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from search_spaces.errors import NotApplicable, Rejected
from search_spaces.generated import SketchSpace
from search_spaces.phases import ScheduleBuilder
from search_spaces.space import Params, SearchSpace
from tuner.errors import InputError
from tuner.metaschedule.space_generator import hand_over, space_of, stock_point
from tuner.metaschedule.stock_target import StockTarget
from tuner.metaschedule.verdicts import module_key
from tuner.schedules.stock.conversion import FAILED_SECONDS, workload_of
from tuner.search.samplers import sampler_factory
from tuner.search.space_search import SpaceSearch

# Each costs a replay.
_RECALLED_RECORDS = 256
# After this many points in a row that give no new schedule, the space counts as used up.
_PATIENCE = 200


@derived_object
class SearchStrategy(ms.search_strategy.PySearchStrategy):
    """A MetaSchedule SearchStrategy in which Optuna proposes points and XGBoost ranks them.

    It searches our spaces or any generator's design spaces. `search` is as for `--search`, or an
    Optuna sampler. MetaSchedule's cost model is not asked.
    """

    def __init__(self, search: str | BaseSampler = "guided") -> None:
        self._option, self._sampler = search, sampler_factory(search)

    def _initialize_with_tune_context(self, context: Any) -> None:
        # The context owns this object, so keeping the context would keep both for ever.
        self._module, self._tvm_target = context.mod, context.target
        self._seed = int(context.rand_state) % 2**31
        self._generator = context.space_generator
        hand_over(self._generator)

    def pre_tuning(
        self,
        max_trials: int,
        num_trials_per_iter: int,
        design_spaces: Sequence[Any],
        database: Any = None,
        cost_model: Any = None,
    ) -> None:
        self._left, self._batch_size = max_trials, num_trials_per_iter
        self._space = space_of(self._generator) or self._sketch_space(design_spaces)
        self._search = SpaceSearch(self._space, self._sampler, self._seed)
        # By schedule: its cost once known, and the points that wait for it.
        self._costs: dict[int, float | None] = {}
        self._waiting: dict[int, list[Params]] = {}
        if database is not None:
            self._recall(database)

    def generate_measure_candidates(self) -> list[Any] | None:
        batch: list[Any] = []
        patience = _PATIENCE
        while patience and len(batch) < min(self._left, self._batch_size):
            if (point := self._search.propose()) is None:
                break
            schedule = self._new_schedule(point)
            patience = patience - 1 if schedule is None else _PATIENCE
            if schedule is not None:
                arguments = ms.arg_info.ArgInfo.from_entry_func(schedule.mod, remove_preproc=True)
                batch.append(ms.MeasureCandidate(schedule, arguments))
        self._left -= len(batch)
        return batch or None

    def notify_runner_results(
        self, measure_candidates: Sequence[Any], results: Sequence[Any]
    ) -> None:
        for candidate, result in zip(measure_candidates, results, strict=True):
            key = module_key(candidate.sch.mod)
            self._costs[key] = cost = _cost(result.run_secs)
            for point in self._waiting.pop(key, ()):
                self._search.record(point, cost)

    def post_tuning(self) -> None:
        self._costs, self._waiting = {}, {}

    def clone(self) -> Any:
        return SearchStrategy(self._option)

    def _sketch_space(self, design_spaces: Sequence[Any]) -> SearchSpace:
        task, target = workload_of(self._module).tasks[0].task, StockTarget.of(self._tvm_target)
        try:
            return SketchSpace(task, target, design_spaces, self._generator.postprocs or ())
        except NotApplicable as reason:
            raise InputError(f"cannot search this space: {reason}; use a stock strategy") from None

    def _recall(self, database: Any) -> None:
        """A schedule that an earlier run measured is learned from when it comes up, not run."""
        for record in database.get_top_k(database.commit_workload(self._module), _RECALLED_RECORDS):
            if record.target is None or StockTarget.of(record.target) == self._space.target:
                schedule = s_tir.Schedule(record.workload.mod, seed=1)
                record.trace.apply_to_schedule(schedule, remove_postproc=False)
                self._costs[module_key(schedule.mod)] = _cost(record.run_secs)

    def _new_schedule(self, point: Params) -> Any:
        if isinstance(self._space, SketchSpace):
            schedule = _sketch_point(self._space, point, self._module)
        else:
            schedule = stock_point(self._space, point, self._module)
        if schedule is None:
            self._search.record(point, None)
            return None
        key = module_key(schedule.mod)
        if key in self._costs:
            self._search.record(point, self._costs[key])
            return None
        self._waiting.setdefault(key, []).append(point)
        return schedule if len(self._waiting[key]) == 1 else None


def _sketch_point(space: SketchSpace, point: Params, module: Any) -> Any:
    """The point's schedule of `module`, whose blocks the sketches name, or None if it has none."""
    builder = ScheduleBuilder(module)
    try:
        space.schedule(builder, point)
    except (Rejected, s_tir.ScheduleError):
        return None
    return builder.unchecked


def _cost(seconds: Sequence[Any] | None) -> float | None:
    median = statistics.median(map(float, seconds)) if seconds else FAILED_SECONDS
    return median if 0 < median < FAILED_SECONDS else None
