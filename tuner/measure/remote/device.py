"""A device behind an RPC server. It serves one target, and so one thread count."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from db.records import Unit
from search_spaces.cpu.target import CpuTarget
from search_spaces.target import Target
from tuner.measure import timing
from tuner.measure.builder import step
from tuner.measure.comparing import compare_all, interleave
from tuner.measure.device import Compiler, Executable, Job, Timings
from tuner.measure.remote import targets
from tuner.measure.remote.channel import Lost
from tuner.measure.remote.hardware import Hardware
from tuner.measure.remote.harness import LostWhileRunning
from tuner.measure.remote.link import Link
from tuner.measure.remote.output_checker import Judge
from tuner.measure.remote.session import RemoteError
from tuner.measure.remote.session_state import Bench, Call
from tuner.system.faults import Fault, Reconnecting
from tuner.system.limits import Limits, Stop
from tuner.system.recent import Recent

#: A kernel is blamed for a lost connection only if this many are lost while it is running.
_LOSSES_TO_BLAME = 3


@dataclass(frozen=True)
class Fleet:
    """What like devices share. `strikes` counts each executable's crashes and lost connections."""

    name: str
    hardware: Hardware
    compiler: Compiler
    judge: Judge
    limits: Limits
    strikes: Recent[tuple[str, int], int] = field(default_factory=lambda: Recent(1024))

    def strike(self, kind: str, executable: Executable) -> int:
        key = kind, hash(executable)
        return self.strikes.put(key, (self.strikes.get(key) or 0) + 1)


class RemoteDevice:
    unit: Unit = "seconds"
    shares_cores = False

    def __init__(self, link: Link, fleet: Fleet, *, is_first: bool) -> None:
        self.name, self.cores, self.compiler = fleet.name, fleet.hardware.cores, fleet.compiler
        self._link, self._fleet, self._is_first = link, fleet, is_first
        self._bench: Bench | None = None
        self._running: Executable | None = None

    def own_target(self, asked: CpuTarget, *, is_host: bool) -> CpuTarget:
        return targets.own_target(self._fleet.hardware, asked, is_host=is_host)

    def require_runnable(self, target: Target) -> None:
        """Code for anything but a CPU is the business of whoever gave the compiler."""
        if not isinstance(target, CpuTarget):
            return None
        targets.require_features(self._fleet.hardware, target)
        if not self._is_first:
            return None  # the devices are alike, and this one may be busy
        while True:
            with contextlib.suppress(Reconnecting), self._session(target.threads, Stop()) as bench:
                return targets.require_probe_runs(bench, target, self._fleet.limits)

    def preload(self, job: Job, executable: Executable | None, stop: Stop) -> None:
        """Returns when the device is ours and has the inputs."""
        self._link.give_way()
        with contextlib.suppress(Fault), self._session(job.target.threads, stop) as bench:
            bench.set_up(job)

    def run(self, job: Job, executable: Executable, best: float | None, stop: Stop) -> Timings:
        self._link.give_way()
        if self._link.connection is None:
            raise Reconnecting
        try:
            with self._session(job.target.threads, stop) as bench:
                call, first = self._check(bench, job, executable, best)
                with step("timing"):
                    timings = timing.time_candidate(self._sampler(bench, call, first), first, best)
                if len(timings) > 1 and not call.task.updates_in_place:
                    bench.require_right(call)  # a race may have spared the first call
        except Fault as fault:
            # It may have died of an earlier candidate's damage, so it has a second chance.
            if fault.status == "crash" and self._fleet.strike("crash", executable) == 1:
                raise Reconnecting from None
            raise
        self._link.note_result()
        return timings

    def compare(
        self, job: Job, executables: Sequence[Executable], seconds: float, stop: Stop
    ) -> list[Timings | Fault]:
        return compare_all(executables, lambda left: self._compare(job, left, seconds, stop))

    def close(self) -> None:
        self._link.close()
        self._fleet.judge.close()

    def _compare(
        self, job: Job, executables: list[Executable], seconds: float, stop: Stop
    ) -> dict[Executable, Timings | Fault]:
        def time_round(executable: Executable, share: float) -> float:
            self._running = executable
            call, first = checked[executable]
            with step("timing"):
                return timing.time_round(self._sampler(bench, call, first), first, share)

        self._running = executables[0]
        try:
            with self._session(job.target.threads, stop) as bench:
                checked = {each: self._check(bench, job, each, None) for each in executables}
                found = interleave(executables, seconds, time_round)
        except Fault as fault:
            return {self._running: fault}
        self._link.note_result()
        return dict(found)

    def _check(
        self, bench: Bench, job: Job, executable: Executable, best: float | None
    ) -> tuple[Call, float]:
        self._running = executable
        call = bench.bind(job, executable)
        return call, bench.check(call, best)

    def _sampler(self, bench: Bench, call: Call, first: float) -> timing.Sample:
        limit = self._fleet.limits.least_run + 10 * first
        return functools.partial(bench.sample, call, limit=limit)

    @contextlib.contextmanager
    def _session(self, threads: int, stop: Stop) -> Iterator[Bench]:
        """Raises Reconnecting if the connection is lost within."""
        link, fleet = self._link, self._fleet
        with link.using(stop) as connection:
            try:
                if self._bench is None or self._bench.connection is not connection:
                    self._bench = Bench(connection, threads, fleet.judge, fleet.limits)
                yield self._bench
            except Fault as fault:
                link.note_result()
                if fault.status != "build_error":
                    link.end_session()  # a kernel that is wrong may have written anywhere
                raise
            except (Lost, RemoteError) as loss:
                suspect = self._running if isinstance(loss, LostWhileRunning) else None
                if suspect is None or fleet.strike("loss", suspect) < _LOSSES_TO_BLAME:
                    link.end_session(loss)
                    raise Reconnecting from None
                link.note_result()
                link.end_session()
                fleet.strike("crash", suspect)
                text = f"the server's session ended each of the {_LOSSES_TO_BLAME} times it ran"
                raise Fault("crash", text) from None
