"""`tuner db import`: takes in the records of a stock JSON database, as unchecked trials."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from db import open_store
from db.records import Scope
from tuner.errors import InputError
from tuner.measure.tvm_targets import cpu_target, stored_device
from tuner.metaschedule.stock_files import (
    ReadRecord,
    Skipped,
    check_workload,
    parse_record,
    read_record,
)
from tuner.schedules.stock.conversion import IMPORTED_SPACE
from tuner.schedules.stock.recorder import Recorder, unchecked_trial
from tuner.system.faults import Fault
from tuner.system.limits import Limits, Stop
from tuner.system.paths import expand_home
from tuner.system.workers import Worker, prewarm

T = TypeVar("T")
WORKLOADS, RECORDS = "database_workload.json", "database_tuning_record.json"


@dataclass(frozen=True)
class SkippedLine:
    """A line of a stock database that was not imported, and why."""

    file: str
    line: int
    reason: str


@dataclass(frozen=True)
class ImportResult:
    """The counts of records that `import_database` found.

    `failures` are among the `added`. `known` records were stored already.
    """

    location: str
    added: int
    failures: int
    known: int
    skipped: tuple[SkippedLine, ...]


def import_database(
    folder: str | os.PathLike[str],
    *,
    db: str | os.PathLike[str] | None = None,
    target: str | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> ImportResult:
    """`folder` is a `work_dir` of MetaSchedule. The options are those of `tuner db import`."""
    if "://" in os.fspath(folder):
        # Not quoted, since a URL may hold a password.
        raise InputError("`db import` reads a folder, not a URL; for a database use tuner db merge")
    place = _database_folder(expand_home(folder))
    device_name = stored_device(device, cpu_target(target or "host", threads))
    prewarm()
    skipped: list[SkippedLine] = []
    added = failures = known = 0
    with contextlib.ExitStack() as stack:
        worker = stack.enter_context(Worker())
        workloads = _read_workloads(place, worker, skipped)
        store = stack.enter_context(open_store(None if db is None else os.fspath(db), create=True))
        recorder = Recorder(store, "import")
        stack.callback(recorder.finish, interrupted=True)
        for number, line in _lines(place / RECORDS):
            found = _read_record(worker, line, workloads, target, threads)
            if isinstance(found, Skipped):
                skipped.append(SkippedLine(RECORDS, number, found.reason))
                continue
            record, seconds = found
            ((task, _),) = record.source.tasks
            scope = Scope(task.workload_id, record.target, device_name, record.threads)
            trial = unchecked_trial(IMPORTED_SPACE, record.candidate, seconds)
            is_new = recorder.add(record.source, scope, trial)
            added, known = added + is_new, known + (not is_new)
            failures += is_new and trial.status != "ok"
        recorder.finish()
    if skipped and not added + known:
        first = skipped[0]
        raise InputError(
            f"nothing in {place} can be imported ({first.file}, line {first.line}: {first.reason})"
            "; give a database that MetaSchedule wrote for a CPU"
        )
    return ImportResult(store.location, added, failures, known, tuple(skipped))


def _database_folder(path: Path) -> Path:
    folder = path.parent if path.name in (WORKLOADS, RECORDS) else path
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}; give the work_dir of a MetaSchedule run")
    for name in (WORKLOADS, RECORDS):
        if not (folder / name).is_file():
            raise InputError(f"{folder} has no {name}; give the work_dir of a MetaSchedule run")
    return folder


def _read_workloads(folder: Path, worker: Worker, skipped: list[SkippedLine]) -> list[str | None]:
    """In the order by which records refer to them, with None for one that cannot be read."""
    workloads: list[str | None] = []
    foreign = None
    for number, line in _lines(folder / WORKLOADS):
        fault = _isolated(worker, check_workload, line)
        workloads.append(None if fault else line)
        if fault:
            skipped.append(SkippedLine(WORKLOADS, number, fault.reason))
            foreign = fault.reason if fault.foreign else foreign
    if foreign and not any(workloads):
        raise InputError(f"{folder}: {foreign}; tune its workloads again with `tuner tune`")
    return workloads


def _read_record(
    worker: Worker, line: str, workloads: list[str | None], target: str | None, threads: int | None
) -> tuple[ReadRecord, tuple[float, ...]] | Skipped:
    parsed = parse_record(line)
    if isinstance(parsed, Skipped):
        return parsed
    if not 0 <= parsed.workload < len(workloads) or workloads[parsed.workload] is None:
        return Skipped("its workload is missing or cannot be read")
    found = _isolated(worker, read_record, workloads[parsed.workload], parsed, target, threads)
    return found if isinstance(found, Skipped) else (found, parsed.seconds)


def _isolated(worker: Worker, function: Callable[..., T], *arguments: Any) -> T | Skipped:
    try:
        worker.retire_if_old()
        return worker.call(Limits().build, Stop(), function, *arguments)
    except Fault as fault:
        return Skipped(f"TVM fails on it: {fault}")


def _lines(file: Path) -> Iterator[tuple[int, str]]:
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as lines:
            yield from ((n, line) for n, line in enumerate(lines, start=1) if line.strip())
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}; check its permissions") from None
