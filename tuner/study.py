"""Stored trials as an Optuna study."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState, create_trial

from db.listings import TrialRow
from tuner.search.space_search import quiet_optuna


def cost_of(row: TrialRow) -> float | None:
    """Seconds or simulated cycles. None for a trial that failed."""
    return row.cycles if row.seconds is None else row.seconds


def build_study(rows: Sequence[TrialRow], name: str) -> optuna.Study:
    """In memory. Parameters keep their values, where the search's own study has positions."""
    seen: defaultdict[str, dict[Any, None]] = defaultdict(dict)
    for row in rows:
        for parameter, value in row.params.items():
            seen[parameter][value] = None
    distributions = {parameter: _distribution(list(values)) for parameter, values in seen.items()}
    with quiet_optuna():
        study = optuna.create_study(study_name=name, direction="minimize")
    for row in rows:
        trial = create_trial(
            state=TrialState.FAIL if cost_of(row) is None else TrialState.COMPLETE,
            value=cost_of(row),
            params=dict(row.params),
            distributions={parameter: distributions[parameter] for parameter in row.params},
            user_attrs={
                key: getattr(row, key)
                for key in ("trial_id", "space", "status", "checked", "error")
            },
        )
        # Optuna's times are local and naive. Only the end of a trial is stored.
        ended = row.created_at.astimezone().replace(tzinfo=None)
        trial.datetime_start = trial.datetime_complete = ended
        study.add_trial(trial)
    return study


def _distribution(values: list[Any]) -> BaseDistribution:
    kinds = set(map(type, values))
    if not kinds <= {int, float} or not all(abs(value) < 2**53 for value in values):
        return CategoricalDistribution(sorted(values, key=str))
    low, high = min(values), max(values)
    if kinds == {int}:
        return IntDistribution(low, high, log=low > 0)
    return FloatDistribution(low, high)
