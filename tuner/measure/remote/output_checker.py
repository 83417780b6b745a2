"""Draws a task's inputs and judges its outputs, in a worker, for all the devices of a run."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tuner.measure.device import Job
from tuner.measure.reference_data import KEPT_TASK_BYTES, WorkedExample
from tuner.system.faults import Fault
from tuner.system.limits import Limits, Stop
from tuner.system.recent import Recent
from tuner.system.workers import Worker

T = TypeVar("T")


@dataclass(frozen=True)
class Argument:
    """What one parameter holds before the call. `name` is for messages."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    content: bytes
    is_input: bool
    is_output: bool


class Judge:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._worker, self._lock = Worker(), threading.Lock()
        self._faults: Recent[Job, Fault] = Recent(64)

    def arguments(self, job: Job, stop: Stop) -> dict[int, Argument]:
        return self._call(job, stop, _arguments)

    def mismatch(
        self, job: Job, outputs: Mapping[int, bytes], error_factor: float, stop: Stop
    ) -> str | None:
        return self._call(job, stop, _mismatch, outputs, error_factor)

    def close(self) -> None:
        self._worker.close()

    def _call(self, job: Job, stop: Stop, function: Callable[..., T], *arguments: Any) -> T:
        limit = self._limits.reference(job.operations)
        with self._lock:
            if (fault := self._faults.get(job)) is None:
                try:
                    return self._worker.run(limit, stop, function, job, *arguments)
                except Fault as new:
                    fault = self._faults.put(job, new.during("computing the reference"))
            raise Fault(fault.status, fault.text)


_examples: Recent[Job, WorkedExample] = Recent(KEPT_TASK_BYTES, lambda example: example.bytes)


def _example(job: Job) -> WorkedExample:
    return _examples.get(job) or _examples.put(job, WorkedExample(job))


def _arguments(job: Job) -> dict[int, Argument]:
    example = _example(job)
    return {
        i: Argument(
            example.names[i],
            values.shape,
            str(values.dtype),
            values.tobytes(),
            i in example.inputs,
            i in example.expected.poison,
        )
        for i, values in example.before_the_call.items()
    }


def _mismatch(job: Job, outputs: Mapping[int, bytes], error_factor: float) -> str | None:
    expected = _example(job).expected
    arrays = {
        i: np.frombuffer(outputs[i], like.dtype).reshape(like.shape)
        for i, like in expected.poison.items()
    }
    return expected.mismatch(arrays, error_factor=error_factor)
