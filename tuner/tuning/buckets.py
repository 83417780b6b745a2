"""Ties together the searches of the sizes at which one ranged task is tuned."""

import functools
from collections.abc import Callable, Sequence

from search_spaces.ranges.buckets import weights_of, work_at
from search_spaces.space import Params
from tuner.graph.task_graph import RangedTask
from tuner.schedules.bucket_spaces import BucketSpace
from tuner.tuning.task_state import Arm, TaskState

# Below this share of the largest call's work, a call is bound by reading its weights.
_LEAST_WORK = 1 / 32
# The leader is the quickest bucket to tune that uses each weight this often, as most calls do.
_LEADING_REUSE = 48


def link_buckets(ranged: Sequence[RangedTask], states: Sequence[TaskState]) -> None:
    """One bucket searches freely, and the others pack their weights as its best point does.

    A call of any size matters as much as one of another, so the small buckets get emphasis.
    """
    by_id = {state.scope.workload_id: state for state in states}
    followed = set[TaskState]()
    for each in (each for each in ranged if each.buckets):
        group = [by_id[workload_id] for workload_id in each.tuned]
        most = work_at(each.task, each.buckets[-1].limit)
        for state, bucket in zip(group, each.buckets, strict=True):
            state.emphasis = 1 / max(work_at(each.task, bucket.tuned) / most, _LEAST_WORK)
        enough = _LEADING_REUSE * weights_of(each.task)
        pairs = zip(group, each.buckets, strict=True)
        leader = next((s for s, b in pairs if work_at(each.task, b.tuned) >= enough), group[-1])
        followed.add(leader)
        leading = {arm.choice: arm for arm in leader.arms}
        for state in (state for state in group if state not in followed and each.task.constants):
            for arm in state.arms:
                if (
                    isinstance(space := arm.search.points.space, BucketSpace)
                    and arm.choice in leading
                ):
                    space.leader = _best_point_of(leading[arm.choice])


def _best_point_of(arm: Arm) -> Callable[[], Params | None]:
    """Until the arm has a result, its first guess stands in."""

    @functools.cache
    def guess() -> Params | None:
        return next(iter(arm.search.points.space.first_guesses()), None)

    return lambda: arm.best_point or guess()
