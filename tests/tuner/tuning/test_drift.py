"""The clock is scripted here, since a real machine does not drift on request."""

from types import SimpleNamespace

import pytest

from db.records import Scope, StoredTrial, TrialRecord
from tuner.schedules.outcomes import Outcome
from tuner.tuning.drift import Drift, correct_drift, paired_ratio


def trial(number, cost):
    record = TrialRecord("space", "1", {}, "ok" if cost else "wrong", True, trace=str(number))
    return StoredTrial(number, Scope("task", "cpu", "here", 1), record, cost)


def costs_after(readings, again, *, best_cost=1e-3, unit="seconds"):
    """`again` has what each trial reads when it is timed alternately. The best is number 0."""

    def compare(task, candidates, seconds):
        found = [again.pop(int(candidate.trace)) for candidate in candidates]
        return [Outcome(i, "ok" if x else "crash", timings=(x,) * 3) for i, x in enumerate(found)]

    measurer = SimpleNamespace(unit=unit, compare=compare)
    batch = [trial(number, cost) for number, cost in enumerate(readings, 1)]
    costs = correct_drift(measurer, None, batch, trial(0, best_cost), best_cost).costs
    assert not again, "these were not timed again"
    return costs


def test_a_batch_read_on_a_slow_machine_is_put_on_the_scale_of_the_best():
    costs = costs_after([1.6e-3, 8e-3, None], {0: 2e-3, 1: 1.6e-3})
    assert costs == pytest.approx({1: 0.8e-3, 2: 4e-3})


def test_a_lucky_reading_falls_behind_the_best():
    assert costs_after([0.5e-3], {0: 1e-3, 1: 1.2e-3}) == pytest.approx({1: 1.2e-3})


@pytest.mark.parametrize("again", [{0: None, 1: 5e-3}, {0: 5e-3, 1: None}])
def test_readings_stand_if_the_second_timing_fails(again):
    assert costs_after([1e-3], dict(again)) == {1: 1e-3}


@pytest.mark.parametrize(
    ("reading", "options"), [(3e-3, {}), (1.0, {"best_cost": 1.0}), (1e-3, {"unit": "cycles"})]
)
def test_losers_long_calls_and_cycles_are_not_timed_again(reading, options):
    assert costs_after([reading], {}, **options) == {1: reading}


def test_one_disturbed_round_does_not_move_a_ratio():
    assert paired_ratio([1, 2, 90], [2, 4, 6]) == 0.5


def test_drift_is_how_far_the_same_kernels_readings_moved():
    drift = Drift()
    drift.note({1: 1.58}), drift.note({2: 3.0})
    assert drift.extent is None
    drift.note({1: 1.58, 2: 3.0, 3: 9.0})
    assert drift.extent == 0
    drift.note({1: 2.37, 2: 4.5, 3: 90.0})
    assert drift.extent == pytest.approx(0.5)
