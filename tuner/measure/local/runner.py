"""What the local device's worker does: it holds the tasks' arrays, and checks and times kernels."""

import time
from dataclasses import dataclass
from typing import Any

import tvm

from tuner.checking.arrays import GuardedArray
from tuner.measure import timing
from tuner.measure.device import Artifact, Executable, Job, Timings
from tuner.measure.local.code import load_code
from tuner.measure.reference_data import KEPT_TASK_BYTES, WorkedExample
from tuner.system.faults import Fault
from tuner.system.recent import Recent

#: Below this, a call is timed by TVM's own loop, since Python's overhead would show.
SHORT_CALL_SECONDS = 2e-4
KEPT_MODULES = 48
KEPT_PREPARED_BYTES = 64 * 2**20


@dataclass(frozen=True)
class _Call:
    """A kernel with its arguments. `arrays` names each for messages."""

    module: Any
    arrays: list[tuple[str, GuardedArray]]

    def sample(self, calls: int) -> float:
        tensors = [array.tensor for _, array in self.arrays]
        if calls > timing.SAMPLE_SECONDS / SHORT_CALL_SECONDS:
            timer = self.module.time_evaluator("kernel", tvm.cpu(), number=calls, repeat=1)
            return max(float(timer(*tensors).mean), 1e-10)
        kernel = self.module["kernel"]
        start = time.perf_counter()
        for _ in range(calls):
            kernel(*tensors)
        return (time.perf_counter() - start) / calls


class _Bench(WorkedExample):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.arrays = {i: GuardedArray.holding(each) for i, each in self.before_the_call.items()}
        self.key = job.key

    def bind(self, executable: Executable) -> _Call:
        signature = executable.signature
        prepared = [("a prepared buffer", each) for each in self._prepare(executable)]
        arrays = [*self._named(signature.kernel_inputs), *prepared, *self._named(signature.outputs)]
        return _Call(_module(executable.kernel), arrays)

    def checked_call(self, executable: Executable, call: _Call) -> float:
        for i, poison in self.expected.poison.items():
            self.arrays[i].array[...] = poison
        seconds = call.sample(1)
        _require_inside(call.arrays)
        self.require_right(executable)
        return seconds

    def require_right(self, executable: Executable) -> None:
        for i in executable.signature.kernel_inputs:
            if not self.arrays[i].holds(self.inputs[i]):
                raise Fault("wrong", f"it changed its input, {self.names[i]}")
        outputs = {i: self.arrays[i].array for i in self.expected.poison}
        if text := self.expected.mismatch(outputs, error_factor=executable.error_factor):
            raise Fault("wrong", text)

    def _named(self, positions: tuple[int, ...]) -> list[tuple[str, GuardedArray]]:
        return [(self.names[i], self.arrays[i]) for i in positions]

    def _prepare(self, executable: Executable) -> list[GuardedArray]:
        if executable.prepare is None:
            return []
        key = self.key, executable.prepare, executable.signature.prepare_inputs
        if known := _prepared.get(key):
            return known
        prepared = [GuardedArray(*each) for each in executable.signature.prepared]
        arrays = self._named(executable.signature.prepare_inputs)
        arrays += [("a prepared buffer", each) for each in prepared]
        _module(executable.prepare, "prepare")["prepare"](*(each.tensor for _, each in arrays))
        _require_inside(arrays)
        return _prepared.put(key, prepared)


_benches: Recent[Job, _Bench] = Recent(KEPT_TASK_BYTES, lambda bench: bench.bytes)
_prepared: Recent[Any, list[GuardedArray]] = Recent(
    KEPT_PREPARED_BYTES, lambda arrays: 2**20 + sum(each.array.nbytes for each in arrays)
)
_checked: dict[Executable, tuple[_Call, float]] = {}
_modules: Recent[tuple[Artifact, str], Any] = Recent(KEPT_MODULES)


def set_up(job: Job) -> None:
    """Draws the inputs and computes the reference."""
    _bench(job)


def load(job: Job, executable: Executable) -> None:
    """Everything slow that runs none of the candidate's code."""
    _bench(job).expected.estimates(executable.error_factor)
    _module(executable.kernel)
    if executable.prepare is not None:
        _module(executable.prepare, "prepare")


def check(job: Job, executable: Executable, keep_others: bool) -> float:
    """Runs the kernel once on poisoned outputs, and returns the seconds that it took."""
    bench = _bench(job)
    if not keep_others:
        _checked.clear()
    call = bench.bind(executable)
    seconds = bench.checked_call(executable, call)
    _checked[executable] = call, seconds
    return seconds


def time_checked(job: Job, executable: Executable, best: float | None) -> Timings:
    bench = _bench(job)
    call, first = _checked[executable]
    timings = timing.time_candidate(call.sample, first, best)
    if len(timings) > 1 and not bench.inputs.keys() & bench.expected.poison.keys():
        # A race, or scratch memory that is read before it is written, may spare the first call.
        _require_inside(call.arrays)
        bench.require_right(executable)
    return timings


def time_round(executable: Executable, seconds: float) -> float:
    call, first = _checked[executable]
    return timing.time_round(call.sample, first, seconds)


def _bench(job: Job) -> _Bench:
    return _benches.get(job) or _benches.put(job, _Bench(job))


def _require_inside(arrays: list[tuple[str, GuardedArray]]) -> None:
    for name, array in arrays:
        if side := array.breach():
            raise Fault("wrong", f"it wrote {side} of {name}")


def _module(artifact: Artifact, name: str = "kernel") -> Any:
    if (known := _modules.get((artifact, name))) is not None:
        return known
    return _modules.put((artifact, name), load_code(artifact.code, name))
