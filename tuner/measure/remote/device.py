"""A device behind an RPC server. It serves one target, and so one thread count."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from db.records import Unit
from search_spaces.target import Target
from tuner.checking.kernel_check import CheckedKernel
from tuner.measure import timing
from tuner.measure.comparing import compare_all, interleave
from tuner.measure.device import Compiler, Executable, MeasureJob, Timings
from tuner.measure.hard_checks import hard_checks, naming_inputs
from tuner.measure.remote import targets
from tuner.measure.remote.channel import Lost
from tuner.measure.remote.hardware import Hardware
from tuner.measure.remote.harness import LostWhileRunning
from tuner.measure.remote.link import Link
from tuner.measure.remote.output_checker import OutputChecker
from tuner.measure.remote.session import RemoteError
from tuner.measure.remote.session_state import SessionState
from tuner.system.faults import Fault, Reconnecting
from tuner.system.limits import Limits, Stop

#: A kernel is blamed for a lost connection only if this many are lost while it is running.
_LOSSES_TO_BLAME = 3


@dataclass(frozen=True)
class SharedState:
    """The state that a run's like devices share."""

    name: str
    hardware: Hardware
    compiler: Compiler
    checker: OutputChecker
    limits: Limits
    failures: Counter[tuple[str, int]] = field(default_factory=Counter)

    def count_failure(self, kind: str, executable: Executable) -> int:
        """Counts a crash or a lost connection, and returns how many the executable has had."""
        self.failures[kind, hash(executable)] += 1
        return self.failures[kind, hash(executable)]


class RemoteDevice:
    """A device behind an RPC server, which runs whatever its compiler has built."""

    unit: Unit = "seconds"
    shares_cores = False

    def __init__(self, link: Link, shared: SharedState) -> None:
        self.name, self.cores, self.compiler = shared.name, shared.hardware.cores, shared.compiler
        self._link, self._shared = link, shared
        self._state: SessionState | None = None
        self._running: Executable | None = None

    def own_target(self, asked: Target, *, is_host: bool) -> Target:
        return asked

    def require_runnable(self, target: Target) -> None:
        """An accelerator's code has been compiled for this device, so it runs."""

    def preload(self, job: MeasureJob, executable: Executable | None, stop: Stop) -> None:
        """Returns when the device is ours and has the inputs."""
        self._link.give_way()
        with contextlib.suppress(Fault), self._session(job.target.threads, stop) as state:
            state.set_up(job)

    def run(
        self, job: MeasureJob, executable: Executable, best: float | None, stop: Stop
    ) -> Timings:
        self._link.give_way()
        if self._link.connection is None:
            raise Reconnecting
        try:
            with self._session(job.target.threads, stop) as state:
                timings = timing.time_checked(self._check(state, job, executable, best), best)
        except Fault as fault:
            # It may have died of an earlier candidate's damage, so it is tried once more.
            if fault.status == "crash" and self._shared.count_failure("crash", executable) == 1:
                raise Reconnecting from None
            raise
        self._link.note_result()
        return timings

    def compare(
        self, job: MeasureJob, executables: Sequence[Executable], seconds: float, stop: Stop
    ) -> list[Timings | Fault]:
        return compare_all(executables, lambda left: self._compare(job, left, seconds, stop))

    def close(self) -> None:
        self._link.close()
        self._shared.checker.close()

    def _compare(
        self, job: MeasureJob, executables: list[Executable], seconds: float, stop: Stop
    ) -> dict[Executable, Timings | Fault]:
        def time_round(executable: Executable, share: float) -> float:
            self._running = executable
            return timing.time_round(checked[executable], share)

        self._running = executables[0]
        try:
            with self._session(job.target.threads, stop) as state:
                for hard, each in hard_checks(job, executables, seconds):
                    with naming_inputs(hard):
                        self._check(state, hard, each, None)
                checked = {each: self._check(state, job, each, None) for each in executables}
                found = interleave(executables, seconds, time_round)
        except Fault as fault:
            return {self._running: fault}
        self._link.note_result()
        return dict(found)

    def _check(
        self, state: SessionState, job: MeasureJob, executable: Executable, best: float | None
    ) -> CheckedKernel:
        self._running = executable
        return state.check(job, executable, best)

    @contextlib.contextmanager
    def _session(self, threads: int, stop: Stop) -> Iterator[SessionState]:
        """Raises Reconnecting if the connection is lost within."""
        link, shared = self._link, self._shared
        with link.using(stop) as connection:
            try:
                if self._state is None or self._state.connection is not connection:
                    self._state = SessionState(connection, threads, shared.checker, shared.limits)
                yield self._state
            except Fault as fault:
                link.note_result()
                if fault.status != "build_error":
                    link.end_session()  # a kernel that is wrong may have written anywhere
                raise
            except (Lost, RemoteError) as loss:
                suspect = self._running if isinstance(loss, LostWhileRunning) else None
                if suspect is None or shared.count_failure("loss", suspect) < _LOSSES_TO_BLAME:
                    link.end_session(loss)
                    raise Reconnecting from None
                link.note_result()
                link.end_session()
                shared.count_failure("crash", suspect)
                text = f"the server's session ended each of the {_LOSSES_TO_BLAME} times it ran"
                raise Fault("crash", text) from None


class RemoteCpu(RemoteDevice):
    """A CPU behind an RPC server. Of like ones, only the first to answer runs a test kernel."""

    def __init__(self, link: Link, shared: SharedState, *, is_first: bool) -> None:
        super().__init__(link, shared)
        self._is_first = is_first

    def own_target(self, asked: Target, *, is_host: bool) -> Target:
        return targets.own_target(self._shared.hardware, asked, is_host=is_host)

    def require_runnable(self, target: Target) -> None:
        targets.require_features(self._shared.hardware, target)
        while self._is_first:
            with contextlib.suppress(Reconnecting), self._session(target.threads, Stop()) as state:
                return targets.require_probe_runs(state.connection, target, self._shared.limits)
        return None
