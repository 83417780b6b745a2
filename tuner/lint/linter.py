"""Lints a file and writes its repair. The user's code runs in workers, where it may crash."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tuner.errors import InputError, ScheduleError, TunerError
from tuner.lint.comparison import check_file, seconds_to_check
from tuner.lint.findings import FAILS, SCHEDULED, Finding, find_faults
from tuner.lint.fixer import Fix, fix_file
from tuner.lint.recording import Recording, record_file
from tuner.lint.trace_alone import find_in_text, is_scheduled
from tuner.system.faults import Fault
from tuner.system.limits import Stop
from tuner.system.output import check_output, replacing
from tuner.system.paths import expand_home
from tuner.system.workers import Worker
from tuner.workloads.user_code import import_file, read_source

T = TypeVar("T")
# A file that imports TVM's own intrinsics takes half a minute to start.
_SECONDS = 600.0


@dataclass(frozen=True)
class ScheduleFile:
    """A Python file with a schedule. `member` names the module, in a file that has several."""

    path: Path
    member: str | None = None

    @classmethod
    def parse(cls, text: str) -> "ScheduleFile":
        named = re.fullmatch(r"(.+\.py):(\w+)", text, re.IGNORECASE)
        return cls(expand_home(named[1] if named else text), named[2] if named else None)


def lint(file: ScheduleFile) -> list[Finding]:
    with Worker() as worker:
        try:
            return _call(worker, _SECONDS, _lint, file.path, file.member)
        except ScheduleError as error:
            raise InputError(f"{file.path}: {error}; make the file run in Python first") from None


def check_destination(file: ScheduleFile, output: Path) -> None:
    check_output(output, {file.path: "the file that is linted"})


def plan_fix(file: ScheduleFile) -> Fix:
    with Worker() as worker:
        return _call(worker, _SECONDS, fix_file, file.path, file.member)


def write_checked(file: ScheduleFile, text: str, output: Path) -> list[str]:
    """Writes `output` only if it computes the right result. Returns the check's caveats."""
    with replacing(output, ".py") as draft, Worker({"TVM_BIND_THREADS": "0"}) as worker:
        draft.write_text(text, encoding="utf-8")
        try:
            _call(worker, _SECONDS, _see_neighbours, file.path)
            seconds = _call(worker, _SECONDS, seconds_to_check, draft, file.member)
            return _call(worker, seconds, check_file, draft, file.member)
        except (ScheduleError, InputError) as error:
            reason = str(error).replace(str(draft), "the new file")
            raise ScheduleError(f"nothing was written, as the check failed: {reason}") from None


def convert(file: ScheduleFile, output: Path) -> None:
    """Writes a file without a schedule in today's spelling, if it still runs in that."""
    with replacing(output, ".py") as draft, Worker() as worker:
        draft.write_text(_call(worker, _SECONDS, _respelled, file.path), encoding="utf-8")
        _call(worker, _SECONDS, _see_neighbours, file.path)
        _call(worker, _SECONDS, _run_file, draft)


def _lint(path: Path, member: str | None) -> list[Finding]:
    recordings = record_file(path, member)
    source = read_source(path).original.split("\n")
    findings = []
    for recording in recordings:
        found = find_faults(recording, source)
        if recording.failure:
            line, reason = recording.failure
            if not found and is_scheduled(recording.module):
                findings += _without_replay(recording, read_source(path).text)
                continue
            if not found:
                raise InputError(f"{path}, line {line}: {reason}; make the schedule run first")
            found.append(Finding(line, FAILS, f"the schedule stops here: {reason}"))
        findings += found
    return findings


def _without_replay(recording: Recording, text: str) -> list[Finding]:
    assert recording.failure
    line, reason = recording.failure
    details = (
        f"The trace stops here: {reason}",
        "Only its text was checked. For all checks and --fix, give the module before scheduling.",
    )
    note = Finding(line, SCHEDULED, "the module is already scheduled", details)
    return [note, *find_in_text(text, recording.function.__code__.co_firstlineno)]


def _respelled(path: Path) -> str:
    return read_source(path).standalone()


def _run_file(path: Path) -> None:
    import_file(path)


def _see_neighbours(path: Path) -> None:
    """The draft lies in another folder than the files that it may import."""
    sys.path.append(str(path.resolve().parent))


def _call(worker: Worker, seconds: float, function: Callable[..., T], *arguments: Any) -> T:
    try:
        # An error's kind decides the exit status, so it must not become a fault.
        return worker.call(seconds, Stop(), function, *arguments, raises=(TunerError,))
    except Fault as fault:
        raise ScheduleError(str(fault)) from None
