"""How long a step may take, and when all work ends."""

import math
import os
import threading
import time
from dataclasses import dataclass, field

from tuner.errors import InputError
from tuner.system.faults import Abandoned


def _patience() -> float:
    text = os.environ.get("TUNER_WAIT", "").strip() or "60"
    if not text.isdecimal() or int(text) < 1:
        raise InputError(f"TUNER_WAIT is {text!r}; set it to a number of seconds, such as 300")
    return int(text)


@dataclass(frozen=True)
class Limits:
    """The seconds after which a step counts as hung, without any wait for a worker or a lock."""

    schedule: float = 15.0
    build: float = 30.0
    least_run: float = 5.0
    #: Well below what an untuned loop nest reaches, even when every load misses the cache.
    operations_per_second: float = 2e7
    #: How long a busy or absent device, or a cluster, is waited for.
    patience: float = field(default_factory=_patience)
    #: How long a server may be silent in mid-session. It answers even while a kernel runs.
    silence: float = 15.0

    def run(self, operations: int, best: float | None) -> float:
        """For one call of a kernel, given the seconds that the best one so far takes."""
        untuned = 2 * self.least_run + operations / self.operations_per_second
        return untuned if best is None else self.least_run + 20 * best

    def timing(self, first: float) -> float:
        """For one step of timing a kernel whose checked call took `first` seconds."""
        return self.least_run + 10 * first

    def reference(self, operations: int) -> float:
        return self.build + 10 * self.run(operations, None)


class Stop:
    """A signal that ends one call's work, at its deadline (of `time.monotonic`) or when set."""

    def __init__(self, deadline: float | None = None) -> None:
        self._deadline = math.inf if deadline is None else deadline
        self._event = threading.Event()

    def set(self) -> None:
        self._event.set()

    def check(self) -> None:
        if self._event.is_set() or time.monotonic() >= self._deadline:
            raise Abandoned
