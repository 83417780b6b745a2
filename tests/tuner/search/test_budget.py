from collections import Counter
from dataclasses import dataclass
from datetime import timedelta

import pytest

from tuner.errors import InputError
from tuner.search.budget import Budget, parse_duration


@dataclass(eq=False)
class Task:
    best: float | None
    flops: int = 0
    weight: int = 1
    trials: int = 0
    trials_since_gain: int = 0
    finished: bool = False


def spend(budget, tasks, batches):
    given = Counter()
    for _ in range(batches):
        if (task := budget.choose(tasks)) is None:
            break
        given[task] += 1
        task.trials += 2
        task.trials_since_gain += 2
    return given


def test_time_goes_where_the_latency_is():
    conv, casts = Task(1e-3, flops=10**8), [Task(2e-6) for _ in range(30)]
    given = spend(Budget(seconds=60), [*casts, conv], 100)
    assert given[conv] == 70 and all(given[cast] == 1 for cast in casts)


def test_a_task_counts_as_often_as_it_occurs():
    once, often = Task(1e-3), Task(1e-3, weight=6)
    given = spend(Budget(seconds=60), [once, often], 70)
    assert given[often] > 4 * given[once]


def test_a_task_near_the_best_rate_has_less_to_win():
    fast, slow = Task(1e-3, flops=10**8), Task(1e-3, flops=10**7)
    given = spend(Budget(seconds=60), [fast, slow], 70)
    assert given[slow] > 3 * given[fast]


def test_without_limits_it_stops_when_nothing_improves():
    heavy, light = Task(1e-3), Task(1e-5)
    assert spend(Budget(), [heavy, light], 1000) == {heavy: 24, light: 3}


def test_stored_trials_count_towards_the_limit():
    task = Task(1e-3, trials=6)
    assert spend(Budget(trials=10), [task], 1000) == {task: 2}


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        (" 3 M ", 180),
        ("1h30m", 5400),
        ("1.5min", 90),
        ("45", 45),
        (2.5, 2.5),
        (timedelta(minutes=1), 60),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "soon", "3x", "-5s", "0s", "1m30", "nan", "9" * 400])
def test_a_bad_duration_shows_a_good_one(text):
    with pytest.raises(InputError, match="write 90s"):
        parse_duration(text)
