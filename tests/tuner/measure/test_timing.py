import pytest

from tuner.measure.timing import time_candidate


def timed(seconds, first, best):
    """The timings of a kernel that takes `seconds` when warm, and how often it was called."""
    calls = []
    return time_candidate(lambda n: calls.append(n) or seconds, first, best), sum(calls)


@pytest.mark.parametrize("seconds", [1e-7, 1e-5, 1e-3, 8e-3])
@pytest.mark.parametrize("has_best", [False, True])
def test_a_kernel_near_the_best_is_timed_for_about_a_dozen_milliseconds(seconds, has_best):
    timings, calls = timed(seconds, first=0.02, best=seconds if has_best else None)
    assert len(timings) >= 3
    assert set(timings) == {seconds}  # the cold call is left out, and does not make it a loser
    assert 0.01 <= calls * seconds <= max(0.02, 3 * seconds)


def test_losers_are_timed_briefly():
    assert timed(0.2, first=0.2, best=1e-3) == ((0.2,), 0)
    assert timed(0.01, first=0.02, best=1e-3) == ((0.01,), 1)
    assert len(timed(1e-5, first=1e-3, best=1e-6)[0]) == 1
    assert len(timed(2e-3, first=3e-3, best=1e-3)[0]) == 3


def test_a_long_call_is_not_repeated_for_its_own_sake():
    assert timed(1.0, first=1.1, best=None) == ((1.1,), 0)
    assert timed(1.0, first=1.1, best=1.0) == ((1.1, 1.0), 1)
