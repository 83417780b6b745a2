"""Chooses the schedules of a ranged task's buckets so that they read one copy of the weights."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from db import Store
from db.records import StoredTrial
from search_spaces.errors import NotApplicable
from search_spaces.space import Params
from search_spaces.target import Target
from search_spaces.task import Task
from tuner.exporting.guesses import Guess
from tuner.graph.task_graph import Workload
from tuner.schedules.bucket_spaces import BucketSpace
from tuner.schedules.spaces import SpaceChoice

_TRIALS_CONSIDERED = 200
#: What a point that was never timed is taken to cost, beside a bucket's fastest trial.
_COST_OF_A_GUESS = 1.3

Choice = StoredTrial | Guess | None


@dataclass(frozen=True)
class _Bucket:
    """One bucket's own choice, its other trials from the fastest on, and its spaces by name."""

    own: Choice
    trials: list[StoredTrial]
    spaces: dict[str, BucketSpace]

    def following(self, name: str, leader: Params) -> tuple[float, Choice]:
        """Its best schedule that packs weights as `leader` does, and the relative cost of that."""
        if (space := self.spaces.get(name)) is None:
            return 2 * _COST_OF_A_GUESS, None
        space.leader = lambda: leader
        for trial in self.trials:
            if trial.record.space == name and space.allows(trial.record.params):
                return max((trial.cost or 0) / (self.trials[0].cost or math.inf), 1), trial
        point = _point_of(self.own)
        if point and point[0] == name and space.allows(point[1]):
            return 1, self.own
        guess = next(iter(space.first_guesses()), None)
        return (
            (math.inf, None)
            if guess is None
            else (_COST_OF_A_GUESS, Guess(SpaceChoice(name), guess))
        )


def agree_on_weights(
    workload: Workload,
    target: Target,
    trials: Sequence[StoredTrial | None],
    guesses: Mapping[int, Guess],
    store: Store | None,
    excluded_variants: Sequence[str] = (),
) -> tuple[tuple[StoredTrial | None, ...], dict[int, Guess]]:
    """Replaces each bucket's own best by the best of the packing that costs all buckets least."""
    chosen: list[Choice] = [trial or guesses.get(i) for i, trial in enumerate(trials)]
    positions = {each.record.workload_id: i for i, each in enumerate(workload.tasks)}
    for ranged in workload.ranged:
        numbers, buckets = [positions[each] for each in ranged.tuned], []
        for number in numbers:
            found = [trial] if (trial := trials[number]) else []
            if trial and store:
                found += store.fastest(
                    trial.scope, _TRIALS_CONSIDERED, exclude_variants=excluded_variants
                )
            spaces = _spaces(workload.tasks[number].task, ranged.task, target, excluded_variants)
            buckets.append(_Bucket(chosen[number], found, spaces))
        for number, choice in zip(
            numbers, _agreed(buckets, bool(ranged.task.constants)), strict=True
        ):
            chosen[number] = choice
    return (
        tuple(each if isinstance(each, StoredTrial) else None for each in chosen),
        {i: each for i, each in enumerate(chosen) if isinstance(each, Guess)},
    )


def _agreed(buckets: Sequence[_Bucket], has_weights: bool) -> list[Choice]:
    own = [_point_of(bucket.own) for bucket in buckets]
    if any(not at or at[0] not in b.spaces for at, b in zip(own, buckets, strict=True)):
        return [bucket.own for bucket in buckets]  # a user's space, or none
    leaders = [point for point in own if point]
    if not has_weights:
        return [b.following(*at)[1] or b.own for at, b in zip(leaders, buckets, strict=True)]
    for bucket in buckets:
        fastest = {trial.record.space: trial.record.params for trial in reversed(bucket.trials)}
        leaders += fastest.items()
    ways = [[bucket.following(*leader) for bucket in buckets] for leader in reversed(leaders)]
    best = min(ways, key=lambda way: sum(cost for cost, _ in way))
    # Without a schedule of that packing, the last bucket gets its default and a smaller one goes.
    return [choice for _, choice in best]


def _point_of(choice: Choice) -> tuple[str, Params] | None:
    if isinstance(choice, StoredTrial):
        return choice.record.space, choice.record.params
    return None if choice is None else (choice.space.name, choice.params)


def _spaces(
    task: Task, ranged: Task, target: Target, excluded: Sequence[str]
) -> dict[str, BucketSpace]:
    """The first of the target's spaces that applies, and its rivals."""
    spaces: dict[str, BucketSpace] = {}
    for kind in target.spaces():
        if kind.name not in excluded and (
            kind.rival or all(s.space.rival for s in spaces.values())
        ):
            with contextlib.suppress(NotApplicable):
                spaces[kind.name] = BucketSpace(kind(task, target), ranged)
    return spaces
