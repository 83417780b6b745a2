"""The contract that both engines keep."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from db import DatabaseError, listings, open_store
from db.listings import Filter
from db.records import SourceRecord, TrialRecord


def test_a_trial_is_committed_whole(tuning):
    record = TrialRecord(
        space="tiles",
        space_version="1",
        params={"z": 1, "a": True, "m": 0.5, "order": "nk"},
        status="ok",
        checked=True,
        variant="winograd",
        variant_version=2,
        variant_args={"tile": [4, 4]},
        trace='[["Split"]]',
        timings=(3e-9, 1e-9, 2e-9),
    )
    added = tuning.store.add_trial(tuning.run, tuning.scope, record)
    assert (added.record, added.scope, added.cost) == (record, tuning.scope, 2e-9)
    with open_store(tuning.location, create=False) as other:
        assert other.trial(added.id) == added
        assert list(other.trial(added.id).record.params) == ["z", "a", "m", "order"]
        with pytest.raises(DatabaseError, match="no trial 99"):
            other.trial(99)


def test_trials_are_of_one_version_of_one_space(tuning):
    first, second = tuning.add(2.0), tuning.add(status="crash", error="SIGSEGV")
    old = tuning.add(1.0, space_version="0")
    tuning.add(3.0, space="other")
    assert tuning.stored(traces=True) == [first, second]
    assert [(t.id, t.record.trace) for t in tuning.stored(after_id=first.id)] == [(second.id, None)]
    assert tuning.best() == old


def test_a_result_is_never_served_for_another_scope(tuning):
    mine = tuning.add(2.0)
    changes = [{"workload_id": "mm32"}, {"target": "aarch64"}, {"device": "pi"}, {"threads": 2}]
    others = [replace(tuning.scope, **change) for change in changes]
    for scope in others:
        assert tuning.store.best(scope) is None
        assert tuning.store.fastest(scope, 5) == tuning.store.trials(scope, "tiles", "1") == []
        assert tuning.store.claim(tuning.run, scope, "tiles", "1", mine.record.params)
        assert scope not in tuning.store.scopes(["mm64", "mm32"])
        theirs = tuning.add(1.0, scope=scope)
        assert (tuning.best(), tuning.store.best(scope)) == (mine, theirs)
    assert tuning.store.scopes(["mm64"]) == [tuning.scope, *others[1:]]
    with pytest.raises(ValueError, match="not all of"):
        tuning.compare((mine, 2.0), (theirs, 1.0))


def test_only_a_checked_and_correct_trial_can_win(tuning):
    tuning.add(0.1, status="wrong")
    imported = tuning.add(0.2, checked=False)
    assert tuning.best() is None
    slow, fast, winograd = tuning.add(3.0), tuning.add(2.0), tuning.add(1.0, variant="winograd")
    assert tuning.best() == winograd
    assert tuning.store.fastest(tuning.scope, 2) == [winograd, fast]
    assert tuning.store.fastest(tuning.scope, 9, exclude_variants=["winograd"]) == [fast, slow]
    tuning.compare((imported, 0.2), (fast, 2.0))
    assert tuning.best().id == fast.id


def test_the_winner_of_the_latest_comparison_beats_the_smallest_number(tuning):
    lucky, steady = tuning.add(1.0), tuning.add(2.0)
    tuning.compare((lucky, 3.0), (steady, 2.5))
    newcomer = tuning.add(2.1)
    best = tuning.best()
    assert (best.id, best.cost, best.record.timings) == (steady.id, 2.5, (2.5, 2.5, 2.5))
    assert tuning.sql("SELECT trial_id, seconds FROM best_schedules") == [(steady.id, 2.5)]
    tuning.compare((steady, 9.0), (newcomer, 8.0))
    assert tuning.best().id == newcomer.id
    assert tuning.sql("SELECT count(*) FROM timings") == [(3 + 4 * 3,)]


def test_a_clearly_faster_trial_wins_though_its_run_ended_before_a_comparison(tuning):
    tuning.compare((tuning.add(46.0, space="baseline"), 46.0))
    direct, winograd = tuning.add(1.1), tuning.add(1.0, variant="winograd")
    assert tuning.best() == winograd
    assert tuning.store.best(tuning.scope, exclude_variants=["winograd"]) == direct
    timings = {direct.id: [1.2], (slower := tuning.add(1.5)).id: [1.4]}
    tuning.store.add_comparison(tuning.run, tuning.scope, timings, direct.id, sets_best=False)
    tuning.add(9.0)
    assert tuning.best() == winograd
    tuning.store.mark_failed(direct.id, "wrong", "differs")
    assert tuning.store.best(tuning.scope, exclude_variants=["winograd"]).id == slower.id


def test_removing_failed_trials_frees_their_points_and_keeps_the_rest(tuning):
    alone, first, second, third = (tuning.add(t) for t in (0.5, 1.0, 2.0, 3.0))
    tuning.compare((alone, 0.5))
    tuning.compare((first, 1.0), (third, 2.0), (second, 3.0))
    for each in (alone, first):
        tuning.store.mark_failed(each.id, "crash", "killed")
    other = tuning.add(status="crash", space="other")
    assert not tuning.claim(tile=1)
    freed = tuning.store.remove_failed(tuning.scope, "tiles", "1")
    assert sorted(each["tile"] for each in freed) == [1, 2] and tuning.claim(tile=1)
    left = tuning.sql("SELECT trial_id FROM trial_log ORDER BY trial_id")
    assert left == [(second.id,), (third.id,), (other.id,)]
    assert tuning.sql("SELECT winner_id FROM comparisons") == [(third.id,)]
    assert tuning.best().id == third.id


def test_a_winner_that_fails_later_gives_way_to_the_runner_up(tuning):
    first, second, third, uncompared = (tuning.add(t) for t in (1.0, 3.0, 2.0, 0.5))
    tuning.compare((first, 1.0), (second, 2.0), (third, 3.0))
    for loser, heir in [(first, second), (second, third), (third, uncompared)]:
        tuning.store.mark_failed(loser.id, "wrong", "differs")
        assert tuning.best().id == heir.id
    failed = tuning.store.trial(first.id)
    assert (failed.record.status, failed.record.error, failed.cost) == ("wrong", "differs", None)
    tuning.store.mark_failed(uncompared.id, "crash", None)
    assert tuning.best() is None


def test_similar_winners_share_family_target_and_space(tuning):
    winner = tuning.add(1.0, scope=replace(tuning.scope, workload_id="mm32", device="other"))
    tuning.add(2.0, scope=winner.scope)
    tuning.add(1.0, scope=replace(tuning.scope, target="aarch64"))
    tuning.add(1.0, space_version="0")
    find, target = tuning.store.similar_winners, tuning.scope.target
    assert find("matmul", target, "tiles", "1", limit=5) == [(tuning.other_task, winner)]
    assert find("conv", target, "tiles", "1", limit=5) == []


def test_the_views_show_seconds_or_cycles_and_the_speedup(tuning):
    tuning.add(0.004, space="baseline")
    tuning.add(0.001)
    tuning.add(0.0001, status="wrong", error="differs")
    tuning.add(5000, unit="cycles", scope=replace(tuning.scope, device="sim"))
    columns = "workload, status, seconds, cycles, gflops, speedup, error, run_id"
    rows = [
        ("matmul 64", "ok", 0.004, None, 0.5, 1.0, None, tuning.run),
        ("matmul 64", "ok", 0.001, None, 2.0, 4.0, None, tuning.run),
        ("matmul 64", "wrong", None, None, None, None, "differs", tuning.run),
        ("matmul 64", "ok", None, 5000, None, None, None, tuning.run),
    ]
    assert tuning.sql(f"SELECT {columns} FROM trial_log ORDER BY trial_id") == rows
    assert tuning.sql(f"SELECT {columns} FROM best_schedules ORDER BY trial_id") == rows[1::2]


def test_a_source_keeps_its_latest_tasks_in_order(tuning):
    query = "SELECT source, workload_id, occurrences FROM workload_tasks ORDER BY position"
    assert tuning.sql(query) == [("net.onnx", "mm64", 3), ("net.onnx", "mm32", 1)]
    tuning.store.add_source(SourceRecord("net", "v2.onnx", ((tuning.other_task, 2),) * 2))
    assert tuning.sql(query) == [("v2.onnx", "mm32", 4)]


def test_listings_filter_and_count(tuning):
    backend = tuning.store.backend
    good, bad = tuning.add(1.0), tuning.add(status="timeout", error="too slow")
    other = tuning.add(1.0, scope=replace(tuning.scope, workload_id="mm32", threads=2))
    tuning.store.finish_run(tuning.run, "interrupted")
    tuning.start_run()

    def ids(listing, **wanted):
        return [row.trial_id for row in listing(backend, Filter(**wanted))]

    assert ids(listings.trial_log, source_key="net") == [good.id, bad.id, other.id]
    assert ids(listings.failures) == [bad.id]
    assert ids(listings.best, threads=2) == ids(listings.best, workload_ids=["mm32"]) == [other.id]
    for nothing in ({"source_key": "x"}, {"target": "x"}, {"devices": []}, {"workload_ids": ["x"]}):
        assert ids(listings.best, **nothing) == []
        assert list(listings.run_log(backend, Filter(**nothing))) == []
    row, _ = listings.best(backend, Filter())
    assert (row.params, row.checked) == ({"tile": 1}, True)
    assert abs(row.created_at - datetime.now(UTC)) < timedelta(minutes=10)
    first, second = listings.run_log(backend, Filter(workload_ids=["mm32"]))
    assert (first.status, first.trials, first.failures) == ("interrupted", 3, 1)
    assert (first.sources, first.seed, first.versions) == (("net.onnx",), 7, {"tvm": "0.27"})
    assert (second.status, second.trials, second.finished_at) == ("running", 0, None)


def test_any_error_text_can_be_stored_but_no_password(tuning):
    def stored(text):
        return tuning.add(status="crash", error=text).record.error

    assert stored("nul \0 byte \udcff 漢") == "nul \\x00 byte \\udcff 漢"
    assert stored("at postgresql://me:p@ss@h/d password=x") == (
        "at postgresql://me:***@h/d password=***"
    )
    long = stored("first" + "x" * 1_000_000 + "last")
    assert (long[:5], long[-4:], len(long) < 10_000) == ("first", "last", True)


def test_a_refused_write_leaves_nothing_behind(tuning):
    with pytest.raises(ValueError, match="finite"):
        tuning.add(1.0, float("nan"))
    with pytest.raises(DatabaseError, match=r"too large|out of range"):
        tuning.store.start_run(
            sources=[], target="t", device="d", threads=1, search="tpe", seed=2**70, versions={}
        )
    assert tuning.stored() == []


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
def test_a_query_cannot_write(engine, new_location, tuning_at, tmp_path):
    tuning = tuning_at(new_location(engine))
    tuning.add(1.0)
    stray = tmp_path / "stray.db"
    for statement in [
        "DELETE FROM timings",
        "UPDATE timings SET value = 0 RETURNING id",
        "INSERT INTO sources VALUES ('a', 'b')",
        "DROP VIEW trial_log",
        "CREATE TEMP TABLE t (x int)",
        "SELECT 1; DELETE FROM timings",
        "SELECT 1; COMMIT; DELETE FROM timings; COMMIT",
        "WITH gone AS (DELETE FROM timings RETURNING id) SELECT * FROM gone",
        "WITH x AS (SELECT 1) DELETE FROM timings",
        "SELECT * INTO copied FROM timings",
        "SELECT setval('trials_id_seq', 1)",
        "SELECT set_config('transaction_read_only', 'off', false)",
        "PRAGMA journal_mode = DELETE",
        "PRAGMA writable_schema = ON",
        f"ATTACH '{stray}' AS other",
        f"VACUUM INTO '{stray}'",
        "SELEC 1",
        "SELECT '\udcff'",
        "SELECT 1\0; DELETE FROM timings",
        "",
    ]:
        with pytest.raises(DatabaseError, match=r"^the query was refused .*read-only SELECT.*$"):
            tuning.sql(statement)
    assert not stray.exists()
    assert tuning.sql("SELECT value FROM timings") == [(1.0,)]
    assert tuning.sql("-- note\nSELECT ':a', '%s' FROM trial_log WHERE space LIKE 't%';") == [
        (":a", "%s")
    ]
    tile = (
        "params::json ->> 'tile'" if engine == "postgres" else "(SELECT 'x' FROM json_each(params))"
    )
    assert tuning.sql(f"SELECT count({tile}) FROM best_schedules") == [(1,)]
