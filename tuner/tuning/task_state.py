"""One task during a run: its searches, and what the database holds for it."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from db import Store
from db.records import Params, Scope, StoredTrial, WorkloadRecord
from search_spaces.task import Task
from tuner.measure.untuned_slice import is_worth_slicing
from tuner.schedules.outcomes import ESTIMATED_BASELINE
from tuner.schedules.spaces import DOUBT_IN_RIVALS, SpaceChoice
from tuner.search.space_search import SpaceSearch
from tuner.tuning.drift import Drift

TOP_K = 8
# A trial counts as a gain if it is this much faster than the best before it.
_GAIN = 0.99
# A space in which this many points fail, and none works, is given up.
_HOPELESS = 24
# A space's share of the trials falls with this power of how far it is behind: 9% halves it.
_SHARE_EXPONENT = 8
_FAR_BEHIND = 3
#: Untuned code within this factor of the best may yet win, so all of it is timed and checked.
UNTUNED_MARGIN = 2


@dataclass(eq=False)
class Arm:
    """The search of one space for one task: an arm of the bandit that shares out its trials."""

    choice: SpaceChoice
    name: str
    version: str
    search: SpaceSearch
    is_rival: bool = False
    trials: int = 0
    best: float | None = None
    best_point: Params | None = None
    #: Its first valid trial, which is usually the space's first guess.
    first: StoredTrial | None = None
    last_id: int = 0
    faults: Counter[str] = field(default_factory=Counter)

    @property
    def finished(self) -> bool:
        return self.search.exhausted or (self.best is None and self.faults.total() >= _HOPELESS)

    @property
    def failure(self) -> str | None:
        """Why the space has given no schedule, once it has been tried."""
        if self.best is not None:
            return None
        if self.faults:
            return f"no point of {self.name} works; {self.faults.most_common(1)[0][0]}"
        if self.search.exhausted and (reasons := self.search.points.rejections):
            return f"{self.name} rejects every point: {reasons.most_common(1)[0][0]}"
        return None


@dataclass(eq=False)
class TaskState:
    """One task's searches and results so far.

    `arms` starts with the baseline, and `refusal` says why there is no other, if so. Stored trials
    of the `excluded_variants` are neither timed nor reported.
    """

    task: Task
    record: WorkloadRecord
    occurrences: int
    scope: Scope
    arms: list[Arm]
    excluded_variants: tuple[str, ...] = ()
    refusal: str | None = None
    #: How much its time counts beside that of other tasks. Above 1 at the low end of a range.
    emphasis: float = 1.0
    stored: int = 0
    claimed_elsewhere: int = 0
    failures: int = 0
    best: float | None = None
    trials_since_gain: int = 0
    #: The wall time of the last batch, for each of its points.
    seconds_per_trial: float | None = None
    #: The ids of the fastest trials, in order, with the costs that the searches were told.
    top_k: dict[int, float] = field(default_factory=dict)
    #: The latest trial of the untuned code. It is not checked if it is an estimate from a slice.
    untuned: StoredTrial | None = None
    drift: Drift = field(default_factory=Drift)
    #: The share of its roofline that the best reaches, if that is far below it.
    below_roofline: float | None = None
    #: In a model, the id of its fastest trial whose threads are split by rows.
    row_split: int | None = None
    #: The ids of the trials that passed the final re-benchmark, the fastest first.
    finalists: list[int] = field(default_factory=list)
    #: Whether this run has measured anything for it.
    is_changed: bool = False
    _untuned_tried: list[Params] = field(default_factory=list)
    _known: set[int] = field(default_factory=set)

    @property
    def weight(self) -> float:
        return self.occurrences * self.emphasis

    @property
    def flops(self) -> int:
        return self.record.flops

    @property
    def trials(self) -> int:
        return self.stored + self.claimed_elsewhere

    @property
    def baseline(self) -> float | None:
        return self.untuned.cost if self.untuned else None

    @property
    def finished(self) -> bool:
        return all(arm.finished for arm in self.arms[1:]) and self._untuned_point() is None

    @property
    def failure(self) -> str | None:
        """Why the spaces gave no schedule."""
        reasons = [arm.failure for arm in self.arms[1:]]
        return self.refusal or (reasons[0] if reasons and all(reasons) else None)

    def winner(self, store: Store) -> StoredTrial | None:
        return store.best(self.scope, exclude_variants=self.excluded_variants)

    def add_comparison(
        self, store: Store, run_id: int, timings: Mapping[int, Sequence[float]], winner: int
    ) -> None:
        """Stores interleaved timings, by trial id."""
        costs = {i: statistics.median(each) for i, each in timings.items()}
        self.drift.note(costs)
        # A winner that this run leaves out stays the best for those who allow it.
        best = store.best(self.scope) if self.excluded_variants else None
        is_excluded = best and best.record.variant in self.excluded_variants
        is_beaten = best and is_excluded and (best.cost or 0) <= costs[winner]
        store.add_comparison(run_id, self.scope, timings, winner, sets_best=not is_beaten)
        if self.untuned and self.untuned.id in costs:
            self.untuned = replace(self.untuned, cost=costs[self.untuned.id])

    def fastest_stored(self, store: Store) -> list[StoredTrial]:
        """The trial with the least reading in any space or version, if there is one."""
        return store.fastest(self.scope, 1, exclude_variants=self.excluded_variants)

    def retry_failed(self, store: Store) -> None:
        """Removes the failed trials of its spaces, whose points are then the first to be tried."""
        for arm in self.arms:
            arm.search.try_first(store.remove_failed(self.scope, arm.name, arm.version))

    def catch_up(self, store: Store, run_id: int) -> None:
        """Reads the trials that are new since the last call, whichever run stored them."""
        self.claimed_elsewhere = 0
        for arm in self.arms:
            # Claims come first: a trial that ends in between then counts twice, not never.
            space = (self.scope, arm.name, arm.version)
            self.claimed_elsewhere += store.count_claims(*space, except_run=run_id)
            for trial in store.trials(*space, after_id=arm.last_id):
                arm.last_id = trial.id
                if trial.id not in self._known:
                    self.count(arm, trial)
                    self.learn(arm, trial, _valid_cost(trial))
        self._known.clear()

    def claim_points(self, store: Store, run_id: int, count: int) -> list[tuple[Arm, Params]]:
        """Up to `count` new points that no other run is measuring."""
        claimed: list[tuple[Arm, Params]] = []
        while len(claimed) < count:
            if (params := self._untuned_point()) is not None:
                arm = self.arms[0]
                self._untuned_tried.append(params)
            elif space := self._next_arm([arm for arm, _ in claimed]):
                arm, params = space, space.search.propose()
            else:
                break
            if params is not None and store.claim(
                run_id, self.scope, arm.name, arm.version, params
            ):
                claimed.append((arm, params))
        return claimed

    @cached_property
    def is_large(self) -> bool:
        """Whether running all of the untuned code would cost much more than a trial."""
        return is_worth_slicing(self.task)

    def _untuned_point(self) -> Params | None:
        """The baseline that is due, if any. It follows the first guess, and is a slice if large."""
        spaces, due = self.arms[1:], list[Params]()
        if all(arm.finished and arm.best is None for arm in spaces):
            due = [{}]
        elif any(arm.trials for arm in spaces):
            may_win = self.baseline and self.best and self.baseline < UNTUNED_MARGIN * self.best
            due = [ESTIMATED_BASELINE.params, *([{}] if may_win else [])] if self.is_large else [{}]
        return next((each for each in due if each not in self._untuned_tried), None)

    def _next_arm(self, in_batch: list[Arm]) -> Arm | None:
        """Each space in turn, the more rarely the further it is behind."""

        def spent(arm: Arm) -> float:
            behind = min(arm.best / self.best, _FAR_BEHIND) if arm.best and self.best else 1
            return (arm.trials + in_batch.count(arm)) * behind**_SHARE_EXPONENT

        def expected(arm: Arm) -> float:
            return arm.search.first_estimate * (DOUBT_IN_RIVALS if arm.is_rival else 1)

        arms = [arm for arm in self.arms[1:] if not arm.finished]
        if any(arm.is_rival for arm in arms) and not any(map(spent, arms)):
            # In a large model, a task's first trial may be the only one that it gets.
            return min(arms, key=expected)
        return min(arms, key=spent, default=None)

    def count(self, arm: Arm, trial: StoredTrial) -> None:
        """Takes in a trial at once, for the display. `learn` follows, for the search."""
        self._known.add(trial.id)
        self.stored, arm.trials = self.stored + 1, arm.trials + 1
        if arm is self.arms[0]:
            self._untuned_tried.append(trial.record.params)
            self.untuned = trial if trial.record.status == "ok" else self.untuned
        if trial.record.status != "ok":
            self.failures += 1
            arm.faults[f"{trial.record.status}: {trial.record.error}"] += 1
        elif (cost := _valid_cost(trial)) is not None:
            arm.first = arm.first or trial
            arm.best_point = (
                arm.best_point if arm.best and arm.best <= cost else trial.record.params
            )
            arm.best, self.best = min(cost, arm.best or cost), min(cost, self.best or cost)

    def learn(self, arm: Arm, trial: StoredTrial, cost: float | None) -> None:
        arm.search.record(trial.record.params, cost)
        self.trials_since_gain += 1
        if cost is not None:
            if cost < min(self.top_k.values(), default=math.inf) * _GAIN:
                self.trials_since_gain = 0
            ranked = sorted([*self.top_k.items(), (trial.id, cost)], key=lambda each: each[1])
            self.top_k = dict(ranked[:TOP_K])


def _valid_cost(trial: StoredTrial) -> float | None:
    return trial.cost if trial.record.status == "ok" and trial.record.checked else None
