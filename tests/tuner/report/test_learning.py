from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import tuner
from tuner.report import charts, learning
from tuner.report.history import History, scope_of


@pytest.fixture(scope="module")
def rows(stored):
    with tuner.open_database(stored) as database:
        return database.trials("dense")[1:]


def test_the_parameter_that_decides_is_the_most_important(rows):
    assert next(iter(learning.importance(rows))) == "tile"
    assert learning.importance(rows[:5]) == {}


def test_only_stored_predictions_are_plotted(rows):
    timed = [row for row in rows if row.seconds]
    assert learning.forecast(rows, {}) is None
    forecast = learning.forecast(rows, {row.trial_id: 1.1 * row.seconds for row in timed[3:]})
    assert np.array_equal(forecast.measured, [row.seconds for row in timed[3:]])
    assert (forecast.median_error, forecast.rank_correlation) == pytest.approx((0.1, 1))


def test_wall_time_leaves_out_pauses_and_counts_overlaps_once(rows):
    def at(seconds):
        return datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)

    ends = [(1, 4), (2, 8), (1, 10), (2, 12), (3, 1003)]
    trials = [replace(rows[0], run_id=run, created_at=at(end)) for run, end in ends]
    history = History(scope_of(rows[0]), trials, None, None, {1: at(0), 2: at(5), 3: at(1000)})
    assert history.elapsed == [4, 8, 10, 12, 15]


def test_a_plot_of_many_trials_stays_small(rows):
    many = [replace(rows[0], seconds=1 / i) for i in range(1, 20_000)]
    history = History(scope_of(rows[0]), many, many[-1], None, {})
    assert len(charts.progress(history, by_time=False)) < 100_000
