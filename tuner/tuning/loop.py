"""The tuning loop: choose a task, claim points, measure them, store them."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from db import Store
from db.records import StoredTrial
from tuner.measure.measurer import Measurer
from tuner.schedules.outcomes import Point
from tuner.schedules.results import trial_record
from tuner.search.budget import Budget, batch_size
from tuner.search.cost_model import sample_of
from tuner.tuning.drift import drift_corrected_costs
from tuner.tuning.rebenchmark import Rebenchmark
from tuner.tuning.rechecking import recheck_best
from tuner.tuning.task_state import Arm, TaskState


@dataclass(frozen=True)
class TuningLoop:
    """The loop that spends a budget on batches of trials, and then re-benchmarks the best.

    `started` is when the budget's clock began, as a reading of `time.monotonic`. `kept_back`
    seconds are left for timing whole models, once every task has a schedule for that.
    """

    store: Store
    run_id: int
    measurer: Measurer
    budget: Budget
    started: float
    report: Callable[[TaskState], None]
    kept_back: float = 0.0

    def run(self, tasks: Sequence[TaskState]) -> None:
        rebenchmark = Rebenchmark(
            self.store, self.run_id, self.measurer, tasks, self.budget.seconds
        )
        end = self._end(tasks)
        for each in tasks:
            recheck_best(self.store, self.run_id, self.measurer, each.task, each.scope, end)
        while time.monotonic() < (deadline := self._end(tasks) - rebenchmark.seconds_needed()):
            task = self.budget.choose(tasks)
            if task is None:
                break
            self._measure_batch(task, deadline)
        rebenchmark.run(self._end(tasks), self.report)

    def _end(self, tasks: Sequence[TaskState]) -> float:
        kept_back = self.kept_back * all(task.best is not None for task in tasks)
        return self.started + (self.budget.seconds or math.inf) - kept_back

    def _measure_batch(self, task: TaskState, deadline: float) -> None:
        task.catch_up(self.store, self.run_id)
        started = time.monotonic()
        # Builds that the deadline cuts off are lost, with all those that waited for them.
        affordable = max((deadline - started) / (task.seconds_per_trial or 1e-9), 1)
        size = min(batch_size(task.stored, self.measurer.width), affordable, self.budget.room(task))
        batch = task.claim_points(self.store, self.run_id, int(size))
        points = [Point(arm.choice, params) for arm, params in batch]
        until = deadline if math.isfinite(deadline) else None
        stored: list[tuple[Arm, StoredTrial]] = []
        for outcome in self.measurer.measure(task.task, points, best=task.best, deadline=until):
            arm, params = batch[outcome.index]
            if outcome.rejected:
                arm.search.record(params, None)
                arm.faults[f"rejected: {outcome.error}"] += 1
                continue
            record = trial_record(arm.name, arm.version, params, outcome, self.measurer.unit)
            stored.append((arm, self.store.add_trial(self.run_id, task.scope, record)))
            task.count(*stored[-1])
            self.report(task)
        best_id, cost = next(iter(task.top_k.items()), (None, math.inf))
        best = self.store.trial(best_id) if best_id and time.monotonic() < deadline else None
        trials = [trial for _, trial in stored]
        costs = drift_corrected_costs(self.measurer, task.task, trials, best, cost)
        for arm, trial in stored:
            task.learn(arm, trial, costs.get(trial.id))
        for arm in task.arms:
            self._share(task, arm, [trial for its, trial in stored if its is arm], costs)
        task.seconds_per_trial = (time.monotonic() - started) / max(len(batch), 1)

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
