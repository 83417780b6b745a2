import time
from pathlib import Path

import pytest
from tvm import te, topi

from search_spaces.task import Task
from tuner.schedules.outcomes import Point
from tuner.schedules.spaces import SpaceChoice
from tuner.system import machine_lock

SPACES = Path(__file__).with_name("sample_spaces.py")


@pytest.fixture(autouse=True)
def own_locks(tmp_path, monkeypatch):
    """Tests that hang a kernel on purpose should not hold up other tuners on this machine."""
    for name in ("GATE", "CORES"):
        (tmp_path / name).touch()
        monkeypatch.setattr(machine_lock, name, str(tmp_path / name))


@pytest.fixture
def skip_time(monkeypatch):
    """Moves the monotonic clock on by some seconds, without waiting for them."""
    skipped, monotonic = [], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(skipped))
    monkeypatch.setattr(machine_lock, "PATIENCE_SECONDS", float("inf"))
    return skipped.append


@pytest.fixture(scope="session")
def task():
    a, b = te.placeholder((48, 32), name="a"), te.placeholder((32, 40), name="b")
    return Task.of(te.create_prim_func([a, b, topi.matmul(a, b)]), constants=[1])


@pytest.fixture(scope="session")
def tiled():
    return lambda tile, **more: Point(SpaceChoice("Tiled", SPACES), {"tile": tile, **more})


@pytest.fixture(scope="session")
def faulty():
    return lambda fault, **more: Point(SpaceChoice("Faulty", SPACES), {"fault": fault, **more})
