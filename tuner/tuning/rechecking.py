"""Measures the best of a task's unchecked trials again, so that they can win."""

import math
from dataclasses import replace

from db import Store
from db.records import Scope, StoredTrial
from search_spaces.task import Task
from tuner.measure.measurer import Measurer
from tuner.schedules.results import candidate_of
from tuner.schedules.stock.recorder import checked_trial

_BEST_FEW = 4


def recheck_best(
    store: Store,
    run_id: int,
    measurer: Measurer,
    task: Task,
    scope: Scope,
    deadline: float = math.inf,
) -> list[StoredTrial]:
    """Returns the new, checked trials. `deadline` is a reading of `time.monotonic`.

    A stock database names no device and often no CPU, so the trials of other scopes are tried too.
    """
    if measurer.target.cpu is None:
        return []
    claimed: list[StoredTrial] = []
    for other in sorted(store.scopes([scope.workload_id]), key=lambda each: each != scope):
        for trial in store.unchecked(other, _BEST_FEW):
            record = trial.record
            params = {**record.params, "checked": True}
            if len(claimed) < _BEST_FEW and store.claim(
                run_id, scope, record.space, record.space_version, params
            ):
                claimed.append(trial)
    candidates = [candidate_of(trial) for trial in claimed]
    until = deadline if math.isfinite(deadline) else None
    added = []
    for outcome in measurer.measure(task, candidates, deadline=until):
        trial = claimed[outcome.index]
        record = checked_trial(trial.record.space, candidates[outcome.index], outcome)
        added.append(store.add_trial(run_id, scope, replace(record, unit=measurer.unit)))
        if outcome.status != "ok" and trial.scope == scope:
            store.mark_failed(trial.id, outcome.status, outcome.error)
    return added
