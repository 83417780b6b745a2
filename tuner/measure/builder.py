"""From a point or a candidate to an executable, on a pool of workers."""

import contextlib
import queue
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from search_spaces.candidate import Candidate
from tuner.measure import build_steps
from tuner.measure.device import Artifact, Compiler, Executable, Job
from tuner.schedules.outcomes import Point
from tuner.system.faults import Fault
from tuner.system.limits import Limits, Stop
from tuner.system.machine import available_cores
from tuner.system.recent import Recent
from tuner.system.workers import Worker

T = TypeVar("T")
CACHE_BYTES = 32 * 2**20
MAX_BUILD_WORKERS = 16


class Pool(Protocol):
    """Where builds run. `size` threads call it at once."""

    @property
    def size(self) -> int: ...

    @property
    def here(self) -> "Pool":
        """The part of it that sees this machine's files."""

    def call(self, seconds: float, stop: Stop, function: Callable[..., T], *arguments: Any) -> T:
        """Raises Fault if the function fails, crashes or hangs, and Abandoned on `stop`."""

    def close(self) -> None: ...


class LocalPool:
    def __init__(self, size: int) -> None:
        self.size, self.here = size, self
        self._workers = [Worker() for _ in range(size)]
        # The last used is taken first, so that no more processes start than are needed.
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def call(self, seconds: float, stop: Stop, function: Callable[..., T], *arguments: Any) -> T:
        worker = self._idle.get()
        try:
            return worker.run(seconds, stop, function, *arguments)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


def local_pool() -> LocalPool:
    return LocalPool(min(available_cores(), MAX_BUILD_WORKERS))


@dataclass(frozen=True)
class Built:
    """What failed to schedule has no candidate."""

    candidate: Candidate | None
    result: Executable | Fault


class Builder:
    def __init__(self, pool: Pool, compiler: Compiler, limits: Limits) -> None:
        self._pool, self._compiler, self._limits = pool, compiler, limits
        self._artifacts: Recent[tuple[str, int], Artifact] = Recent(
            CACHE_BYTES, lambda artifact: len(artifact.code)
        )
        self._leaders: Recent[tuple[str, str], Executable] = Recent(CACHE_BYTES, _bytes)

    def build(self, job: Job, what: Point | Candidate, stop: Stop) -> Built:
        candidate = what if isinstance(what, Candidate) else None
        if candidate and (kept := self._leaders.get((job.key, repr(candidate)))):
            return Built(candidate, kept)
        try:
            with step("scheduling"):
                files = _user_files() if candidate else []
                is_users = files or (isinstance(what, Point) and what.space.file)
                pool = self._pool.here if is_users else self._pool
                plan = pool.call(
                    self._limits.schedule, stop, build_steps.schedule, job, what, files
                )
            candidate = plan.candidate
            with step("building"):
                kernel = self._compile(job, "kernel", plan.kernel, stop)
                prepare = plan.prepare and self._compile(job, "prepare", plan.prepare, stop)
        except Fault as fault:
            return Built(candidate, fault)
        return Built(candidate, Executable(plan.signature, kernel, prepare, plan.error_factor))

    def keep(self, job: Job, candidate: Candidate, executable: Executable) -> None:
        """Holds on to a leader's build, since it will be compared."""
        self._leaders.put((job.key, repr(candidate)), executable)

    def _compile(self, job: Job, name: str, func: Artifact, stop: Stop) -> Artifact:
        if known := self._artifacts.get((name, func.key)):
            return known
        arguments = self._compiler, job.target, name, func
        built = self._pool.call(self._limits.build, stop, build_steps.compile_function, *arguments)
        return self._artifacts.put((name, func.key), built)


@contextlib.contextmanager
def step(name: str) -> Iterator[None]:
    """Names the step in a crash or a timeout, whose own text cannot say where it happened."""
    try:
        yield
    except Fault as fault:
        raise fault.during(name) if fault.status in ("crash", "timeout") else fault from None


def _user_files() -> list[Path]:
    """What `import_file` has run in this process, the latest first."""
    modules = reversed(sys.modules.copy().items())
    return [Path(str(each.__file__)) for name, each in modules if name.startswith("_tuner_file_")]


def _bytes(executable: Executable) -> int:
    return sum(len(each.code) for each in (executable.kernel, executable.prepare) if each)
