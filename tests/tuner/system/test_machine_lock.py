import time

import pytest

from tuner.system import machine_lock
from tuner.system.faults import Abandoned
from tuner.system.limits import Stop


def gets_a_turn(alone):
    try:
        with machine_lock.turn(Stop(time.monotonic() + 0.3), alone=alone):
            return True
    except Abandoned:
        return False


@pytest.mark.parametrize("holder_times", [False, True])
@pytest.mark.parametrize("asker_times", [False, True])
def test_only_builds_go_together(holder_times, asker_times):
    with machine_lock.turn(Stop(), alone=holder_times):
        assert gets_a_turn(asker_times) == (not holder_times and not asker_times)
    assert gets_a_turn(asker_times)


def test_a_suspended_holder_does_not_block_for_ever(monkeypatch):
    monkeypatch.setattr(machine_lock, "PATIENCE_SECONDS", 0.01)
    with machine_lock.turn(Stop(), alone=True), machine_lock.turn(Stop(), alone=True):
        pass
    monkeypatch.setattr(machine_lock, "PATIENCE_SECONDS", 120)
    with machine_lock.turn(Stop(), alone=True):
        assert not gets_a_turn(alone=True)
