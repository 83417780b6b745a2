import dataclasses

import pytest

from db import DatabaseError, open_store
from db.records import Scope, SourceRecord, TrialRecord, WorkloadRecord
from tuner.database import Merged, open_database
from tuner.errors import InputError
from tuner.schedules.targets import target_key
from tuner.system.machine import local_device_name
from tuner.workloads.source import identify

SPEC = "matmul:m=64,n=64,k=64"
HEAD = "matmul:m=1,n=10,k=64"


@pytest.fixture
def model(tmp_path):
    (tmp_path / "net.onnx").write_bytes(b"only hashed, never parsed")
    return tmp_path / "net.onnx"


@pytest.fixture
def database(tmp_path, model):
    """A spec tuned here and on a board, and a model that shares its task. Times are 1, 2, 3, 4."""
    shared = WorkloadRecord("shared", "dense 64", 1000, "matmul", ())
    head = WorkloadRecord("head", HEAD, 10, "matmul", ())
    spec, net = identify(SPEC, {}), identify(model, {"batch": 1})
    here = (target_key("skylake"), local_device_name(), 1)
    plan = [
        (spec, Scope("shared", *here)),
        (spec, Scope("shared", "aarch64 cortex-a76", "Pi5", 4)),
        (spec, Scope("shared", "aarch64 cortex-a76", "Pi5 overclocked", 4)),
        (net, Scope("head", *here)),
    ]
    with open_store(tmp_path / "results.db", create=True) as store:
        store.add_source(SourceRecord(spec.key, spec.name, ((shared, 1),)))
        store.add_source(SourceRecord(net.key, net.name, ((shared, 2), (head, 1))))
        for seconds, (source, scope) in enumerate(plan, 1):
            hardware = {"target": scope.target, "device": scope.device, "threads": scope.threads}
            run = store.start_run(
                sources=[source.key], search="guided", seed=0, versions={}, **hardware
            )
            store.add_trial(run, scope, TrialRecord("s", "1", {}, "ok", True, timings=(seconds,)))
        store.add_trial(run, scope, TrialRecord("s", "1", {"a": 1}, "crash", False, error="boom"))
    with open_database(tmp_path / "results.db") as opened:
        yield opened


def times(rows):
    return sorted(row.seconds for row in rows)


def test_a_workload_is_found_however_it_is_spelled(database, model):
    assert times(database.best()) == [1, 2, 3, 4]
    assert times(database.best("MatMul: k=64, m=64, n=64")) == [1, 2, 3]
    renamed = model.rename(model.with_name("other.onnx"))
    assert times(database.best(renamed, dims={"batch": 1}, threads=1)) == [1, 4]
    assert database.best(renamed, dims={"batch": 2}) == database.best("matmul:m=1,n=1,k=1") == []
    assert [run.run_id for run in database.runs(SPEC)] == [1, 2, 3]


def test_one_task_is_found_by_its_label_or_id(database):
    assert times(database.best("dense 64")) == times(database.best("shared")) == [1, 2, 3]
    assert [row.status for row in database.trials(HEAD)] == ["ok", "crash"]
    assert [row.error for row in database.failures()] == ["boom"]


def test_targets_and_devices_are_resolved(database):
    assert times(database.best(target="skylake")) == times(database.best(device="local")) == [1, 4]
    assert times(database.best(target="aarch64 cortex-a76")) == [2, 3]
    assert times(database.best(device="Pi5")) == [2]
    assert times(database.best(device="OVERCLOCKED")) == [3]
    assert database.best(device="no such board") == []


@pytest.mark.parametrize(
    "filters",
    [
        {"workload": "matmul:m=0"},
        {"workload": "missing.onnx"},
        {"target": "skylak"},
        {"device": "rpc://127.0.0.1:9090"},
        {"device": " "},
        {"threads": 0},
        {"threads": 2**70},
        {"dims": {"batch": 1}},
    ],
)
def test_a_bad_filter_is_refused(database, filters):
    with pytest.raises(InputError):
        database.best(**filters)


@pytest.mark.parametrize("view", ["best_schedules", "trial_log"])
def test_rows_are_frozen_and_named_as_the_views_are(database, view):
    row, from_sql = database.best()[0], database.sql(f"SELECT * FROM {view}")[0]
    assert tuple(dataclasses.asdict(row)) == from_sql._fields
    for frozen in (row, from_sql):
        with pytest.raises(AttributeError):
            frozen.seconds = 0
    assert database.sql(f"SELECT min(seconds), 2 AS two FROM {view}") == [(1, 2)]


def test_merging_into_a_new_database(database, tmp_path):
    with pytest.raises(DatabaseError, match="no database at"):
        open_database(tmp_path / "new.db")
    with open_database(tmp_path / "new.db", create=True) as new:
        assert new.merge(tmp_path / "results.db") == Merged(runs=4, trials=5, comparisons=0)
        assert new.merge(database) == Merged(0, 0, 0)
        assert new.best() == database.best()
