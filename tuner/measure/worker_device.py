"""What the devices that run kernels in a process on this machine have in common."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from cachetools import LRUCache

from db.records import Unit
from search_spaces.target import Target
from tuner.measure import runner, timing
from tuner.measure.builder import step
from tuner.measure.comparing import compare_all, interleave
from tuner.measure.device import Executable, MeasureJob, Timings
from tuner.measure.hard_checks import hard_checks, naming_inputs
from tuner.system import machine_lock
from tuner.system.faults import Fault, retry_on_crash
from tuner.system.limits import Limits, Stop
from tuner.system.workers import Worker


class WorkerDevice:
    """A device that runs every kernel in one worker on the same arrays, so that times compare.

    If its unit is cycles it is a simulator: the checked call is the whole measurement, and other
    work on the machine does not disturb it.
    """

    def __init__(
        self, name: str, loader: runner.Loader, limits: Limits, unit: Unit = "seconds"
    ) -> None:
        self.name, self.unit, self.shares_cores = name, unit, unit == "seconds"
        self._loader, self._limits = loader, limits
        self._worker, self._threads = Worker(), 0
        self._lock = threading.RLock()
        self._load_faults: LRUCache[MeasureJob | Executable, Fault] = LRUCache(64)

    def own_target(self, asked: Target, *, is_host: bool) -> Target:
        return asked

    def preload(self, job: MeasureJob, executable: Executable | None, stop: Stop) -> None:
        with self._lock, contextlib.suppress(Fault):
            if executable is None:
                self._worker.retire_if_old()
            self._load(job, executable, stop)

    def run(
        self, job: MeasureJob, executable: Executable, best: float | None, stop: Stop
    ) -> Timings:
        with self._lock:
            return retry_on_crash(lambda: self._run(job, executable, best, stop))

    def compare(
        self, job: MeasureJob, executables: Sequence[Executable], seconds: float, stop: Stop
    ) -> list[Timings | Fault]:
        with self._lock:
            self._worker.retire_if_old()
            return compare_all(executables, lambda left: self._compare(job, left, seconds, stop))

    def close(self) -> None:
        self._worker.close()

    def _check_limit(self, job: MeasureJob, best: float | None) -> float:
        return self._limits.run(job.operations, best)

    def _run(
        self, job: MeasureJob, executable: Executable, best: float | None, stop: Stop
    ) -> Timings:
        self._load(job, executable, stop)
        with self._running(stop):
            first = self._check(job, executable, best, stop)
            if self.unit == "cycles":
                return (first,)
            with step("timing"):
                limit = self._limits.timing(first)
                return self._worker.call(limit, stop, runner.time_checked, executable, best)

    def _compare(
        self, job: MeasureJob, executables: list[Executable], seconds: float, stop: Stop
    ) -> dict[Executable, Timings | Fault]:
        first: dict[Executable, float] = {}
        current = executables[0]

        def time_round(executable: Executable, share: float) -> float:
            nonlocal current
            current = executable
            with step("timing"):
                limit = self._limits.timing(first[executable])
                return self._worker.call(limit, stop, runner.time_round, executable, share)

        try:
            for hard, current in hard_checks(job, executables, seconds):
                self._load(hard, current, stop)
                with self._running(stop), naming_inputs(hard):
                    self._check(hard, current, None, stop)
            for current in executables:
                self._load(job, current, stop)
            with self._running(stop):
                for current in executables:
                    first[current] = self._check(job, current, None, stop, keep=bool(first))
                if self.unit == "cycles":
                    return {each: (cycles,) for each, cycles in first.items()}
                return dict(interleave(executables, seconds, time_round))
        except Fault as fault:
            return {current: fault}

    @contextlib.contextmanager
    def _running(self, stop: Stop) -> Iterator[None]:
        try:
            with machine_lock.hold(stop, exclusive=self.shares_cores):
                yield
        except Fault:
            self._worker.close()  # a kernel that is wrong may have written anywhere
            raise

    def _check(
        self,
        job: MeasureJob,
        executable: Executable,
        best: float | None,
        stop: Stop,
        keep: bool = False,
    ) -> float:
        arguments = job, self._loader, executable, keep
        with step("running"):
            return self._worker.call(self._check_limit(job, best), stop, runner.check, *arguments)

    def _load(self, job: MeasureJob, executable: Executable | None, stop: Stop) -> None:
        if self._threads != job.target.threads:
            self._worker.close()
            self._threads = job.target.threads
            self._worker = Worker(timing.thread_pool_settings(self._threads))
        limit = self._limits.reference(job.operations)
        try:
            self._load_step(job, "computing the reference", limit, stop, runner.set_up, job)
        except Fault as fault:
            # No candidate has run yet, so none is stored as having failed.
            raise Fault(fault.status, fault.text, rejected=True) from None
        if executable is not None:
            limit = self._limits.build + self._limits.run(job.operations, None)
            call = runner.load, job, self._loader, executable
            self._load_step(executable, "loading", limit, stop, *call)

    def _load_step(
        self, key: MeasureJob | Executable, doing: str, limit: float, stop: Stop, *call: Any
    ) -> None:
        """A fault is remembered, so that no later trial waits for it again."""
        if known := self._load_faults.get(key):
            raise Fault(known.status, known.text)
        try:
            self._worker.call(limit, stop, *call, lock="shared")
        except Fault as fault:
            if fault.status != "crash":
                self._load_faults[key] = fault.during(doing)
            raise fault.during(doing) from None
