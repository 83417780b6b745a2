"""A lock among the tuners on one machine: all may build at once, but one times alone."""

import contextlib
import fcntl
import functools
import logging
import os
import re
import time
from collections.abc import Iterator

import psutil

from search_spaces.cpu.cpuinfo import read_local
from tuner.system.limits import Stop

log = logging.getLogger("tuner")

# Advisory locks on files that every user can open: they leave nothing behind, and end with their
# holder. Whoever waits for the cores holds the gate, so that no one can keep overtaking it.
GATE, CORES = "/dev/urandom", "/dev/zero"
#: After this long a holder that we cannot see is taken to be suspended, and we go on.
PATIENCE_SECONDS = 120.0
_SECONDS_BETWEEN_LOOKS = 0.5
_SILENT_SECONDS = 5.0
_stuck = False
_suspended: set[int] = set()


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
    started = time.monotonic()
    next_look = 0.0 if _suspended else _SECONDS_BETWEEN_LOOKS
    while True:
        stop.check()
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            waited = time.monotonic() - started
            if _stuck or waited > PATIENCE_SECONDS:
                _stuck = True
                return
            if waited >= next_look:
                next_look = waited + _SECONDS_BETWEEN_LOOKS
                if not _is_worth_waiting(descriptor, waited):
                    return
            time.sleep(0.002)
        except OSError:
            return  # a system without such locks
        else:
            # Closing alone would leave it with any process that the user's program has forked.
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            _stuck = _stuck and path != CORES
            return


def _is_worth_waiting(descriptor: int, waited: float) -> bool:
    """False if only suspended processes hold the lock. It says once what is going on."""
    holders = _holders(descriptor)
    if holders and all(map(_is_suspended, holders)):
        for pid in holders - _suspended:
            log.warning("process %d holds the timing lock but is suspended; going on without", pid)
        _suspended.update(holders)
        return False
    others = holders - {os.getpid()}
    if waited > _SILENT_SECONDS and (others or not holders):
        _announce_wait(min(others, default=None))
    return True


@functools.cache
def _announce_wait(pid: int | None) -> None:
    which = "" if pid is None else f" (process {pid})"
    log.warning("waiting for another tuner%s, since only one may time kernels at once", which)


def _holders(descriptor: int) -> set[int]:
    """The processes that hold the lock, as far as Linux shows them to us."""
    file = os.fstat(descriptor)
    name = f"{os.major(file.st_dev):02x}:{os.minor(file.st_dev):02x}:{file.st_ino}"
    pattern = rf"^\d+: FLOCK +\w+ +\w+ +(\d+) {name} "
    return set(map(int, re.findall(pattern, read_local("/proc/locks"), re.MULTILINE)))


def _is_suspended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False
