"""Reads a stock JSON database's lines as data, in a worker: a damaged one can crash TVM."""

import base64
import binascii
import functools
import json
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir

from db.records import SourceRecord
from search_spaces.candidate import Candidate
from search_spaces.errors import ReplayError, tvm_reason
from tuner.errors import InputError
from tuner.graph.task_graph import Workload
from tuner.measure.tvm_targets import cpu_target
from tuner.schedules.stock.conversion import candidate_from_stock, workload_of

# TVM writes the length of the module's text before it.
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Skipped:
    """The reason why a line was not read. `foreign` says that it is whole, but of another TVM."""

    reason: str
    foreign: bool = False


@dataclass(frozen=True)
class RecordLine:
    """One line of a stock file of tuning records, as plain data."""

    workload: int
    trace: list[Any]
    seconds: tuple[float, ...]
    target: dict[str, Any] | None


@dataclass(frozen=True)
class ReadRecord:
    """A stock tuning record in the terms of our database."""

    source: SourceRecord
    candidate: Candidate
    target: str
    threads: int


def parse_record(line: str) -> RecordLine | Skipped:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return Skipped("the line is cut or damaged")
    match entry:
        case [
            int(workload),
            [[list(), list()] as trace, list() | None as seconds, dict() | None as target, _],
        ] if all(type(each) in (int, float) for each in seconds or ()):
            return RecordLine(workload, trace, tuple(map(float, seconds or ())), target)
    return Skipped("the line is not a tuning record")


def check_workload(line: str) -> Skipped | None:
    found = _workload(line)
    return found if isinstance(found, Skipped) else None


def read_record(
    workload_line: str, record: RecordLine, target: str | None, threads: int | None
) -> ReadRecord | Skipped:
    """`target` and `threads` take the place of the record's own."""
    workload = _workload(workload_line)
    if isinstance(workload, Skipped):
        return workload
    if target is None and record.target is None:
        return Skipped("it names no target; give --target")
    task = workload.tasks[0].task
    try:
        cores = (record.target or {}).get("num-cores")
        own = cpu_target(record.target, threads) if target is None else None
        hardware = own or cpu_target(target, threads or (cores if type(cores) is int else None))
        schedule = s_tir.Schedule(task.original, seed=1)
        s_tir.Trace.apply_json_to_schedule(record.trace, schedule)
        candidate = candidate_from_stock(task, schedule.trace)
    except (InputError, ReplayError) as error:
        return Skipped(str(error))
    except Exception as error:
        return Skipped(f"its trace does not apply: {tvm_reason(error)}")
    if "pragma_import" in candidate.trace:
        return Skipped("its trace holds source code, which measuring would run")
    return ReadRecord(workload.source, candidate, hardware.key, hardware.threads)


@functools.lru_cache(16)
def _workload(line: str) -> Workload | Skipped:
    try:
        _, encoded = json.loads(line)
        text = base64.b64decode(encoded, validate=True)[_LENGTH_BYTES:].decode()
        version = json.loads(text).get("metadata", {}).get("tvm_version")
    except (ValueError, TypeError, AttributeError, RecursionError, binascii.Error):
        return Skipped("the line is cut or damaged")
    try:
        # Not Workload.from_json, which refuses a module whose hash has changed.
        return workload_of(tvm.ir.load_json(text))
    except InputError as error:
        return Skipped(str(error))
    except Exception:
        writer = f"TVM {version}" if version else "another TVM"
        return Skipped(f"{writer} wrote it, and TVM {tvm.__version__} cannot load it", foreign=True)
