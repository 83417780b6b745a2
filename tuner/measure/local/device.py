"""This machine's CPU as a device."""

import functools
import time
from collections.abc import Sequence

import tvm

from search_spaces.cpu.hardware import cpu_of, host_architecture, host_flags, missing_flags
from search_spaces.target import Target
from tuner.checking.arrays import GuardedArray
from tuner.checking.kernel_check import Runnable
from tuner.errors import InputError
from tuner.measure.device import Artifact
from tuner.measure.local.code import load_code, local_compiler
from tuner.measure.timing import SAMPLE_SECONDS
from tuner.measure.worker_device import WorkerDevice
from tuner.system.limits import Limits
from tuner.system.machine import available_cores, local_device_name

#: Below this, a call is timed by TVM's own loop, since Python's overhead would show.
SHORT_CALL_SECONDS = 2e-4
KEPT_MODULES = 48


class LocalDevice(WorkerDevice):
    """This machine's CPU."""

    def __init__(self, limits: Limits, name: str | None = None) -> None:
        super().__init__(name or local_device_name(), _load, limits)
        self.cores, self.compiler = available_cores(), local_compiler()

    def require_runnable(self, target: Target) -> None:
        fix = "use --target host, or a --device that can"
        if target.architecture != host_architecture():
            raise InputError(f"this {host_architecture()} machine cannot run {target.key}; {fix}")
        if missing := missing_flags(cpu_of(target), host_flags()):
            lacks = ", ".join(missing)
            raise InputError(f"this machine lacks {lacks}, so it cannot run {target.key}; {fix}")


@functools.lru_cache(KEPT_MODULES)
def _load(artifact: Artifact, name: str) -> Runnable[GuardedArray]:
    module = load_code(artifact.code, name)

    def run(arrays: Sequence[GuardedArray], calls: int) -> float:
        tensors = [each.tensor for each in arrays]
        if calls > SAMPLE_SECONDS / SHORT_CALL_SECONDS:
            timer = module.time_evaluator(name, tvm.cpu(), number=calls, repeat=1)
            return max(float(timer(*tensors).mean), 1e-10)
        function = module[name]
        start = time.perf_counter()
        for _ in range(calls):
            function(*tensors)
        return (time.perf_counter() - start) / calls

    return run
