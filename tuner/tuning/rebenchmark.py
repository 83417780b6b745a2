"""Times each task's leaders again, interleaved, so that a lucky reading cannot win."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from db import Store
from db.records import StoredTrial
from tuner.measure.measurer import Measurer
from tuner.schedules.results import candidate_of
from tuner.schedules.spaces import BASELINE
from tuner.tuning.drift import paired_ratio
from tuner.tuning.task_state import MOST_LEADERS, TaskState

_FEWEST_LEADERS = 3
# A trial this much slower than the fastest is not its rival, however noisy the machine.
_MARGIN = 1.3
_SHARE_OF_TIME = 0.07
_MOST_SECONDS = 3.0
# Loading and checking one leader, and the fewest calls in which it is timed.
_SECONDS_PER_LEADER = 0.05
_CALLS_PER_LEADER = 12


@dataclass(frozen=True)
class Finals:
    store: Store
    run_id: int
    measurer: Measurer
    tasks: Sequence[TaskState]
    budget_seconds: float | None

    def seconds_needed(self) -> float:
        """What to keep of the budget."""
        needed = 0.0
        for task in self.tasks:
            if task.best is not None:
                call = task.best if self.measurer.unit == "seconds" else 0
                overhead = _SECONDS_PER_LEADER + _CALLS_PER_LEADER * call
                needed += self._seconds(task) + self._field_size(task) * overhead
        return min(needed, (self.budget_seconds or 0) / 4)

    def run(self, end: float, report: Callable[[TaskState], None]) -> None:
        for task in sorted(self.tasks, key=self._share, reverse=True):
            leaders = [trial.id for trial in self._leaders(task)]
            if self.store.any_newer_than_comparison(task.scope, leaders):
                self._compare(task, min(self._seconds(task), max(end - time.monotonic(), 0)))
                report(task)

    def _compare(self, task: TaskState, seconds: float) -> None:
        """If every leader fails this time, those behind them get their turn."""
        while leaders := self._leaders(task):
            candidates = [candidate_of(trial) for trial in leaders]
            outcomes = self.measurer.compare(task.task, candidates, seconds=seconds)
            timings = {}
            for trial, outcome in zip(leaders, outcomes, strict=True):
                if outcome.status == "ok":
                    timings[trial.id] = outcome.timings
                else:
                    self.store.mark_failed(trial.id, outcome.status, outcome.error)
                    task.failures += 1
            if timings:
                typical = [statistics.median(each) for each in zip(*timings.values(), strict=True)]
                winner = min(timings, key=lambda i: paired_ratio(timings[i], typical))
                # Where the medians disagree with the pairs, the untuned code has not been beaten.
                untuned = [t.id for t in leaders if t.record.space == BASELINE.name]
                rivals = [winner, *filter(timings.__contains__, untuned)]
                winner = min(rivals, key=lambda i: statistics.median(timings[i]))
                self.store.add_comparison(self.run_id, task.scope, timings, winner)
                task.best = statistics.median(timings[winner])
                return
        task.best = None

    def _leaders(self, task: TaskState) -> list[StoredTrial]:
        """This run's leaders, the least reading of any space or version, and the incumbent.

        The untuned code joins them from further behind, since the winner must not be slower.
        """
        limit = _MARGIN * min(task.leaders.values(), default=0)
        ours = [i for i, cost in task.leaders.items() if cost <= limit][: self._field_size(task)]
        trials = [*map(self.store.trial, ours), *self.store.leaders(task.scope, 1)]
        trials += filter(None, [self.store.best(task.scope)])
        untuned = self.store.trials(task.scope, task.arms[0].name, task.arms[0].version)
        trials += [
            self.store.trial(each.id) for each in untuned if each.cost and each.cost <= 2 * limit
        ]
        return list({trial.id: trial for trial in trials if trial.record.status == "ok"}.values())

    def _share(self, task: TaskState) -> float:
        total = sum(each.occurrences * (each.best or 0) for each in self.tasks)
        return task.occurrences * (task.best or 0) / total if total else 0

    def _field_size(self, task: TaskState) -> int:
        return max(_FEWEST_LEADERS, round(MOST_LEADERS * self._share(task) ** 0.25))

    def _seconds(self, task: TaskState) -> float:
        whole = _SHARE_OF_TIME * (self.budget_seconds or 20)
        return min(whole * self._share(task), _MOST_SECONDS)
