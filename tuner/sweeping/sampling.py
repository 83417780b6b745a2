"""Chooses which designs of a grid are tuned, and in which order."""

import itertools
import math
from collections.abc import Callable, Sequence

import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.trial import TrialState

from tuner.search.space_search import quiet_optuna
from tuner.sweeping.grid import DesignGrid, Position, on_chip_bytes

# The sampler may name known or impossible designs, which cost nothing.
_ASKS_PER_DESIGN = 20


def visit_designs(
    grid: DesignGrid,
    most: int,
    seed: int | None,
    visit: Callable[[Position], Sequence[float] | None],
) -> None:
    """Visits all, or `most` that Optuna chooses. `visit` returns the objectives to minimise."""
    if math.prod(grid.shape) <= most:
        # Small memories come first, since their winners fit the larger ones.
        designs = map(grid.design, itertools.product(*map(range, grid.shape)))
        for each in sorted(
            designs, key=lambda d: on_chip_bytes(d.description) if d.description else 0
        ):
            visit(each.position)
        return
    axes: dict[str, BaseDistribution] = {
        str(axis): IntDistribution(0, steps - 1) for axis, steps in enumerate(grid.shape)
    }
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=max(most // 3, 2))
    found: dict[Position, Sequence[float] | None] = {}
    with quiet_optuna():
        study = optuna.create_study(directions=["minimize"] * 3, sampler=sampler)
        # The two corners are the ends of the front, if the values are listed in order.
        study.enqueue_trial(dict.fromkeys(axes, 0))
        study.enqueue_trial({axis: steps - 1 for axis, steps in zip(axes, grid.shape, strict=True)})
        for _ in range(most * _ASKS_PER_DESIGN):
            if sum(each is not None for each in found.values()) == most:
                return
            trial = study.ask(axes)
            position = tuple(trial.params[axis] for axis in axes)
            is_new = position not in found
            if is_new and (objectives := found.setdefault(position, visit(position))):
                study.tell(trial, objectives)
            else:
                study.tell(trial, state=TrialState.PRUNED)
