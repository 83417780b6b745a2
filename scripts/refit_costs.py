#!/usr/bin/env python3
"""Fits the constants of the CPU cost estimates to the trials in a tuning database.

It prints the error on held-out tasks before and after, and the new values for
search_spaces/cpu/cost_constants.py. It changes no file. docs/spaces.md has the method.
"""

import argparse
import random
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
from benchmarks.interleaved import print_table
from scipy.optimize import least_squares

from db import Store, listings, open_store
from db.errors import DatabaseError
from search_spaces.cpu.contraction import ContractionSpace
from search_spaces.cpu.cost_constants import FITTED, CostConstants
from search_spaces.cpu.winograd_space import WinogradSpace
from search_spaces.space import Params
from tuner.report.history import read_members, scope_of
from tuner.report.originals import Originals

# Changing a constant by a factor of e costs as much as this error in the logarithm of one trial.
_PRIOR = 0.1
# A trial whose logarithm is further off than this counts as an outlier, and weighs less.
_OUTLIER = 0.1
_THRESHOLD_FACTORS = (0.5, 0.7, 0.85, 1.2, 1.4, 2)
_FEWEST_TRIALS = 3
_MOST_EVALUATIONS = 40


@dataclass(frozen=True, eq=False)
class MeasuredSpace:
    """The measured points of one space, for one task on one device and thread count."""

    workload_id: str
    space: ContractionSpace | WinogradSpace
    points: Sequence[Params]
    seconds: np.ndarray

    def estimates(self, constants: CostConstants) -> np.ndarray:
        return np.array([self.space.estimate(point, constants) for point in self.points])

    def errors(self, constants: CostConstants) -> np.ndarray:
        """The logarithms of time over estimate, less their mean, which is the clock's period."""
        errors = np.log(self.seconds / self.estimates(constants))
        return errors - errors.mean()

    def slowdown(self, constants: CostConstants) -> float:
        """The time of the point with the lowest estimate, over that of the fastest point."""
        return self.seconds[self.estimates(constants).argmin()] / self.seconds.min()


def read_trials(store: Store, most_trials: int, rng: random.Random) -> list[MeasuredSpace]:
    """Returns the checked trials of both spaces, for each task that can be loaded again."""
    groups = defaultdict(list)
    for row in listings.trial_log(store.backend, listings.Filter()):
        is_estimated = row.space in (ContractionSpace.name, WinogradSpace.name)
        if is_estimated and row.status == "ok" and row.checked and row.seconds:
            groups[scope_of(row), row.space, row.space_version].append(row)
    originals, measured = Originals(read_members(store)), []
    for (scope, name, _), rows in groups.items():
        if len(rows) < _FEWEST_TRIALS:
            continue
        space = originals.space(scope, rows)
        if not isinstance(space, ContractionSpace | WinogradSpace):
            print(f"left out {rows[0].workload}: its {name} space was not found", file=sys.stderr)
            continue
        rows = rng.sample(rows, min(len(rows), most_trials))
        points, seconds = [row.params for row in rows], np.array([row.seconds for row in rows])
        measured.append(MeasuredSpace(scope.workload_id, space, points, seconds))
    return measured


def hold_out(
    measured: Sequence[MeasuredSpace], share: float, rng: random.Random
) -> tuple[list[MeasuredSpace], list[MeasuredSpace]]:
    """Returns the trials to fit and those to test on. No task is in both, and neither is empty."""
    tasks = sorted({each.workload_id for each in measured})
    held = rng.sample(tasks, min(max(round(len(tasks) * share), 1), len(tasks) - 1))
    return (
        [each for each in measured if each.workload_id not in held],
        [each for each in measured if each.workload_id in held],
    )


def refit(measured: Sequence[MeasuredSpace]) -> CostConstants:
    """Fits the smooth constants, scans the thresholds, and fits again if one of those moved."""
    smooth = _fit_smooth(measured, FITTED)
    scanned = _scan_thresholds(measured, smooth)
    fitted = smooth if scanned == smooth else _fit_smooth(measured, scanned)
    return CostConstants(**{name: float(f"{value:.3g}") for name, value in asdict(fitted).items()})


def rms_error(measured: Sequence[MeasuredSpace], constants: CostConstants) -> float:
    errors = np.concatenate([each.errors(constants) for each in measured])
    return float(np.sqrt(np.mean(errors**2)))


def _residuals(measured: Sequence[MeasuredSpace], constants: CostConstants) -> np.ndarray:
    changes = np.log(np.divide(list(vars(constants).values()), list(vars(FITTED).values())))
    return np.concatenate([*(each.errors(constants) for each in measured), _PRIOR * changes])


def _fit_smooth(measured: Sequence[MeasuredSpace], start: CostConstants) -> CostConstants:
    """Fits the logarithm of each constant's change, which keeps all of them positive."""
    values = {name: x for name, x in asdict(start).items() if not name.endswith("_threshold")}

    def changed(logarithms: np.ndarray) -> CostConstants:
        scaled = np.exp(logarithms) * list(values.values())
        return replace(start, **dict(zip(values, scaled.tolist(), strict=True)))

    # A share above 1 would make a cost negative.
    upper = [-np.log(x) if name.endswith("_share") else np.inf for name, x in values.items()]
    solution = least_squares(
        lambda logarithms: _residuals(measured, changed(logarithms)),
        np.zeros(len(values)),
        bounds=(-np.inf, np.maximum(upper, 0)),
        loss="soft_l1",
        f_scale=_OUTLIER,
        ftol=1e-3,
        max_nfev=_MOST_EVALUATIONS,
    )
    return changed(solution.x)


def _scan_thresholds(measured: Sequence[MeasuredSpace], best: CostConstants) -> CostConstants:
    """Tries a few values of each threshold in turn, since they have no gradient."""

    def loss(constants: CostConstants) -> float:
        return np.hypot(_residuals(measured, constants), _OUTLIER).sum()  # as soft_l1 weighs them

    for name, value in asdict(best).items():
        if name.endswith("_threshold"):
            others = [replace(best, **{name: value * factor}) for factor in _THRESHOLD_FACTORS]
            best = min([best, *others], key=loss)
    return best


def _figures(measured: Sequence[MeasuredSpace], fitted: CostConstants) -> list[str]:
    tables = (FITTED, fitted)
    slowdowns = (statistics.geometric_mean(each.slowdown(t) for each in measured) for t in tables)
    return [
        str(len({each.workload_id for each in measured})),
        str(sum(len(each.points) for each in measured)),
        *(f"{rms_error(measured, table):.3f}" for table in tables),
        *(f"{slowdown - 1:.1%}" for slowdown in slowdowns),
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="scripts/refit_costs.py", description=__doc__)
    parser.add_argument("db", help="a SQLite file or a PostgreSQL URL")
    parser.add_argument("--held-out", type=float, default=0.25, help="the share of tasks")
    parser.add_argument("--trials", type=int, default=100, help="the most to use of each space")
    parser.add_argument("--seed", type=int, default=0, help="chooses the tasks and the trials")
    options = parser.parse_args(argv)
    if not 0 < options.held_out < 1 or options.trials < _FEWEST_TRIALS:
        parser.error(f"give --held-out between 0 and 1, and --trials of {_FEWEST_TRIALS} or more")
    rng = random.Random(options.seed)
    try:
        with open_store(options.db, create=False) as store:
            measured = read_trials(store, options.trials, rng)
    except DatabaseError as error:
        sys.exit(str(error))
    if len({each.workload_id for each in measured}) < 2:
        sys.exit(
            f"the fit needs two matmuls or convolutions with {_FEWEST_TRIALS} CPU trials each; "
            "tune more into this database"
        )
    training, held_out = hold_out(measured, options.held_out, rng)
    fitted = refit(training)
    titles = ["", "Tasks", "Trials", "RMS log error before", "After"]
    print_table(
        [*titles, "Lowest estimate is behind by, before", "After"],
        [["Fitted", *_figures(training, fitted)], ["Held out", *_figures(held_out, fitted)]],
    )
    rows = [[name, f"{x:g}", f"{getattr(fitted, name):g}"] for name, x in asdict(FITTED).items()]
    print_table(["Constant", "Now", "Refitted"], rows)


if __name__ == "__main__":
    main()
