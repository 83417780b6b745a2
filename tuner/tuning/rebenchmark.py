"""Times each task's fastest trials again, interleaved, so that a lucky reading cannot win."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from db import Store
from db.records import StoredTrial
from tuner.measure.comparing import VERY_LONG_CALL_SECONDS
from tuner.measure.measurer import Measurer
from tuner.schedules.results import candidate_of
from tuner.schedules.spaces import BASELINE
from tuner.tuning.drift import fastest_by_pairs
from tuner.tuning.task_state import TOP_K, UNTUNED_MARGIN, TaskState

_LEAST_TOP_K = 3
# A trial this much slower than the fastest is not its rival, however noisy the machine.
_MARGIN = 1.3
# A first guess is timed before there is any other to show how slow the machine was just then.
_MARGIN_OF_GUESS = 2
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
        needed = sum(
            self._seconds(task) + min(self._k(task), task.stored) * self._seconds_per_kernel(task)
            for task in self.tasks
            if task.best is not None and task.stored > 1
        )
        return min(needed, (self.budget_seconds or 0) / 4)

    def run(self, end: float, report: Callable[[TaskState], None]) -> None:
        """The heaviest task goes first, and only that is compared even after `end`."""
        for rank, task in enumerate(sorted(self.tasks, key=self._share, reverse=True)):
            if rank and time.monotonic() >= end:
                return
            top_k = [trial.id for trial in self._top_k(task)]
            # A lone trial has nothing to be compared with, and was checked after its timing too.
            if max(len(top_k), task.stored) > 1 and (
                task.is_changed or self.store.any_newer_than_comparison(task.scope, top_k)
            ):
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
                    continue
                if task.untuned and trial.id == task.untuned.id:
                    task.untuned = None
                if trial.record.checked:
                    self.store.mark_failed(trial.id, outcome.status, outcome.error)
                    task.failures += 1
            if rivals := [each for each in top_k if each.id in timings and each.record.checked]:
                winner = fastest_by_pairs({each.id: timings[each.id] for each in rivals})
                # Where the medians disagree with the pairs, the untuned code has not been beaten.
                untuned = [each.id for each in rivals if each.record.space == BASELINE.name]
                winner = min([winner, *untuned], key=lambda i: statistics.median(timings[i]))
                task.best = statistics.median(timings[winner])
                ids = (each.id for each in rivals)
                task.finalists = sorted(ids, key=lambda i: statistics.median(timings[i]))
                task.add_comparison(self.store, self.run_id, timings, winner)
                return
        task.best = None

    def _top_k(self, task: TaskState) -> list[StoredTrial]:
        """This run's fastest trials, the least reading of any space or version, and the incumbent.

        The first guess of the leading space joins them. So does the untuned code, since the winner
        must not be slower and a speed-up compares readings that were taken together. Only a slice
        of it does, if all would take long.
        """
        least = min(task.top_k.values(), default=0)
        limit = _MARGIN * least
        ours = [i for i, cost in task.top_k.items() if cost <= limit][: self._k(task)]
        leader = min(task.arms[1:], key=lambda arm: arm.best or math.inf, default=None)
        if leader and leader.first and (leader.first.cost or 0) <= _MARGIN_OF_GUESS * least:
            ours.append(leader.first.id)
        ours += filter(None, [task.row_split])  # a model may choose it, so it gets the same checks
        trials = [*map(self.store.trial, ours), *task.fastest_stored(self.store)]
        trials += filter(None, [task.winner(self.store)])
        trials = [trial for trial in trials if trial.record.status == "ok"]
        if trials and (untuned := task.untuned):
            may_win = (untuned.cost or 0) <= UNTUNED_MARGIN * limit
            if may_win or not untuned.record.checked or not task.is_large:
                trials.append(self.store.trial(untuned.id))
        return list({trial.id: trial for trial in trials if trial.record.status == "ok"}.values())

    def _seconds_per_kernel(self, task: TaskState) -> float:
        call = (task.best or 0) if self.measurer.unit == "seconds" else 0
        calls = 2 if call > VERY_LONG_CALL_SECONDS else _CALLS_PER_KERNEL
        return _SECONDS_PER_KERNEL + calls * call

    def _share(self, task: TaskState) -> float:
        total = sum(each.weight * (each.best or 0) for each in self.tasks)
        return task.weight * (task.best or 0) / total if total else 0

    def _k(self, task: TaskState) -> int:
        wanted = max(_LEAST_TOP_K, round(TOP_K * self._share(task) ** 0.25))
        affordable = (self.budget_seconds or math.inf) / 4 / self._seconds_per_kernel(task)
        return int(min(wanted, max(affordable, 2)))

    def _seconds(self, task: TaskState) -> float:
        whole = _SHARE_OF_TIME * (self.budget_seconds or _UNLIMITED_SECONDS)
        return min(whole * self._share(task), _MOST_SECONDS)
