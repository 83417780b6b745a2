"""What one session holds on the device: the tasks' arrays and the kernels that are being tried."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tuner.errors import InputError
from tuner.measure import timing
from tuner.measure.builder import step
from tuner.measure.device import Artifact, Executable, Job
from tuner.measure.remote.connection import Connection
from tuner.measure.remote.harness import RemoteArray, RemoteFunction, State
from tuner.measure.remote.output_checker import Argument, Judge
from tuner.measure.remote.session import RemoteError
from tuner.system.faults import Fault
from tuner.system.limits import Limits
from tuner.system.recent import Recent

_KEPT_TASK_BYTES = 128 * 2**20
_KEPT_PREPARED_BYTES = 64 * 2**20
_KEPT_FUNCTIONS = 32
_SIDES = {State.BEFORE_THE_START: "before the start", State.PAST_THE_END: "past the end"}
_Named = list[tuple[str, RemoteArray]]


@dataclass(eq=False)
class _Arrays:
    """A task's arguments. The outputs last approved were right for `approved_factor` and above."""

    named: Mapping[int, tuple[str, RemoteArray]]
    outputs: Mapping[int, RemoteArray]
    updates_in_place: bool
    approved_factor: float = math.inf


@dataclass(frozen=True, eq=False)
class Call:
    job: Job
    executable: Executable
    function: RemoteFunction
    task: _Arrays
    arguments: _Named


class Bench:
    def __init__(self, connection: Connection, threads: int, judge: Judge, limits: Limits) -> None:
        self.connection = connection
        self._harness, self._judge, self._limits = connection.harness, judge, limits
        self._tasks: Recent[Job, _Arrays] = Recent(
            _KEPT_TASK_BYTES, lambda task: 2 * _bytes(list(task.named.values()))
        )
        self._prepared: Recent[Any, _Named] = Recent(_KEPT_PREPARED_BYTES, _bytes)
        self._functions: Recent[tuple[Artifact, str], RemoteFunction] = Recent(_KEPT_FUNCTIONS)
        self._unfinished: dict[Job, dict[int, tuple[Argument, RemoteArray]]] = {}
        self._harness.begin(timing.thread_pool_settings(threads))

    def set_up(self, job: Job) -> _Arrays:
        """Uploads the task's inputs, unless this session has them."""
        if known := self._tasks.get(job):
            return known
        try:
            uploads = self._upload(job)
        except RemoteError as error:
            raise InputError(
                f"the device cannot hold the task ({error}); use smaller sizes"
            ) from None
        named = {i: (each.name, array) for i, (each, array) in uploads.items()}
        outputs = {i: array for i, (each, array) in uploads.items() if each.is_output}
        in_place = any(each.is_input and each.is_output for each, _ in uploads.values())
        return self._tasks.put(job, _Arrays(named, outputs, in_place))

    def bind(self, job: Job, executable: Executable) -> Call:
        task, signature = self.set_up(job), executable.signature
        function = self.load(executable.kernel, "kernel")
        arguments = [task.named[i] for i in signature.kernel_inputs]
        arguments += self._prepare(job, executable, task)
        arguments += [task.named[i] for i in signature.outputs]
        return Call(job, executable, function, task, arguments)

    def load(self, artifact: Artifact, name: str) -> RemoteFunction:
        if known := self._functions.get((artifact, name)):
            return known
        try:
            function = self._harness.load(self.connection.linker.linked(artifact.code), name)
        except RemoteError as error:
            raise Fault("build_error", f"the device cannot load it: {error}") from None
        return self._functions.put((artifact, name), function)

    def check(self, call: Call, best: float | None) -> float:
        """Runs the kernel once on poisoned outputs, and returns the seconds that it took."""
        self._harness.restore(list(call.task.outputs.values()))
        with step("running"):
            seconds = self.sample(call, 1, self._limits.run(call.job.operations, best))
        self.require_right(call)
        return seconds

    def sample(self, call: Call, calls: int, limit: float) -> float:
        arrays = [array for _, array in call.arguments]
        return self._harness.run(call.function, arrays, calls, limit)

    def require_right(self, call: Call) -> None:
        task, factor = call.task, call.executable.error_factor
        states = self._inspect(call.arguments)
        for name, array in (task.named[i] for i in call.executable.signature.kernel_inputs):
            if State.AS_UPLOADED not in states[array]:
                raise Fault("wrong", f"it changed its input, {name}")
        same = all(State.AS_APPROVED in states[array] for array in task.outputs.values())
        if same and factor >= task.approved_factor:
            return
        outputs = {i: self._harness.download(array) for i, array in task.outputs.items()}
        stop = self._harness.session.channel.stop
        if text := self._judge.mismatch(call.job, outputs, factor, stop):
            raise Fault("wrong", text)
        self._harness.approve(list(task.outputs.values()))
        task.approved_factor = factor

    def _upload(self, job: Job) -> dict[int, tuple[Argument, RemoteArray]]:
        """A batch may end before a slow device has the inputs, so the next one goes on."""
        if job not in self._unfinished:
            arguments = self._judge.arguments(job, self._harness.session.channel.stop).items()
            created = {i: (a, self._harness.create(a.shape, a.dtype)) for i, a in arguments}
            self._unfinished = {job: created}
        for argument, array in self._unfinished[job].values():
            self._harness.upload(array, argument.content)
        return self._unfinished.pop(job)

    def _prepare(self, job: Job, executable: Executable, task: _Arrays) -> _Named:
        if executable.prepare is None:
            return []
        signature = executable.signature
        key = job.key, executable.prepare, signature.prepare_inputs
        if known := self._prepared.get(key):
            return known
        try:
            prepared = [("a prepared buffer", self._harness.create(*p)) for p in signature.prepared]
        except RemoteError as error:
            raise Fault("run_error", f"preparing: {error}") from None
        arguments = [*(task.named[i] for i in signature.prepare_inputs), *prepared]
        function, limit = (
            self.load(executable.prepare, "prepare"),
            self._limits.run(job.operations, None),
        )
        with step("preparing"):
            self._harness.run(function, [array for _, array in arguments], 1, limit)
        self._inspect(arguments)
        return self._prepared.put(key, prepared)

    def _inspect(self, arguments: _Named) -> dict[RemoteArray, State]:
        """Raises Fault if a write fell outside one of them."""
        states = self._harness.inspect([array for _, array in arguments])
        for (name, _), state in zip(arguments, states, strict=True):
            if side := next((text for flag, text in _SIDES.items() if flag in state), None):
                raise Fault("wrong", f"it wrote {side} of {name}")
        return {array: state for (_, array), state in zip(arguments, states, strict=True)}


def _bytes(arrays: _Named) -> int:
    return 2**20 + sum(array.size for _, array in arrays)
