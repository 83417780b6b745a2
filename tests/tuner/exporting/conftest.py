import pytest
from tvm import s_tir

from db import open_store
from db.records import Scope, StoredTrial, TrialRecord
from search_spaces.traces import dump_trace
from tuner.exporting.job import Job
from tuner.measure.devices import device_name
from tuner.schedules.targets import open_target
from tuner.system.compiler import find_compiler
from tuner.workloads.loading import load_workload


def _record(task, schedule, status="ok", seconds=1e-3, **fields):
    sch = s_tir.Schedule(task.func, seed=1)
    schedule(sch)
    usual = {"space": "by_hand", "space_version": "1", "params": {"seconds": seconds}}
    usual["trace"] = dump_trace(sch.trace)
    return TrialRecord(
        status=status,
        checked=True,
        timings=(seconds,),
        **usual | fields,
    )


@pytest.fixture(scope="session")
def packed_matmul():
    """Schedules a matmul whose second operand is packed into padded panels."""

    def schedule(sch):
        matmul = sch.get_sblock("stage0")
        sch.cache_read(matmul, 1, "global")
        sch.transform_layout(matmul, ("read", 1), lambda k, j: (j // 16, k, j % 16), pad_value=0.0)
        sch.get_consumers(matmul)
        i, j, k = sch.get_loops(matmul)
        j_outer, j_inner = sch.split(j, [None, 8])
        sch.reorder(i, j_outer, k, j_inner)
        sch.parallel(i)
        sch.vectorize(j_inner)
        sch.decompose_reduction(matmul, k)

    return schedule


@pytest.fixture(scope="session")
def make_job():
    """A job with one schedule function for each task of a workload."""

    def make(workload, *schedules, target=None, threads=1, **fields):
        loaded = workload if hasattr(workload, "graph") else load_workload(workload, {})
        hardware = open_target(target, threads)
        trials = tuple(
            StoredTrial(
                1,
                Scope(each.record.workload_id, hardware.key, "here", threads),
                _record(each.task, schedule),
                1e-3,
            )
            for each, schedule in zip(loaded.tasks, schedules, strict=True)
        )
        return Job(loaded, hardware, trials, compiler=find_compiler(None, None), **fields)

    return make


@pytest.fixture
def store_trial(tmp_path, monkeypatch):
    """Adds a trial of a workload's first task to the default database, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TUNER_DB", raising=False)

    def add(workload, schedule=lambda sch: None, *, target=None, device=None, threads=1, **fields):
        loaded, hardware = load_workload(workload, {}), open_target(target, threads)
        first = loaded.tasks[0]
        where = {
            "target": hardware.key,
            "device": device or device_name(None, hardware),
            "threads": threads,
        }
        with open_store(None, create=True) as store:
            store.add_source(loaded.source)
            run = store.start_run(
                sources=[loaded.source.key], search="random", seed=1, versions={}, **where
            )
            scope = Scope(first.record.workload_id, **where)
            return store.add_trial(run, scope, _record(first.task, schedule, **fields))

    return add
