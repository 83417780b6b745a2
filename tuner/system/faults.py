"""The ways in which a step of measuring ends without a result."""

from collections.abc import Callable
from typing import TypeVar

from db.records import Status
from tuner.errors import TunerError

T = TypeVar("T")
MAX_TEXT = 400


class Fault(Exception):
    """The candidate's own failure, which becomes its outcome."""

    def __init__(self, status: Status, text: str, rejected: bool = False) -> None:
        text = " ".join(text.split())
        if len(text) > MAX_TEXT:
            text = f"{text[: MAX_TEXT - 105]} ... {text[-100:]}"
        super().__init__(status, text, rejected)
        self.status: Status = status
        self.text, self.rejected = text, rejected

    def __str__(self) -> str:
        return self.text

    def during(self, step: str) -> "Fault":
        return Fault(self.status, f"{step}: {self.text}", self.rejected)


class Abandoned(Exception):
    """The end of work whose caller is out of time or has left. It says nothing of a candidate."""


class DeviceLost(TunerError):
    """The loss of a device through no fault of the candidate, which another device may take."""


class Reconnecting(Exception):
    """A device's return of its work. It can take more once its `preload` has returned."""


def retry_on_crash(attempt: Callable[[], T]) -> T:
    """A worker may die of an earlier candidate's damage, or be killed, so one crash is no proof."""
    try:
        return attempt()
    except Fault as fault:
        if fault.status != "crash":
            raise
    return attempt()
