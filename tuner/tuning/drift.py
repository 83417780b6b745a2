"""Drift correction: makes readings that were taken at different moments comparable.

The same kernel, timed a minute later, may read nearly twice as long on a shared machine. So after
each batch its fastest trials are timed alternately with the best so far, and the search is told
their ratio.
"""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from db.records import StoredTrial
from search_spaces.task import Task
from tuner.measure.device import Timings
from tuner.measure.measurer import Measurer
from tuner.schedules.results import candidate_of

_RETIMED = 3
_MARGIN = 1.15
# A batch whose best is this much slower than the best so far has lost, whatever the noise.
_LOST = 2.5
# Longer calls average the noise out, and would take too long to repeat.
_LONGEST_CALL = 0.1


@dataclass(frozen=True)
class Corrected:
    """A batch's costs on the scale of the best trial, and the interleaved timings behind them.

    Both are by trial id. `timings` is empty if nothing was timed again.
    """

    costs: Mapping[int, float]
    timings: Mapping[int, Timings] = field(default_factory=dict)


@dataclass
class Drift:
    """How the speed of the machine has changed during a run, as one task's kernels show it."""

    _first: dict[int, float] = field(default_factory=dict)
    _factors: list[float] = field(default_factory=lambda: [1.0])

    def note(self, readings: Mapping[int, float]) -> None:
        """Takes in readings of one moment, by trial id."""
        if again := [cost / self._first[i] for i, cost in readings.items() if self._first.get(i)]:
            self._factors.append(statistics.median(again))
        self._first = {**readings, **self._first}

    @property
    def extent(self) -> float | None:
        """How much longer a kernel took at the slowest moment than at the fastest, as a share."""
        return max(self._factors) / min(self._factors) - 1 if self._factors[1:] else None


def correct_drift(
    measurer: Measurer,
    task: Task,
    batch: Sequence[StoredTrial],
    best: StoredTrial | None,
    best_cost: float,
) -> Corrected:
    """Puts the batch's costs on the scale on which `best` has `best_cost`."""
    costs = {trial.id: trial.cost for trial in batch if trial.cost and trial.record.checked}
    if not costs or best is None or measurer.unit != "seconds":
        return Corrected(costs)
    fastest = min(costs.values())
    if max(fastest, best_cost) > _LONGEST_CALL or fastest > _LOST * best_cost:
        return Corrected(costs)
    limit = _MARGIN * max(fastest, best_cost)
    ranked = sorted((t for t in batch if t.id in costs), key=lambda trial: costs[trial.id])
    trials = [best, *[trial for trial in ranked if costs[trial.id] <= limit][:_RETIMED]]
    outcomes = measurer.compare(task, list(map(candidate_of, trials)), seconds=0)
    timings = {t.id: o.timings for t, o in zip(trials, outcomes, strict=True) if o.status == "ok"}
    if best.id not in timings or len(timings) == 1:
        return Corrected(costs)
    retimed = {
        i: best_cost * paired_ratio(each, timings[best.id])
        for i, each in timings.items()
        if i != best.id
    }
    drift = statistics.median(cost / costs[i] for i, cost in retimed.items())
    return Corrected({i: cost * drift for i, cost in costs.items()} | retimed, timings)


def paired_ratio(timings: Sequence[float], others: Sequence[float]) -> float:
    """Each round compares timings that were taken within moments of each other."""
    return statistics.median(one / other for one, other in zip(timings, others, strict=True))


def fastest_by_pairs(timings: Mapping[int, Sequence[float]]) -> int:
    """The trial that is furthest below the typical time of each round."""
    typical = [statistics.median(each) for each in zip(*timings.values(), strict=True)]
    return min(timings, key=lambda i: paired_ratio(timings[i], typical))
