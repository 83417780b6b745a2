"""Turns any exception of a worker, TVM's included, into a Fault of one line."""

import traceback
from pathlib import Path

from db.records import Status
from search_spaces.errors import SpaceError, tvm_reason
from tuner.errors import TunerError
from tuner.system.faults import Fault


def as_fault(error: Exception, status: Status, file: Path | None = None) -> Fault:
    """`file` is the user's, whose line the text should name."""
    if isinstance(error, Fault):
        return error
    text = tvm_reason(error)
    if isinstance(error, MemoryError):
        text = f"ran out of memory: {text}"
    elif not isinstance(error, SpaceError | TunerError) and text != type(error).__name__:
        text = f"{type(error).__name__}: {text}"
    frames = traceback.extract_tb(error.__traceback__)
    if file and (own := [f for f in frames if f.filename == str(file.resolve())]):
        text = f"{file.name}, line {own[-1].lineno}: {text}"
    return Fault(status, text)
