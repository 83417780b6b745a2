"""Finds the winners of tasks that differ from this one only in size, or in their target."""

import math
from collections.abc import Sequence

from db import Store
from db.records import Params, WorkloadRecord

_CONSIDERED = 200
_TRIED = 3


def similar_points(
    store: Store, task: WorkloadRecord, target: str, space: str, space_version: str
) -> list[Params]:
    winners = store.similar_winners(task.family, target, space, space_version, limit=_CONSIDERED)
    return nearest_first(task, [(other, trial.record.params) for other, trial in winners])


def nearest_first(
    task: WorkloadRecord, winners: Sequence[tuple[WorkloadRecord, Params]]
) -> list[Params]:
    """The winners of the few tasks whose sizes are most like this one's."""

    def distance(other: WorkloadRecord) -> float:
        pairs = zip(task.extents, other.extents, strict=False)
        return sum(abs(math.log(ours / theirs)) for ours, theirs in pairs)

    return [point for _, point in sorted(winners, key=lambda each: distance(each[0]))[:_TRIED]]


def winners_on(
    store: Store, task: WorkloadRecord, targets: Sequence[str], space: str, space_version: str
) -> list[Params]:
    """The task's own winners on other targets, in the order of those."""
    scopes = store.scopes([task.workload_id]) if targets else []
    winners = (store.best(s) for target in targets for s in scopes if s.target == target)
    records = (winner.record for winner in winners if winner)
    return [r.params for r in records if (r.space, r.space_version) == (space, space_version)]
