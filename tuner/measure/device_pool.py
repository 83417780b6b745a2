"""Which devices can take work now, during one batch."""

from collections.abc import Sequence
from concurrent.futures import Executor, Future
from typing import Any

from tuner.measure.device import Device, MeasureJob
from tuner.system.faults import DeviceLost, Reconnecting
from tuner.system.limits import Stop


class DevicePool:
    """The devices of a batch. Each gets work once it is ready, so one that is away delays none."""

    def __init__(
        self, devices: Sequence[Device], threads: Executor, job: MeasureJob, stop: Stop
    ) -> None:
        self.idle: list[Device] = []
        self.preparing: dict[Future[Any], Device] = {}
        self._threads, self._job, self._stop = threads, job, stop
        self._left = len(devices)
        for device in devices:
            self._prepare(device)

    def prepared(self, future: Future[Any]) -> None:
        self.take_back(self.preparing.pop(future), future)

    def take_back(self, device: Device, work: Future[Any]) -> bool:
        """Whether the finished work has a result. Raises DeviceLost when the last device is."""
        error = work.exception()
        if error is None:
            self.idle.append(device)
        elif isinstance(error, Reconnecting):
            self._prepare(device)
        elif isinstance(error, DeviceLost) and self._left > 1:
            self._left -= 1
        else:
            raise error
        return error is None

    def _prepare(self, device: Device) -> None:
        self.preparing[self._threads.submit(device.preload, self._job, None, self._stop)] = device
