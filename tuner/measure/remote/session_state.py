"""What one session holds on the device: the tasks' arrays and the kernels that are being tried."""

import math
from collections.abc import Mapping, Sequence

from cachetools import LRUCache

from tuner.checking.kernel_check import ArrayState, BoundArray, CheckedKernel, Runnable, TaskArrays
from tuner.errors import InputError
from tuner.measure import timing
from tuner.measure.builder import step
from tuner.measure.device import Artifact, Executable, MeasureJob
from tuner.measure.reference_data import KEPT_PREPARED_BYTES, KEPT_TASK_BYTES
from tuner.measure.remote.connection import Connection
from tuner.measure.remote.harness import Harness, RemoteArray, RemoteFunction
from tuner.measure.remote.output_checker import ArgumentData, OutputChecker
from tuner.measure.remote.session import RemoteError
from tuner.system.caches import sized_cache
from tuner.system.faults import Fault
from tuner.system.limits import Limits

_KEPT_FUNCTIONS = 32
_Uploads = Mapping[int, tuple[ArgumentData, RemoteArray]]


class RemoteArrays(TaskArrays[RemoteArray]):
    """A task's arrays in a server's memory.

    The device keeps the outputs that were last approved, so equal ones need no download.
    """

    def __init__(
        self, job: MeasureJob, uploads: _Uploads, harness: Harness, checker: OutputChecker
    ) -> None:
        super().__init__(
            {i: array for i, (_, array) in uploads.items()},
            {i: data.name for i, (data, _) in uploads.items()},
            updates_in_place=any(data.is_input and data.is_output for data, _ in uploads.values()),
        )
        self.bytes = 2**21 + 2 * sum(array.size for array in self.arrays.values())
        self._job, self._harness, self._checker = job, harness, checker
        self._outputs = {i: array for i, (data, array) in uploads.items() if data.is_output}
        #: The approved outputs are right for this error factor and above.
        self._approved_factor = math.inf

    def allocate(self, shape: tuple[int, ...], dtype: str) -> RemoteArray:
        try:
            return self._harness.create(shape, dtype)
        except RemoteError as error:
            raise Fault("run_error", f"preparing: {error}") from None

    def poison_outputs(self) -> None:
        self._harness.restore(list(self._outputs.values()))

    def inspect(self, arguments: Sequence[BoundArray[RemoteArray]]) -> list[ArrayState]:
        return self._harness.inspect([each.array for each in arguments])

    def mismatch(self, error_factor: float) -> str | None:
        harness, arrays = self._harness, list(self._outputs.values())
        if error_factor >= self._approved_factor and all(
            ArrayState.AS_APPROVED in state for state in harness.inspect(arrays)
        ):
            return None
        outputs = {i: harness.download(array) for i, array in self._outputs.items()}
        stop = harness.session.channel.stop
        if text := self._checker.mismatch(self._job, outputs, error_factor, stop):
            return text
        harness.approve(arrays)
        self._approved_factor = error_factor
        return None


class SessionState:
    """The arrays and functions that one session has put on the device."""

    def __init__(
        self, connection: Connection, threads: int, checker: OutputChecker, limits: Limits
    ) -> None:
        self.connection = connection
        self._harness, self._checker, self._limits = connection.harness, checker, limits
        self._tasks: LRUCache[MeasureJob, RemoteArrays] = sized_cache(
            KEPT_TASK_BYTES, lambda t: t.bytes
        )
        self._prepared: LRUCache[object, list[BoundArray[RemoteArray]]] = sized_cache(
            KEPT_PREPARED_BYTES, lambda made: 2**20 + sum(each.array.size for each in made)
        )
        self._functions: LRUCache[tuple[Artifact, str], RemoteFunction] = LRUCache(_KEPT_FUNCTIONS)
        self._unfinished: dict[MeasureJob, _Uploads] = {}
        self._harness.begin(timing.thread_pool_settings(threads))

    def set_up(self, job: MeasureJob) -> RemoteArrays:
        """Uploads the task's inputs, unless this session has them."""
        if job not in self._tasks:
            try:
                uploads = self._upload(job)
            except RemoteError as error:
                raise InputError(
                    f"the device cannot hold the task ({error}); use smaller sizes"
                ) from None
            self._tasks[job] = RemoteArrays(job, uploads, self._harness, self._checker)
        return self._tasks[job]

    def check(self, job: MeasureJob, executable: Executable, best: float | None) -> CheckedKernel:
        """Raises Fault if the kernel cannot be loaded, or is wrong."""
        arrays, signature = self.set_up(job), executable.signature
        limit = self._limits.run(job.operations, best)
        kernel = self._runnable(executable.kernel, "kernel", "running", limit)
        prepared = []
        if executable.prepare is not None:
            if (key := (job.key, executable.prepare_key)) not in self._prepared:
                limit = self._limits.run(job.operations, None)
                prepare = self._runnable(executable.prepare, "prepare", "preparing", limit)
                self._prepared[key] = arrays.prepare(prepare, signature)
            prepared = self._prepared[key]
        return arrays.check(kernel, signature, prepared, executable.error_factor)

    def _runnable(
        self, artifact: Artifact, name: str, doing: str, limit: float
    ) -> Runnable[RemoteArray]:
        """`doing` and `limit` are for its first call. Later calls are those that time it."""
        function = self._load(artifact, name)

        def run(arrays: Sequence[RemoteArray], calls: int) -> float:
            nonlocal doing, limit
            with step(doing):
                seconds = self._harness.run(function, arrays, calls, limit)
            if doing != "timing":
                doing, limit = "timing", self._limits.timing(seconds)
            return seconds

        return run

    def _load(self, artifact: Artifact, name: str) -> RemoteFunction:
        if (artifact, name) not in self._functions:
            library = self.connection.linker.linked(artifact.code)
            try:
                self._functions[artifact, name] = self._harness.load(library, name)
            except RemoteError as error:
                raise Fault("build_error", f"the device cannot load it: {error}") from None
        return self._functions[artifact, name]

    def _upload(self, job: MeasureJob) -> _Uploads:
        """A batch may end before a slow device has the inputs, so the next one goes on."""
        if job not in self._unfinished:
            arguments = self._checker.arguments(job, self._harness.session.channel.stop).items()
            created = {i: (a, self._harness.create(a.shape, a.dtype)) for i, a in arguments}
            self._unfinished = {job: created}
        for argument, array in self._unfinished[job].values():
            self._harness.upload(array, argument.content)
        return self._unfinished.pop(job)
