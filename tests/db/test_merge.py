from dataclasses import replace

import pytest

from db import listings, merge, open_store
from db.merge import Merged


def pull(ours, theirs):
    return merge.merge(ours.store.backend, theirs.store.backend)


def everything(store):
    """All that a user can see, without the ids that are local to a database."""
    backend, everywhere = store.backend, listings.Filter()

    def described(row):
        return repr((replace(row, trial_id=0, run_id=0), store.trial(row.trial_id).record))

    with backend.query("SELECT * FROM workload_tasks ORDER BY position") as tasks:
        return {
            "tasks": list(tasks.rows),
            "trials": sorted(map(described, listings.trial_log(backend, everywhere))),
            "best": sorted(map(described, listings.best(backend, everywhere))),
            "runs": sorted(
                repr(replace(r, run_id=0)) for r in listings.run_log(backend, everywhere)
            ),
        }


@pytest.fixture
def pair(new_location, tuning_at):
    return tuning_at(new_location("sqlite")), tuning_at(new_location("sqlite"))


@pytest.mark.parametrize("destination", ["sqlite", "postgres"])
def test_a_merge_copies_everything_once(tuning, destination, new_location, monkeypatch):
    monkeypatch.setattr(merge, "BATCH", 2)
    tuning.add(9.0, space="baseline")
    lucky, steady = tuning.add(1.0, 1.1), tuning.add(2.0, variant_args={"tile": 4})
    tuning.add(status="crash", error="SIGSEGV", trace=None)
    tuning.add(700, unit="cycles", scope=replace(tuning.scope, device="sim"))
    tuning.compare((lucky, 3.0), (steady, 2.5))
    assert tuning.claim(tile=99)
    original = everything(tuning.store)
    with open_store(new_location(destination), create=True) as copy:
        assert merge.merge(copy.backend, tuning.store.backend) == Merged(1, 5, 1)
        for ours, theirs in [(copy, tuning.store), (tuning.store, copy), (copy, copy)]:
            assert merge.merge(ours.backend, theirs.backend) == Merged(0, 0, 0)
            assert everything(ours) == original
        assert not copy.claim(1, tuning.scope, "tiles", "1", lucky.record.params)
        assert copy.claim(1, tuning.scope, "tiles", "1", {"tile": 99})
        tuning.store.mark_failed(steady.id, "wrong", "differs")
        tuning.store.finish_run(tuning.run, "done")
        later = everything(tuning.store)
        for ours, theirs in [(tuning.store, copy), (copy, tuning.store)]:
            merge.merge(ours.backend, theirs.backend)
            assert everything(ours) == later


def test_a_merge_keeps_what_was_predicted(tuning, new_location):
    tuning.add(1.0), tuning.add(2.0, predicted=2.5)
    with open_store(new_location("sqlite"), create=True) as copy:
        merge.merge(copy.backend, tuning.store.backend)
        assert list(copy.predictions(tuning.scope).values()) == [2.5]


def test_a_later_but_slower_winner_does_not_unseat_one_that_it_never_met(pair):
    team, laptop = pair
    team.compare((team.add(1.0), 1.0), (team.add(2.0), 2.0))
    laptop.compare((laptop.add(3.0), 3.0), (laptop.add(0.1), 4.0))
    laptop.add(2.9)
    pull(team, laptop)
    pull(laptop, team)
    assert team.best().cost == 1.0
    assert everything(team.store) == everything(laptop.store)


def test_a_winner_that_was_beaten_elsewhere_gives_way(pair):
    team, laptop = pair
    team.compare((team.add(1.0), 1.0))
    pull(laptop, team)
    challenger = laptop.add(5.0, params={"tile": "new"})
    laptop.compare((laptop.best(), 6.0), (challenger, 5.0))
    laptop.compare((challenger, 7.0))
    for ours, theirs in [(laptop, team), (team, laptop)]:
        pull(ours, theirs)
        assert ours.best().record.params == {"tile": "new"}
    assert everything(team.store) == everything(laptop.store)


def test_an_interrupted_merge_is_completed_by_repeating_it(pair, new_location, monkeypatch):
    theirs, _ = pair
    theirs.compare(*[(theirs.add(t), 9 - t) for t in (1.0, 2.0, 3.0)])
    monkeypatch.setattr(merge, "BATCH", 2)
    with open_store(new_location("sqlite"), create=True) as ours:
        write, allowed, interruptions = ours.backend.write, 0, 0

        def write_until_interrupted(work):
            nonlocal allowed
            if (allowed := allowed - 1) < 0:
                raise KeyboardInterrupt
            return write(work)

        monkeypatch.setattr(ours.backend, "write", write_until_interrupted)
        while True:
            allowed = interruptions
            try:
                merge.merge(ours.backend, theirs.store.backend)
                break
            except KeyboardInterrupt:
                interruptions += 1
        assert interruptions > 5
        assert everything(ours) == everything(theirs.store)
