"""A lock among the tuners on one machine: all may build at once, but one times alone."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

from tuner.system.limits import Stop

# Advisory locks on files that every user can open: they leave nothing behind, and end with their
# holder. Whoever waits for the cores holds the gate, so that no one can keep overtaking it.
GATE, CORES = "/dev/urandom", "/dev/zero"
#: After this long the holder is taken to be suspended, and we go on without the lock.
PATIENCE_SECONDS = 120.0
_stuck = False


@contextlib.contextmanager
def hold(stop: Stop, *, exclusive: bool) -> Iterator[None]:
    """Timing holds the lock exclusively, and all other work shares it."""
    with contextlib.ExitStack() as held:
        with contextlib.ExitStack() as gate:
            _lock(gate, GATE, fcntl.LOCK_EX, stop)
            _lock(held, CORES, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH, stop)
        yield


def _lock(held: contextlib.ExitStack, path: str, mode: int, stop: Stop) -> None:
    global _stuck
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return
    held.callback(os.close, descriptor)
    give_up = time.monotonic() + PATIENCE_SECONDS
    while True:
        stop.check()
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            if _stuck or time.monotonic() > give_up:
                _stuck = True
                return
            time.sleep(0.005)
        except OSError:
            return  # a system without such locks
        else:
            # Closing alone would leave it with any process that the user's program has forked.
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            _stuck = _stuck and path != CORES
            return
