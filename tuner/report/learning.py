"""What the trials of one space teach: which parameters matter, and how well costs are foreseen."""

import math
import statistics
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import optuna
from numpy.typing import NDArray

from db.listings import TrialRow
from tuner.study import build_study, cost_of

T = TypeVar("T")
FEWEST_TRIALS = 12
MOST_FOR_IMPORTANCE = 2000
FEWEST_PREDICTIONS = 4
_PREDICTIONS = 400


@dataclass(frozen=True, eq=False)
class Forecast:
    """The cost model's predictions for a space's trials, beside their measured costs.

    Each prediction is the one that the search made when it chose the point.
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


def forecast(rows: Sequence[TrialRow], predictions: Mapping[int, float]) -> Forecast | None:
    """`predictions` are by trial id. None if too few of the trials that were timed have one."""
    pairs = [(predictions.get(row.trial_id), cost_of(row)) for row in rows]
    pairs = [pair for pair in pairs if all(pair)]
    if len(pairs) < FEWEST_PREDICTIONS:
        return None
    return Forecast(*np.array(spread(pairs, _PREDICTIONS)).T)


def _ranks(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Equal values share the mean of their ranks."""
    _, position, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[position]
