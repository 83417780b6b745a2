import time

import pytest

from tuner.system import machine_lock
from tuner.system.faults import Abandoned
from tuner.system.limits import Stop


def gets_the_lock(exclusive):
    try:
        with machine_lock.hold(Stop(time.monotonic() + 0.3), exclusive=exclusive):
            return True
    except Abandoned:
        return False


@pytest.mark.parametrize("holder_times", [False, True])
@pytest.mark.parametrize("asker_times", [False, True])
def test_only_builds_go_together(holder_times, asker_times):
    with machine_lock.hold(Stop(), exclusive=holder_times):
        assert gets_the_lock(asker_times) == (not holder_times and not asker_times)
    assert gets_the_lock(asker_times)


def test_a_suspended_holder_does_not_block_for_ever(monkeypatch):
    monkeypatch.setattr(machine_lock, "PATIENCE_SECONDS", 0.01)
    with machine_lock.hold(Stop(), exclusive=True), machine_lock.hold(Stop(), exclusive=True):
        pass
    monkeypatch.setattr(machine_lock, "PATIENCE_SECONDS", 120)
    with machine_lock.hold(Stop(), exclusive=True):
        assert not gets_the_lock(exclusive=True)
