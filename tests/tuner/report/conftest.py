from dataclasses import replace

import pytest

from db import open_store
from db.records import Scope, SourceRecord, TrialRecord, WorkloadRecord

HOSTILE = (
    '</pre></text><script>alert("x")</script><img src=x onerror=alert(1)> $\\frac{$ \u202e {{7*7}}'
)


def ok(params, cost, space="tiles"):
    return TrialRecord(space, "1", params, "ok", True, timings=(cost,), trace=HOSTILE)


@pytest.fixture(scope="session")
def hostile():
    return HOSTILE


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """A model on a board. Only `tile` decides the time of its task `dense`, whose best is 1 ms."""
    path = tmp_path_factory.mktemp("report") / "stored.db"
    dense = WorkloadRecord("id-dense", "dense", 2_000_000, "matmul", ())
    odd = WorkloadRecord("id-odd", HOSTILE, 10, "other", ())
    broken = WorkloadRecord("id-broken", "broken", 10, "other", ())
    hardware = {"target": "aarch64 cortex-a76", "device": HOSTILE, "threads": 4}
    with open_store(path, create=True) as store:
        store.add_source(SourceRecord("sha256:0", HOSTILE, ((dense, 3), (odd, 1), (broken, 1))))
        run = store.start_run(sources=["sha256:0"], search="tpe", seed=0, versions={}, **hardware)

        def add(task, record):
            store.add_trial(run, Scope(task.workload_id, **hardware), record)

        add(dense, ok({}, 0.05, "baseline"))
        for i in range(40):
            tile = 2 ** (i * 3 % 5)
            params = {"tile": tile, HOSTILE: f"{HOSTILE}{i % 4}", "flag": i % 3 == 0, "x": i / 8}
            add(dense, replace(ok(params, tile * 1e-3 + i * 1e-7), predicted=tile * 1.1e-3))
        for i in range(3):
            error = f"{i + 5} of 1,024 elements are wrong; at [{i}, 2] got -1.5e-0{i + 1}"
            params = {"tile": 32 << i, HOSTILE: "", "flag": True, "x": 0.0}
            add(dense, TrialRecord("tiles", "1", params, "wrong", True, error=error))
        add(odd, ok({HOSTILE: HOSTILE}, 1e-3, HOSTILE))
        add(broken, TrialRecord("tiles", "1", {}, "crash", False, error=HOSTILE))
    return path
