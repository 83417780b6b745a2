"""What the trials of one space teach: which parameters matter, and how well costs are foreseen."""

import math
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import optuna
from numpy.typing import NDArray

from db.listings import TrialRow
from search_spaces.phases import ScheduleBuilder
from search_spaces.space import Params, SearchSpace
from tuner.search.cost_model import CostModel
from tuner.study import build_study, cost_of

T = TypeVar("T")
FEWEST_TRIALS = 12
MOST_FOR_IMPORTANCE = 2000
_FIRST_FIT = 8
_FITS = 8
_PREDICTIONS = 400


@dataclass(frozen=True, eq=False)
class Forecast:
    """The cost model's predictions for a space's trials, beside their measured costs.

    Each prediction comes from a model that saw only trials measured before that one.
    """

    predicted: NDArray[np.float64]
    measured: NDArray[np.float64]

    @property
    def rank_correlation(self) -> float | None:
        ranks = [_ranks(each).tolist() for each in (self.predicted, self.measured)]
        return statistics.correlation(*ranks) if all(len(set(r)) > 1 for r in ranks) else None

    @property
    def median_error(self) -> float:
        """As a share of the smaller of the two."""
        return float(np.exp(np.median(np.abs(np.log(self.predicted / self.measured))))) - 1


class StoredPoints(SearchSpace):
    """A stand-in for a space that cannot be opened. It knows the parameters, and no estimate."""

    name = "stored"

    def __init__(self, rows: Sequence[TrialRow]) -> None:
        words = {value for row in rows for value in row.params.values() if isinstance(value, str)}
        self._numbers = {word: number for number, word in enumerate(sorted(words))}
        self._names = list(dict.fromkeys(name for row in rows for name in row.params))

    def schedule(self, builder: ScheduleBuilder, params: Params) -> None:
        raise NotImplementedError("stored points are only predicted")

    def features(self, params: Params) -> Sequence[float]:
        values = (params.get(name, math.nan) for name in self._names)
        return [
            self._numbers[v] if isinstance(v, str) else min(max(v, -1e30), 1e30) for v in values
        ]


def spread(items: Sequence[T], count: int) -> Sequence[T]:
    """At most `count` items, evenly spaced."""
    return items[:: math.ceil(len(items) / count) or 1]


def importance(rows: Sequence[TrialRow]) -> dict[str, float]:
    """Optuna's default measure, the largest first. Empty if there is too little to go on."""
    measured = spread([row for row in rows if cost_of(row)], MOST_FOR_IMPORTANCE)
    if len(measured) < FEWEST_TRIALS or len(set(map(cost_of, measured))) < 2:
        return {}
    first = measured[0].params
    varied = [name for name in first if any(r.params.get(name) != first[name] for r in measured)]
    if not varied:
        return {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return optuna.importance.get_param_importances(
            build_study(measured, "importance"), params=varied
        )


def forecast(rows: Sequence[TrialRow], space: SearchSpace) -> Forecast | None:
    """Walks through the trials in order, fitting on all that came before each fold."""
    history = [(row.params, cost_of(row) or math.inf) for row in rows]
    measured = [i for i, (_, cost) in enumerate(history) if math.isfinite(cost)]
    if len(measured) < FEWEST_TRIALS:
        return None
    later = spread(measured[_FIRST_FIT:], _PREDICTIONS)
    predicted = []
    for fold in np.array_split(np.array(later), min(_FITS, len(later))):
        model = CostModel(space, seed=0)
        model.fit(history[: fold[0]])
        predicted += list(np.exp(model.predict([history[i][0] for i in fold])))
    return Forecast(np.array(predicted), np.array([history[i][1] for i in later]))


def _ranks(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Equal values share the mean of their ranks."""
    _, position, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[position]
