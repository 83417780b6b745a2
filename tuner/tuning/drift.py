"""Drift correction: makes readings that were taken at different moments comparable.

The same kernel, timed a minute later, may read nearly twice as long on a shared machine. So after
each batch its fastest trials are timed alternately with the best so far, and the search is told
their ratio.
"""

import statistics
from collections.abc import Sequence

from db.records import StoredTrial
from search_spaces.task import Task
from tuner.measure.measurer import Measurer
from tuner.schedules.results import candidate_of

_RETIMED = 3
_MARGIN = 1.15
# A batch whose best is this much slower than the best so far has lost, whatever the noise.
_LOST = 2.5
# Longer calls average the noise out, and would take too long to repeat.
_LONGEST_CALL = 0.1


def drift_corrected_costs(
    measurer: Measurer,
    task: Task,
    batch: Sequence[StoredTrial],
    best: StoredTrial | None,
    best_cost: float,
) -> dict[int, float]:
    """By trial id, the batch's costs on the scale on which `best` has `best_cost`."""
    costs = {trial.id: trial.cost for trial in batch if trial.cost is not None}
    if not costs or best is None or measurer.unit != "seconds":
        return costs
    fastest = min(costs.values())
    if max(fastest, best_cost) > _LONGEST_CALL or fastest > _LOST * best_cost:
        return costs
    limit = _MARGIN * max(fastest, best_cost)
    ranked = sorted((t for t in batch if t.id in costs), key=lambda trial: costs[trial.id])
    closest = [trial for trial in ranked if costs[trial.id] <= limit][:_RETIMED]
    ours, *theirs = measurer.compare(task, list(map(candidate_of, [best, *closest])), seconds=0)
    if ours.status != "ok":
        return costs
    retimed = {
        trial.id: best_cost * paired_ratio(outcome.timings, ours.timings)
        for trial, outcome in zip(closest, theirs, strict=True)
        if outcome.status == "ok"
    }
    drift = statistics.median([cost / costs[i] for i, cost in retimed.items()] or [1])
    return {i: cost * drift for i, cost in costs.items()} | retimed


def paired_ratio(timings: Sequence[float], others: Sequence[float]) -> float:
    """Each round compares timings that were taken within moments of each other."""
    return statistics.median(one / other for one, other in zip(timings, others, strict=True))
