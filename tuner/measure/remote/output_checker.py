"""Draws a task's inputs and checks its outputs, in a worker, for all the devices of a run."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from cachetools import LRUCache

from tuner.measure.device import MeasureJob
from tuner.measure.reference_data import reference_data
from tuner.system.faults import Fault
from tuner.system.limits import Limits, Stop
from tuner.system.workers import Worker

T = TypeVar("T")


@dataclass(frozen=True)
class ArgumentData:
    """The bytes that one parameter holds before the call. `name` is for messages."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    content: bytes
    is_input: bool
    is_output: bool


class OutputChecker:
    """The worker that holds the reference data of remote devices."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._worker, self._lock = Worker(), threading.Lock()
        self._faults: LRUCache[MeasureJob, Fault] = LRUCache(64)

    def arguments(self, job: MeasureJob, stop: Stop) -> dict[int, ArgumentData]:
        return self._call(job, stop, _arguments)

    def mismatch(
        self, job: MeasureJob, outputs: Mapping[int, bytes], error_factor: float, stop: Stop
    ) -> str | None:
        return self._call(job, stop, _mismatch, outputs, error_factor)

    def close(self) -> None:
        self._worker.close()

    def _call(self, job: MeasureJob, stop: Stop, function: Callable[..., T], *arguments: Any) -> T:
        limit = self._limits.reference(job.operations)
        with self._lock:
            if (fault := self._faults.get(job)) is None:
                try:
                    return self._worker.run(limit, stop, function, job, *arguments)
                except Fault as new:
                    fault = self._faults[job] = new.during("computing the reference")
            raise Fault(fault.status, fault.text, rejected=True)  # it is no candidate's fault


def _arguments(job: MeasureJob) -> dict[int, ArgumentData]:
    data = reference_data(job)
    return {
        i: ArgumentData(
            data.names[i],
            values.shape,
            str(values.dtype),
            values.tobytes(),
            i in data.inputs,
            i in data.expected.poison,
        )
        for i, values in data.before_the_call.items()
    }


def _mismatch(job: MeasureJob, outputs: Mapping[int, bytes], error_factor: float) -> str | None:
    expected = reference_data(job).expected
    arrays = {
        i: np.frombuffer(outputs[i], like.dtype).reshape(like.shape)
        for i, like in expected.poison.items()
    }
    return expected.mismatch(arrays, error_factor=error_factor)
