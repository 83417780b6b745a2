"""Times each task's fastest trials again, interleaved, so that a lucky reading cannot win."""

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
from tuner.tuning.task_state import TOP_K, TaskState

_LEAST_TOP_K = 3
# A trial this much slower than the fastest is not its rival, however noisy the machine.
_MARGIN = 1.3
_SHARE_OF_TIME = 0.07
_MOST_SECONDS = 3.0
# What a run without --time is taken to last, for that share.
_UNLIMITED_SECONDS = 20
# Loading and checking one kernel, and the fewest calls in which it is timed.
_SECONDS_PER_KERNEL = 0.05
_CALLS_PER_KERNEL = 12


@dataclass(frozen=True)
class Rebenchmark:
    """The final re-benchmark of each task's top k trials, which decides the winners."""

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
                overhead = _SECONDS_PER_KERNEL + _CALLS_PER_KERNEL * call
                needed += self._seconds(task) + self._k(task) * overhead
        return min(needed, (self.budget_seconds or 0) / 4)

    def run(self, end: float, report: Callable[[TaskState], None]) -> None:
        for task in sorted(self.tasks, key=self._share, reverse=True):
            top_k = [trial.id for trial in self._top_k(task)]
            if self.store.any_newer_than_comparison(task.scope, top_k):
                self._compare(task, min(self._seconds(task), max(end - time.monotonic(), 0)))
                report(task)

    def _compare(self, task: TaskState, seconds: float) -> None:
        """If all of the top k fail this time, those behind them are compared instead."""
        while top_k := self._top_k(task):
            candidates = [candidate_of(trial) for trial in top_k]
            outcomes = self.measurer.compare(task.task, candidates, seconds=seconds)
            timings = {}
            for trial, outcome in zip(top_k, outcomes, strict=True):
                if outcome.status == "ok":
                    timings[trial.id] = outcome.timings
                else:
                    self.store.mark_failed(trial.id, outcome.status, outcome.error)
                    task.failures += 1
            if timings:
                typical = [statistics.median(each) for each in zip(*timings.values(), strict=True)]
                winner = min(timings, key=lambda i: paired_ratio(timings[i], typical))
                # Where the medians disagree with the pairs, the untuned code has not been beaten.
                untuned = [t.id for t in top_k if t.record.space == BASELINE.name]
                rivals = [winner, *filter(timings.__contains__, untuned)]
                winner = min(rivals, key=lambda i: statistics.median(timings[i]))
                task.best = statistics.median(timings[winner])
                sets_best = not self._is_beaten_by_excluded(task, task.best)
                self.store.add_comparison(
                    self.run_id, task.scope, timings, winner, sets_best=sets_best
                )
                return
        task.best = None

    def _is_beaten_by_excluded(self, task: TaskState, cost: float) -> bool:
        """A winner that this run leaves out stays the best for those who allow it."""
        best = self.store.best(task.scope)
        if best is None or best.record.variant not in task.excluded_variants:
            return False
        return best.cost is not None and best.cost <= cost

    def _top_k(self, task: TaskState) -> list[StoredTrial]:
        """This run's fastest trials, the least reading of any space or version, and the incumbent.

        The untuned code joins them from further behind, since the winner must not be slower.
        """
        limit = _MARGIN * min(task.top_k.values(), default=0)
        ours = [i for i, cost in task.top_k.items() if cost <= limit][: self._k(task)]
        trials = [*map(self.store.trial, ours), *task.fastest_stored(self.store)]
        trials += filter(None, [task.winner(self.store)])
        untuned = self.store.trials(task.scope, task.arms[0].name, task.arms[0].version)
        trials += [
            self.store.trial(each.id) for each in untuned if each.cost and each.cost <= 2 * limit
        ]
        return list({trial.id: trial for trial in trials if trial.record.status == "ok"}.values())

    def _share(self, task: TaskState) -> float:
        total = sum(each.occurrences * (each.best or 0) for each in self.tasks)
        return task.occurrences * (task.best or 0) / total if total else 0

    def _k(self, task: TaskState) -> int:
        return max(_LEAST_TOP_K, round(TOP_K * self._share(task) ** 0.25))

    def _seconds(self, task: TaskState) -> float:
        whole = _SHARE_OF_TIME * (self.budget_seconds or _UNLIMITED_SECONDS)
        return min(whole * self._share(task), _MOST_SECONDS)
