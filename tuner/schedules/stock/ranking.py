"""Ranks a task's stored trials by how fast stock TVM will run them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from db import Store
from db.records import BASELINE_SPACE, Scope, StoredTrial
from search_spaces.errors import ReplayError
from search_spaces.generated import GeneratedSpace
from search_spaces.target import Target
from search_spaces.task import Task
from search_spaces.variants import DIRECT, REWRITES
from tuner.schedules.results import candidate_of
from tuner.schedules.stock.conversion import IMPORTED_SPACE, STOCK_SPACE, stock_slowdown

# Each costs a replay, so this bounds the search for one that is fast without our lowering.
_CONSIDERED = 128
#: A smaller estimated slowdown is not worth a remark.
NOTABLE_SLOWDOWN = 1.2


@dataclass(frozen=True)
class StockChoice:
    """A stored trial, and how many times slower stock TVM is expected to run it."""

    trial: StoredTrial
    slowdown: float

    @property
    def cost(self) -> float:
        return (self.trial.cost or 0) * self.slowdown


def choose_for_stock(
    store: Store, scope: Scope, task: Task, target: Target, count: int, *, unchecked: bool
) -> list[StockChoice]:
    """The best first. An unchecked trial comes after every checked one but the untuned function."""
    rewrites = {name for name, _ in REWRITES} - {DIRECT.name}
    limit = max(count, _CONSIDERED)
    fastest = store.fastest(scope, limit, exclude_variants=rewrites)
    # These need nothing of ours, so they count however many of our own are ahead of them.
    for space in (GeneratedSpace.name, STOCK_SPACE, IMPORTED_SPACE, BASELINE_SPACE):
        fastest += store.fastest(scope, count, space=space)
    fastest.sort(key=lambda trial: trial.cost or 0)
    winner = store.best(scope)
    ranked = _ranked([winner, *fastest] if winner else fastest, task, target, count)
    if not unchecked:
        return ranked
    tuned = [each for each in ranked if each.trial.record.space != BASELINE_SPACE]
    known = {each.trial.record.trace for each in tuned}
    others = [trial for trial in store.unchecked(scope, limit) if trial.record.trace not in known]
    rest = _ranked(others, task, target, count - len(tuned))
    rest += [each for each in ranked if each not in tuned]
    return [*tuned, *sorted(rest, key=lambda each: each.cost)][:count]


def why_not_for_stock(trial: StoredTrial) -> str | None:
    record = trial.record
    if record.variant != DIRECT.name:
        return f"the rewrite {record.variant}"
    steps = json.loads(candidate_of(trial).trace)["steps"]
    names = [attrs[0] for kind, _, attrs, _ in steps if kind == "Tensorize"]
    return f"the intrinsic {names[0]}" if names and not _came_from_stock(trial) else None


def _ranked(
    trials: Iterable[StoredTrial], task: Task, target: Target, count: int
) -> list[StockChoice]:
    """`trials` are in order of merit, so none counts as faster than one before it."""
    found: list[tuple[float, StockChoice]] = []
    least = 0.0
    for trial in {trial.id: trial for trial in trials}.values():
        least = max(least, trial.cost or 0)
        if count < 1 or (len(found) >= count and least >= found[count - 1][0]):
            break
        if why_not_for_stock(trial):
            continue
        try:
            func = candidate_of(trial).replay(task, target).mod["main"]
        except ReplayError:
            continue
        is_timed_there = trial.record.space == STOCK_SPACE or not trial.record.checked
        slowdown = 1.0 if is_timed_there else stock_slowdown(task, func)
        found.append((least * slowdown, StockChoice(trial, slowdown)))
        found.sort(key=lambda each: each[0])
    return [choice for _, choice in found[:count]]


def _came_from_stock(trial: StoredTrial) -> bool:
    return trial.record.space in (STOCK_SPACE, IMPORTED_SPACE)
