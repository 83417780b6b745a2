"""Builds on a real Dask cluster, whose scheduler and workers are processes on loopback."""

import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tuner.errors import InputError
from tuner.measure.measurer import open_measurer
from tuner.measure.remote.cluster import open_cluster_pool
from tuner.schedules.outcomes import Point
from tuner.schedules.spaces import BASELINE
from tuner.system.faults import Fault
from tuner.system.limits import Limits, Stop

distributed = pytest.importorskip("distributed")
PID = "__import__('os').getpid()"


def local_cluster(workers):
    return distributed.LocalCluster(
        n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )


def dask_worker_of(cluster, pid):
    pids = {nanny.pid for nanny in cluster.workers.values()}
    return next((each for each in psutil.Process(pid).parents() if each.pid in pids), None)


def test_a_cluster_builds_and_loses_a_worker_and_then_all(measure, tiled, tmp_path, until, caplog):
    with local_cluster(2) as cluster:
        options = {"target": None, "devices": [], "threads": 1, "seed": 0}
        with open_measurer(**options, cluster=cluster.scheduler_address) as measurer:
            pool, marker = measurer._pool, tmp_path / "pid"
            assert dask_worker_of(cluster, pool.call(60, Stop(), eval, PID))
            outcomes = measure(measurer, Point(BASELINE, {}), tiled(8, pack=True))
            assert [each.status for each in outcomes] == ["ok", "ok"]
            with pytest.raises(Fault, match="did not end within"):
                pool.call(0.2, Stop(), eval, "__import__('time').sleep(600)")

            first_time_hangs = (
                f"import os, time\nif not os.path.islink('{marker}'):\n"
                f" os.symlink(str(os.getpid()), '{marker}'); time.sleep(600)"
            )
            with ThreadPoolExecutor(1) as thread:
                step = thread.submit(pool.call, 300, Stop(), exec, first_time_hangs)
                until(marker.is_symlink)
                dask_worker_of(cluster, int(marker.readlink().name)).kill()
                assert step.result() is None
            assert "Building here" not in caplog.text

            cluster.close()
            assert [each.status for each in measure(measurer, tiled(4))] == ["ok"]
            assert "Building here until the cluster" in caplog.text


def test_a_cluster_without_workers_is_not_waited_for_for_ever(caplog):
    with local_cluster(0) as cluster, pytest.raises(InputError, match="has no worker"):
        open_cluster_pool(cluster.scheduler_address, Limits(patience=0.5))
    assert "for a worker at" in caplog.text


def test_bad_addresses_and_a_missing_extra_are_named(unused_port, monkeypatch):
    monkeypatch.setattr("tuner.measure.remote.cluster.CONNECT_SECONDS", 0.5)
    with pytest.raises(InputError, match="write tcp://HOST:8786"):
        open_cluster_pool("http://")
    with pytest.raises(InputError, match=r"tcp://me:\*\*\*@"):
        open_cluster_pool(f"tcp://me:secret@127.0.0.1:{unused_port}")
    with pytest.raises(InputError, match="no Dask scheduler answers"):
        open_cluster_pool(f"tcp://127.0.0.1:{unused_port}")
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match=r"pip install '\.\[cluster\]'"):
        open_cluster_pool(f"tcp://127.0.0.1:{unused_port}")
