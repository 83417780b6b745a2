"""Who wins, on a real database and a scripted clock."""

import math
from types import SimpleNamespace

import pytest

from db import open_store
from db.records import Scope, SourceRecord, TrialRecord, WorkloadRecord
from tuner.schedules.outcomes import Outcome
from tuner.schedules.spaces import BASELINE
from tuner.tuning.rebenchmark import Rebenchmark
from tuner.tuning.task_state import Arm, TaskState

RECORD = WorkloadRecord("task", "task", 1, "family", (1,))
SCOPE = Scope("task", "cpu", "here", 1)


@pytest.fixture
def winner(tmp_path):
    """Each trial has a first reading and the final rounds. Its name begins with its space's."""

    def find(**readings):
        def compare(task, candidates, seconds):
            rounds = [readings[candidate.trace][1] for candidate in candidates]
            return [Outcome(i, "ok" if x else "wrong", timings=x) for i, x in enumerate(rounds)]

        with open_store(tmp_path / "tuner.db", create=True) as store:
            store.add_source(SourceRecord("source", "source", ((RECORD, 1),)))
            where = {"target": SCOPE.target, "device": SCOPE.device, "threads": 1}
            run = store.start_run(sources=["source"], search="tpe", seed=0, versions={}, **where)
            for name, (first, _) in readings.items():
                record = TrialRecord(
                    name.split("_")[0], "1", {"n": name}, "ok", True, trace=name, timings=(first,)
                )
                store.add_trial(run, SCOPE, record)
            search = SimpleNamespace(record=lambda *_: None)
            spaces = dict.fromkeys(name.split("_")[0] for name in readings)
            arms = [Arm(BASELINE, name, "1", search) for name in spaces]
            task = TaskState(None, RECORD, 1, SCOPE, arms)
            task.is_large = True
            task.catch_up(store, run)
            measurer = SimpleNamespace(unit="seconds", compare=compare)
            Rebenchmark(store, run, measurer, [task], None).run(math.inf, lambda _: None)
            return store.best(SCOPE).record.trace

    return find


def test_the_fastest_when_interleaved_wins_whatever_it_read_alone(winner):
    assert winner(baseline=(9, None), lucky=(1, (3, 3, 3)), steady=(1.2, (2, 2, 2))) == "steady"


def test_a_first_guess_that_was_read_at_a_slow_moment_still_wins(winner):
    later = {f"tuned_{n}": (1 + n / 100, (3, 3, 3)) for n in range(9)}
    assert winner(baseline=(9, None), tuned_guess=(1.6, (2, 2, 2)), **later) == "tuned_guess"


def test_untuned_code_that_was_disturbed_when_first_read_still_wins(winner):
    assert winner(baseline=(2.5, (1, 1, 1)), tuned=(1, (2, 2, 2))) == "baseline"


def test_a_winner_by_pairs_is_never_reported_as_slower_than_the_untuned_code(winner):
    assert winner(baseline=(1, (2, 4, 9)), tuned=(1, (1, 8, 8))) == "baseline"


def test_a_fast_trial_that_fails_gives_way_to_the_next(winner):
    assert winner(baseline=(9, (9, 9, 9)), racy=(1, ())) == "baseline"


@pytest.mark.parametrize(("end", "compared"), [(math.inf, [3, 2, 1]), (0, [3])])
def test_after_the_end_only_the_heaviest_task_is_compared(end, compared, monkeypatch):
    tasks = [
        TaskState(None, RECORD, n, SCOPE, [], stored=2, best=1, is_changed=True) for n in (1, 3, 2)
    ]
    seen = []
    monkeypatch.setattr(Rebenchmark, "_top_k", lambda *_: [])
    monkeypatch.setattr(Rebenchmark, "_compare", lambda _, task, _s: seen.append(task.occurrences))
    Rebenchmark(None, 1, None, tasks, None).run(end, lambda _: None)
    assert seen == compared
