"""What the measurer needs of anything that can run a kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeAlias

from db.records import Unit
from search_spaces.ir import PrimFunc
from search_spaces.target import Target
from tuner.checking.kernel_check import Signature
from tuner.system.faults import Fault
from tuner.system.limits import Stop

#: `(target, name, function) -> artifact`. It runs in a build worker, so it must pickle.
Compiler: TypeAlias = Callable[[Target, str, PrimFunc], bytes]
Timings: TypeAlias = tuple[float, ...]


@dataclass(frozen=True)
class MeasureJob:
    """A task as it is sent to other processes. `key` names the pickled `task` and the target.

    `hard_inputs` is one of the kinds in `tuner.checking.hard_inputs`, in place of random ones.
    """

    key: str
    task: bytes = field(compare=False, repr=False)
    target: Target = field(compare=False)
    seed: int
    operations: int
    hard_inputs: str | None = None

    def with_hard_inputs(self, kind: str) -> "MeasureJob":
        return replace(self, key=f"{self.key} {kind}", hard_inputs=kind)


@dataclass(frozen=True)
class Artifact:
    """One compiled function, in the device's own format. Equal functions have equal keys."""

    key: int
    code: bytes = field(compare=False, repr=False)


@dataclass(frozen=True)
class Executable:
    """A candidate's compiled functions, with what is needed to call and check them."""

    signature: Signature
    kernel: Artifact
    prepare: Artifact | None
    error_factor: float

    @property
    def prepare_key(self) -> tuple[Artifact | None, tuple[int, ...]]:
        """Executables of one task with equal keys can share their prepared buffers."""
        return self.prepare, self.signature.prepare_inputs


class Device(Protocol):
    """Something that runs kernels: a CPU, an accelerator or a simulator, here or behind RPC.

    Methods are called from several threads, but `run` and `compare` by one at a time. Each raises
    Abandoned soon after `stop` says so, Reconnecting if the device went away but may come back,
    and DeviceLost if it will not.
    """

    @property
    def name(self) -> str:
        """What results are stored under. Devices of one name must give like timings."""

    @property
    def unit(self) -> Unit: ...

    @property
    def cores(self) -> int: ...

    @property
    def shares_cores(self) -> bool:
        """Whether builds on this machine would disturb its timings, so that it waits for them."""

    @property
    def compiler(self) -> Compiler: ...

    def own_target(self, asked: Target, *, is_host: bool) -> Target:
        """The target with the device's own caches and, if `is_host`, its own CPU."""

    def require_runnable(self, target: Target) -> None:
        """Raises InputError if the target's code cannot run here."""

    def preload(self, job: MeasureJob, executable: Executable | None, stop: Stop) -> None:
        """Untimed work that may be done while others build. Any fault is left for `run`.

        Without an executable, it returns when the device is ready for the job.
        """

    def run(
        self, job: MeasureJob, executable: Executable, best: float | None, stop: Stop
    ) -> Timings:
        """Checks the result and times the kernel, briefly if far above `best`. Raises Fault."""

    def compare(
        self, job: MeasureJob, executables: Sequence[Executable], seconds: float, stop: Stop
    ) -> list[Timings | Fault]:
        """Checks each, then times them in interleaved rounds."""

    def close(self) -> None: ...
