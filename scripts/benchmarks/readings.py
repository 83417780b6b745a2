"""The costs of one space's points: each is measured once, stored, and replayed from then on."""

import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from search_spaces.candidate import Candidate
from search_spaces.space import Params
from search_spaces.task import Task
from tuner.measure.measurer import Measurer
from tuner.schedules.outcomes import Point
from tuner.schedules.spaces import SpaceChoice
from tuner.search.budget import batch_size
from tuner.search.space_search import SpaceSearch
from tuner.tuning.drift import paired_ratio

SPACE = SpaceChoice("contraction")
# Beyond this cost the machine's drift decides nothing.
_FAR_BEHIND = 1.6
# How many of the best points are timed again, and how often. Eight are timed together.
_CONFIRMATIONS = ((24, 1), (16, 3), (8, 7))
_SECONDS_TO_CONFIRM = 0.15


class Readings:
    """The stored measurements of one space's points, which every search strategy shares.

    A cost is a ratio to the time of the space's first point, and the two are timed alternately. A
    search is given `told`, which is as noisy as a real trial, and is scored by `cost`.
    """

    def __init__(self, measurer: Measurer, task: Task, first: Params, path: Path) -> None:
        self._measurer, self._task, self._first, self._path = measurer, task, first, path
        stored = json.loads(path.read_text()) if path.exists() else [{}, {}]
        self._told: dict[str, float | None] = stored[0]
        self._confirmed: dict[str, list[float]] = stored[1]
        self._baseline: Candidate | None = None
        self._unit = math.inf
        self.measured = 0

    def run(self, search: SpaceSearch, trials: int) -> list[Params]:
        """The points that a search tries, in batches as in a real run."""
        tried: list[Params] = []
        while len(tried) < trials and not search.exhausted:
            count = min(batch_size(len(tried), self._measurer.width), trials - len(tried))
            batch = list(filter(None, (search.propose() for _ in range(count))))
            if new := [point for point in batch if _key(point) not in self._told]:
                self._told |= self._measure(new, 0)
                self.measured += len(new)
                self._save()
            for point in batch:
                search.record(point, self.told(point))
            tried += batch
        return tried

    def rebenchmark_best(self) -> None:
        """Times the best points at length, since the least of many noisy readings is lucky."""
        while due := self._due()[:8]:
            costs = self._measure(list(map(json.loads, due)), _SECONDS_TO_CONFIRM * len(due))
            for key, cost in costs.items():
                self._confirmed.setdefault(key, []).append(cost or math.inf)
            self._save()

    def told(self, point: Params) -> float | None:
        return self._told[_key(point)]

    def cost(self, point: Params) -> float:
        return self._cost(_key(point))

    @property
    def best(self) -> float:
        return min(map(self._cost, self._told))

    def __len__(self) -> int:
        return len(self._told)

    def _due(self) -> list[str]:
        ranked = sorted(self._told, key=self._cost)
        for count, times in _CONFIRMATIONS:
            if due := [k for k in ranked[:count] if len(self._confirmed.get(k, ())) < times]:
                return due
        return []

    def _cost(self, key: str) -> float:
        return statistics.median(self._confirmed.get(key) or [self._told[key] or math.inf])

    def _measure(self, points: Sequence[Params], seconds: float) -> dict[str, float | None]:
        measurer, task = self._measurer, self._task
        if self._baseline is None:
            (outcome,) = measurer.measure(task, [Point(SPACE, self._first)])
            self._baseline, self._unit = outcome.candidate, statistics.median(outcome.timings)
        baseline, unit = self._baseline, self._unit
        costs: dict[str, float | None] = dict.fromkeys(map(_key, points))
        near = {}
        for outcome in measurer.measure(task, [Point(SPACE, each) for each in points], best=unit):
            if outcome.status == "ok":
                key = _key(points[outcome.index])
                costs[key] = min(outcome.timings) / unit
                if seconds or costs[key] < _FAR_BEHIND:
                    near[key] = outcome.candidate
        if near:
            first, *others = measurer.compare(task, [baseline, *near.values()], seconds=seconds)
            self._unit = statistics.median(first.timings)
            for key, each in zip(near, others, strict=True):
                costs[key] = paired_ratio(each.timings, first.timings) if each.timings else None
        return costs

    def _save(self) -> None:
        draft = self._path.with_suffix(".draft")
        draft.write_text(json.dumps([self._told, self._confirmed]))
        draft.replace(self._path)


def _key(point: Params) -> str:
    return json.dumps(point, sort_keys=True)
