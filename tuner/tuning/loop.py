"""The tuning loop: choose a task, claim points, measure them, store them."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from db import Store
from db.records import Params, StoredTrial
from search_spaces.task import Task
from tuner.measure.measurer import Measurer
from tuner.schedules.outcomes import ESTIMATED_BASELINE, Point
from tuner.schedules.results import trial_record
from tuner.search.budget import Budget, batch_size
from tuner.search.cost_model import sample_of
from tuner.tuning.drift import correct_drift, fastest_by_pairs
from tuner.tuning.rebenchmark import Rebenchmark
from tuner.tuning.rechecking import recheck_best
from tuner.tuning.task_state import Arm, TaskState

#: Points that this run has claimed, each with the search that proposed it.
Batch: TypeAlias = Sequence[tuple[Arm, Params]]
# The first trials of this many tasks, in units of the measurer's width, are built together.
_OPENING_WIDTHS = 4
_SECONDS_TO_TIME = 0.05


@dataclass(frozen=True)
class TuningLoop:
    """The loop that spends a budget on batches of trials, and then re-benchmarks the best.

    `started` is when the budget's clock began, as a reading of `time.monotonic`. `kept_back`
    seconds are left for timing whole models, once every task has a schedule for that. `widen` may
    give a task another space, by a deadline.
    """

    store: Store
    run_id: int
    measurer: Measurer
    budget: Budget
    started: float
    report: Callable[[TaskState], None]
    kept_back: float = 0.0
    widen: Callable[[TaskState, float], None] = lambda _task, _deadline: None

    def run(self, tasks: Sequence[TaskState]) -> None:
        rebenchmark = Rebenchmark(
            self.store, self.run_id, self.measurer, tasks, self.budget.seconds
        )
        end = self._end(tasks)
        for each in tasks:
            recheck_best(self.store, self.run_id, self.measurer, each.task, each.scope, end)
            self.widen(each, end)
        while time.monotonic() < (deadline := self._end(tasks) - rebenchmark.seconds_needed()):
            if opening := self.budget.opening(tasks):
                self._measure_one_each(opening[: _OPENING_WIDTHS * self.measurer.width], deadline)
            elif task := self.budget.choose(tasks):
                self._measure_batch(task, self._claim(task, deadline), deadline)
                self.widen(task, deadline)
            else:
                break
        rebenchmark.run(self._end(tasks), self.report)

    def _end(self, tasks: Sequence[TaskState]) -> float:
        kept_back = self.kept_back * all(task.best is not None for task in tasks)
        return self.started + (self.budget.seconds or math.inf) - kept_back

    def _claim(self, task: TaskState, deadline: float) -> Batch:
        task.catch_up(self.store, self.run_id)
        # Builds that the deadline cuts off are lost, with all those that waited for them.
        affordable = max((deadline - time.monotonic()) / (task.seconds_per_trial or 1e-9), 1)
        size = min(batch_size(task.stored, self.measurer.width), affordable, self.budget.room(task))
        return task.claim_points(self.store, self.run_id, int(size))

    def _measure_one_each(self, tasks: Sequence[TaskState], deadline: float) -> None:
        """Every task should soon have a schedule, so these small batches are built together."""
        batches: list[tuple[TaskState, Batch]] = []
        # Some time is kept for timing what has been built.
        until = deadline - _SECONDS_TO_TIME * len(tasks)

        def claimed() -> Iterator[tuple[Task, Point]]:
            for task in tasks:
                batches.append((task, self._claim(task, deadline)))
                yield from ((task.task, point) for point in _points(batches[-1][1]))
                if time.monotonic() > until:
                    return

        self.measurer.build_ahead(claimed(), until)
        for task, batch in batches:
            self._measure_batch(task, batch, deadline)
            self.widen(task, deadline)

    def _measure_batch(self, task: TaskState, batch: Batch, deadline: float) -> None:
        started, best = time.monotonic(), task.winner(self.store)
        stored: list[tuple[Arm, StoredTrial]] = []
        points = _points(batch)
        for outcome in self.measurer.measure(task.task, points, best=task.best, deadline=deadline):
            arm, params = batch[outcome.index]
            # A slice that fails says nothing of the untuned code, which may need what was cut off.
            is_slice = points[outcome.index] == ESTIMATED_BASELINE
            if outcome.rejected or (is_slice and outcome.status != "ok"):
                arm.search.record(params, None)
                arm.faults[f"rejected: {outcome.error}"] += 1
                continue
            record = trial_record(arm.name, arm.version, params, outcome, self.measurer.unit)
            record = replace(record, predicted=arm.search.predicted(params))
            trial = self.store.add_trial(self.run_id, task.scope, record)
            stored.append((arm, trial))
            task.count(arm, trial)
            task.is_changed = True
            task.drift.note({trial.id: trial.cost} if trial.cost else {})
            self.report(task)
        trials = [trial for _, trial in stored]
        costs = self._compare(task, trials, best if time.monotonic() < deadline else None)
        for arm, trial in stored:
            task.learn(arm, trial, costs.get(trial.id))
        for arm in task.arms:
            self._share(task, arm, [trial for its, trial in stored if its is arm], costs)
        task.seconds_per_trial = (time.monotonic() - started) / max(len(batch), 1)

    def _compare(
        self, task: TaskState, trials: Sequence[StoredTrial], best: StoredTrial | None
    ) -> Mapping[int, float]:
        """Gives the batch's costs. The comparison is stored, since the run may end at any time."""
        cost = task.top_k.get(best.id, best.cost or math.inf) if best else math.inf
        corrected = correct_drift(self.measurer, task.task, trials, best, cost)
        if corrected.timings:
            winner = fastest_by_pairs(corrected.timings)
            task.add_comparison(self.store, self.run_id, corrected.timings, winner)
        return corrected.costs

    def _share(
        self, task: TaskState, arm: Arm, trials: list[StoredTrial], costs: Mapping[int, float]
    ) -> None:
        """Stores what other tasks can learn from these trials."""
        search = arm.search
        if search.transfer and (timed := [trial for trial in trials if costs.get(trial.id)]):
            space = search.points.space
            samples = {t.id: sample_of(space, t.record.params, costs[t.id]) for t in timed}
            self.store.add_samples(task.scope, arm.name, arm.version, samples)
            search.transfer.note_samples(len(samples))


def _points(batch: Batch) -> list[Point]:
    return [Point(arm.choice, params) for arm, params in batch]
