"""This machine as a device."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

from db.records import Unit
from search_spaces.cpu.hardware import host_architecture, host_flags, missing_flags
from search_spaces.cpu.target import CpuTarget
from search_spaces.target import Target
from tuner.errors import InputError
from tuner.measure import timing
from tuner.measure.builder import step
from tuner.measure.comparing import compare_all, interleave
from tuner.measure.device import Executable, Job, Timings
from tuner.measure.local import runner as local_runner
from tuner.measure.local.code import local_compiler
from tuner.system.faults import Fault, retry_on_crash
from tuner.system.limits import Limits, Stop
from tuner.system.machine import available_cores, local_device_name
from tuner.system.machine_lock import hold
from tuner.system.recent import Recent
from tuner.system.workers import Worker


class LocalDevice:
    """Runs every kernel in one worker and on the same arrays, so that timings can be compared."""

    unit: Unit = "seconds"
    shares_cores = True

    def __init__(self, limits: Limits) -> None:
        self.name = local_device_name()
        self.cores = available_cores()
        self.compiler = local_compiler()
        self._limits = limits
        self._worker = Worker()
        self._threads = 0
        self._lock = threading.RLock()
        self._load_faults: Recent[Job | Executable, Fault] = Recent(64)

    def require_runnable(self, target: Target) -> None:
        fix = "use --target host, or a --device that can"
        if not isinstance(target, CpuTarget) or target.cpu.architecture != host_architecture():
            raise InputError(f"this {host_architecture()} machine cannot run {target.key}; {fix}")
        if missing := missing_flags(target.cpu, host_flags()):
            lacks = ", ".join(missing)
            raise InputError(f"this machine lacks {lacks}, so it cannot run {target.key}; {fix}")

    def preload(self, job: Job, executable: Executable | None, stop: Stop) -> None:
        with self._lock, contextlib.suppress(Fault):
            if executable is None:
                self._worker.retire_if_old()
            self._load(job, executable, stop)

    def run(self, job: Job, executable: Executable, best: float | None, stop: Stop) -> Timings:
        with self._lock:
            return retry_on_crash(lambda: self._run(job, executable, best, stop))

    def compare(
        self, job: Job, executables: Sequence[Executable], seconds: float, stop: Stop
    ) -> list[Timings | Fault]:
        with self._lock:
            self._worker.retire_if_old()
            return compare_all(executables, lambda left: self._compare(job, left, seconds, stop))

    def close(self) -> None:
        self._worker.close()

    def _run(self, job: Job, executable: Executable, best: float | None, stop: Stop) -> Timings:
        self._load(job, executable, stop)
        with hold(stop, exclusive=True):
            limit = self._limits.least_run + 10 * self._check(job, executable, best, stop)
            try:
                with step("timing"):
                    return self._worker.call(
                        limit, stop, local_runner.time_checked, job, executable, best
                    )
            except Fault:
                self._worker.close()
                raise

    def _check(
        self, job: Job, executable: Executable, best: float | None, stop: Stop, keep: bool = False
    ) -> float:
        limit = self._limits.run(job.operations, best)
        try:
            with step("running"):
                return self._worker.call(limit, stop, local_runner.check, job, executable, keep)
        except Fault:
            self._worker.close()  # a kernel that is wrong may have written anywhere
            raise

    def _compare(
        self, job: Job, executables: list[Executable], seconds: float, stop: Stop
    ) -> dict[Executable, Timings | Fault]:
        limits: dict[Executable, float] = {}
        current = executables[0]

        def time_round(executable: Executable, share: float) -> float:
            nonlocal current
            current = executable
            with step("timing"):
                arguments = local_runner.time_round, executable, share
                return self._worker.call(limits[executable], stop, *arguments)

        try:
            for current in executables:
                self._load(job, current, stop)
            with hold(stop, exclusive=True):
                for i, current in enumerate(executables):
                    first = self._check(job, current, None, stop, keep=i > 0)
                    limits[current] = self._limits.least_run + 10 * first
                return dict(interleave(executables, seconds, time_round))
        except Fault as fault:
            self._worker.close()
            return {current: fault}

    def _load(self, job: Job, executable: Executable | None, stop: Stop) -> None:
        if self._threads != job.target.threads:
            self._worker.close()
            self._threads = job.target.threads
            self._worker = Worker(timing.thread_pool_settings(self._threads))
        self._worker.start(stop)
        steps: dict[Job | Executable, tuple[Any, ...]] = {job: (local_runner.set_up, job)}
        if executable is not None:
            steps[executable] = local_runner.load, job, executable
        for key, call in steps.items():
            if known := self._load_faults.get(key):
                raise Fault(known.status, known.text)
            limit = self._limits.reference(job.operations)
            if key is not job:
                limit = self._limits.build + self._limits.run(job.operations, None)
            try:
                with hold(stop, exclusive=False):
                    self._worker.call(limit, stop, *call)
            except Fault as fault:
                failure = fault.during("computing the reference" if key is job else "loading")
                if fault.status != "crash":
                    self._load_faults.put(key, Fault(failure.status, failure.text))
                raise failure from None
