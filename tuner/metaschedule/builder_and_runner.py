"""Our measuring as a MetaSchedule Builder and Runner."""

import contextlib
import functools
import shutil
import statistics
import tempfile
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachetools import LRUCache
from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from db.records import Scope
from search_spaces.candidate import Candidate
from search_spaces.errors import ReplayError
from search_spaces.workarounds import tasks_being_tuned
from tuner.errors import InputError
from tuner.measure.builder import local_pool, step
from tuner.measure.measurer import Measurer, open_measurer
from tuner.metaschedule import verdicts
from tuner.metaschedule.artifacts import build_artifact
from tuner.metaschedule.stock_target import StockTarget
from tuner.schedules.outcomes import Outcome
from tuner.schedules.stock.conversion import candidate_from_stock, workload_of
from tuner.system.faults import Fault
from tuner.system.limits import Limits, Stop


@dataclass(frozen=True)
class _Subject:
    """A schedule to check, and the `original` module whose results it must give."""

    original: Any
    schedule: Any
    tvm_target: Any


# What our builder has built, by path, for a runner that is called outside a tuning run.
_built: LRUCache[str, _Subject] = LRUCache(1024)
_built_lock = threading.Lock()


@derived_object
class Builder(ms.builder.PyBuilder):
    """A MetaSchedule Builder that keeps its workers and refuses a kernel with a wrong result.

    It builds what the stock builder does. It checks on `device`, which is as for `--device`.
    Without one, a target that this machine cannot run is only built.
    """

    def __init__(self, *, device: str | None = None) -> None:
        self._optional = device is None
        self._checker = _Checker([] if device is None else [device])
        self._pool = local_pool()
        weakref.finalize(self, self._pool.close)

    def build(self, build_inputs: Sequence[Any]) -> list[Any]:
        running = [subject for subject, _ in _running_candidates()]
        subjects = [
            next((each for each in running if each.schedule.mod.same_as(given.mod)), None)
            or _Subject(given.mod, s_tir.Schedule(given.mod), given.target)
            for given in build_inputs
        ]
        checked = [each for each in subjects if not self._optional or self._checker.can_run(each)]
        faults = {
            id(each): _fault(found)
            for each, found in zip(checked, self._checker.check(checked), strict=True)
        }
        stop = Stop()
        with ThreadPoolExecutor(self._pool.size) as threads, contextlib.ExitStack() as stack:
            stack.callback(stop.set)
            return list(
                threads.map(lambda each: self._build(each, faults.get(id(each)), stop), subjects)
            )

    def close(self) -> None:
        """Ends the workers now, and not when the program does."""
        self._checker.close()
        self._pool.close()

    def _build(self, subject: _Subject, fault: str | None, stop: Stop) -> Any:
        if fault is not None:
            return ms.builder.BuilderResult(None, fault)
        # MetaSchedule deletes the folder with the artifact.
        path = Path(tempfile.mkdtemp(prefix="tuner-"), "kernel.tar")
        arguments = subject.schedule.mod, subject.tvm_target, path
        try:
            with step("building"):
                self._pool.call(Limits().build, stop, build_artifact, *arguments)
        except BaseException as error:
            shutil.rmtree(path.parent, ignore_errors=True)
            if not isinstance(error, Fault):
                raise
            return ms.builder.BuilderResult(None, f"{error.status}: {error}")
        with _built_lock:
            _built[str(path)] = subject
        return ms.builder.BuilderResult(str(path), None)


@derived_object
class Runner(ms.runner.PyRunner):
    """A MetaSchedule Runner that times a candidate only if it gives the reference result.

    `device` is as for `--device`. The kernel is built again from its schedule, as the stock builder
    does it, because an artifact lacks the packing of its weights.
    """

    def __init__(self, *, device: str | Sequence[str] | None = None) -> None:
        self._checker = _Checker([device] if isinstance(device, str) else list(device or ()))

    def run(self, runner_inputs: Sequence[Any]) -> list[Any]:
        running = {path: subject for subject, path in _running_candidates()}
        subjects = []
        for path in (str(given.artifact_path) for given in runner_inputs):
            with _built_lock:
                subject = running.get(path) or _built.get(path)
            if subject is None:
                raise InputError(
                    f"nothing says what {path} should compute; use this Runner in tune_tir, "
                    "tune_relax or tune_tasks, or build with tuner.metaschedule.Builder"
                )
            subjects.append(subject)
        return [_finished(outcome) for outcome in self._checker.check(subjects)]

    def close(self) -> None:
        """Ends the workers now, and not when the program does."""
        self._checker.close()


class _Checker:
    """A checker of stock schedules, with one Measurer for each target.

    What any checker has measured on a device is reused.
    """

    def __init__(self, devices: Sequence[str]) -> None:
        self._devices = devices
        self._measurers: dict[StockTarget, Measurer] = {}
        self._workload_of = functools.lru_cache(256)(workload_of)
        self._best: dict[Scope, float] = {}
        weakref.finalize(self, _close_all, self._measurers)

    def close(self) -> None:
        _close_all(self._measurers)

    def can_run(self, subject: _Subject) -> bool:
        target = StockTarget.of(subject.tvm_target)
        try:
            self._measurer(target)
        except InputError:
            return False
        return True

    def check(self, subjects: Sequence[_Subject]) -> list[Outcome]:
        groups: dict[tuple[Any, StockTarget], list[int]] = {}
        for position, each in enumerate(subjects):
            groups.setdefault((each.original, StockTarget.of(each.tvm_target)), []).append(position)
        found: dict[int, Outcome] = {}
        for (original, target), positions in groups.items():
            schedules = [subjects[position].schedule for position in positions]
            found |= zip(positions, self._check_task(original, target, schedules), strict=True)
        return [found[position] for position in range(len(subjects))]

    def _check_task(
        self, original: Any, target: StockTarget, schedules: list[Any]
    ) -> list[Outcome]:
        workload = self._workload_of(original)
        (distinct,), measurer = workload.tasks, self._measurer(target)
        scope = Scope(distinct.record.workload_id, target.key, measurer.device_name, target.threads)
        found: dict[int, Outcome] = {}
        new: list[tuple[int, Candidate]] = []
        for position, schedule in enumerate(schedules):
            try:
                if known := verdicts.recall(scope, schedule.mod):
                    found[position] = known
                else:
                    new.append((position, candidate_from_stock(distinct.task, schedule.trace)))
            except ReplayError as error:
                found[position] = Outcome(position, "build_error", error=str(error))
        candidates = [candidate for _, candidate in new]
        for outcome in measurer.measure(distinct.task, candidates, best=self._best.get(scope)):
            position, _ = new[outcome.index]
            found[position] = outcome
            verdicts.remember(scope, schedules[position].mod, outcome)
            if outcome.status == "ok":
                cost = statistics.median(outcome.timings)
                self._best[scope] = min(cost, self._best.get(scope, cost))
        return [found[position] for position in range(len(schedules))]

    def _measurer(self, target: StockTarget) -> Measurer:
        if target not in self._measurers:
            self._measurers[target] = open_measurer(
                target=target, devices=self._devices, threads=target.threads, seed=0
            )
        return self._measurers[target]


def _running_candidates() -> list[tuple[_Subject, str | None]]:
    """The candidates in flight in the calling run, each with its artifact once it has one."""
    found = []
    for task in tasks_being_tuned():
        candidates = list(task.measure_candidates or ())
        paths = [result.artifact_path for result in task.builder_results or ()]
        for candidate, path in zip(candidates, paths or [None] * len(candidates), strict=True):
            found.append(
                (_Subject(task.ctx.mod, candidate.sch, task.ctx.target), path and str(path))
            )
    return found


def _fault(outcome: Outcome) -> str | None:
    return None if outcome.status == "ok" else f"{outcome.status}: {outcome.error}"


def _finished(outcome: Outcome) -> Any:
    seconds = list(outcome.timings) if outcome.status == "ok" else None
    result = ms.runner.RunnerResult(seconds, _fault(outcome))
    return ms.runner.RunnerFuture(lambda: True, lambda: result)


def _close_all(measurers: dict[StockTarget, Measurer]) -> None:
    while measurers:
        measurers.popitem()[1].close()
