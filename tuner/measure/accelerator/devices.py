"""The devices of an accelerator: its simulator, and its own driver here or behind RPC."""

import contextlib
import functools
import hashlib
import platform
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from db.location import hide_passwords
from db.records import Unit
from search_spaces.accelerator.description import Description
from search_spaces.accelerator.target import AcceleratorTarget
from search_spaces.accelerator.templating import SIMULATOR_VERSION
from search_spaces.target import Target
from tuner.errors import InputError
from tuner.measure.accelerator import runner
from tuner.measure.accelerator.toolchain import Toolchain
from tuner.measure.builder import step
from tuner.measure.device import Compiler, Device, Executable, Job, Timings
from tuner.measure.options import DeviceOptions
from tuner.system.compiler import find_compiler
from tuner.system.faults import Fault, retry_on_crash
from tuner.system.limits import Stop
from tuner.system.machine import local_device_name
from tuner.system.machine_lock import hold
from tuner.system.workers import Worker

T = TypeVar("T")
SIMULATOR_NAME = f"sim-v{SIMULATOR_VERSION}"
_REMOTE = ("rpc://", "tracker://")


def open_accelerator_devices(
    texts: Sequence[str], target: Target, options: DeviceOptions
) -> list[Device]:
    """By default the simulator or, with a driver, this machine."""
    assert isinstance(target, AcceleratorTarget)
    kinds = {"remote" if t.lower().startswith(_REMOTE) else t.lower() for t in texts}
    kinds = {"sim" if kind == SIMULATOR_NAME else kind for kind in kinds}
    if unknown := kinds - {"sim", "local", "remote"}:
        raise InputError(
            f"--device {hide_passwords(min(unknown))!r} cannot run {target.key}; "
            "give sim, or with --driver give local, rpc://HOST:PORT or tracker://HOST:PORT/KEY"
        )
    if len(kinds) > 1:
        raise InputError("sim, local and remote devices cannot measure together; give one kind")
    kind = next(iter(kinds), "local" if options.driver else "sim")
    if options.driver is None:
        if kind != "sim":
            raise InputError(
                f"--device {texts[0]} needs the accelerator's driver; give --driver FILE.c, or "
                "for stored results the device's name from `tuner db best`"
            )
        if options.name is not None:
            raise InputError("the simulator keeps its own name; leave --device-name out")
        return [LibraryDevice(SIMULATOR_NAME, target.description, options)]
    if kind == "sim":
        raise InputError("--driver takes the simulator's place; leave it or --device sim out")
    suffix = f"+driver-{_digest(options.driver)}"
    if kind == "remote":
        return _remote_devices(texts, target.description, options, options.driver, suffix)
    return [
        LibraryDevice(options.name or local_device_name() + suffix, target.description, options)
    ]


class LibraryDevice:
    """Runs libraries in one worker. Without a driver in its options, it is the simulator."""

    cores = 1

    def __init__(self, name: str, description: Description, options: DeviceOptions) -> None:
        self.name, self._description, self._options = name, description, options
        self._is_simulated = options.driver is None
        self.unit: Unit = "cycles" if self._is_simulated else "seconds"
        self.shares_cores = not self._is_simulated
        self._worker, self._lock = Worker(), threading.RLock()

    @functools.cached_property
    def compiler(self) -> Compiler:
        command = find_compiler(self._options.cc, platform.machine())
        if self._options.driver is None:
            return Toolchain.with_simulator(command, self._description)
        return Toolchain.with_driver(command, self._description, self._options.driver)

    def require_runnable(self, target: Target) -> None:
        _ = self.compiler

    def preload(self, job: Job, executable: Executable | None, stop: Stop) -> None:
        if executable is None:
            with self._lock, contextlib.suppress(Fault):
                self._worker.retire_if_old()
                self._set_up(job, stop)

    def run(self, job: Job, executable: Executable, best: float | None, stop: Stop) -> Timings:
        arguments = executable, best, self._is_simulated
        return retry_on_crash(lambda: self._call(job, 0, stop, runner.measure, *arguments))

    def compare(
        self, job: Job, executables: Sequence[Executable], seconds: float, stop: Stop
    ) -> list[Timings | Fault]:
        results: dict[Executable, Timings | Fault] = {}
        for each in dict.fromkeys(executables):
            try:
                results[each] = self.run(job, each, None, stop)
            except Fault as fault:
                results[each] = fault
        right = [each for each, result in results.items() if not isinstance(result, Fault)]
        if right and not self._is_simulated:  # cycles are the same every time
            limit = seconds + 8 * len(right) * self._options.limits.run(job.operations, None)
            try:
                timings = self._call(job, limit, stop, runner.compare, right, seconds)
                results.update(zip(right, timings, strict=True))
            except Fault as fault:
                results.update(dict.fromkeys(right, fault))
        return [results[each] for each in executables]

    def close(self) -> None:
        self._worker.close()

    def _set_up(self, job: Job, stop: Stop) -> None:
        self._worker.start(stop)
        with hold(stop, exclusive=False), step("computing the reference"):
            limit = self._options.limits.reference(job.operations)
            self._worker.call(limit, stop, runner.set_up, job)

    def _call(
        self, job: Job, extra: float, stop: Stop, function: Callable[..., T], *arguments: Any
    ) -> T:
        limit = extra + 4 * self._options.limits.run(job.operations, None)
        with self._lock:
            self._set_up(job, stop)
            try:
                with hold(stop, exclusive=self.shares_cores), step("running"):
                    return self._worker.call(limit, stop, function, job, *arguments)
            except Fault:
                self._worker.close()  # a kernel that is wrong may have written anywhere
                raise


def _remote_devices(
    texts: Sequence[str],
    description: Description,
    options: DeviceOptions,
    driver: Path,
    suffix: str,
) -> list[Device]:
    from tuner.measure.remote.devices import open_remote_devices

    # Only the servers can say which compiler is needed, so ours is set once they have answered.
    devices: list[Any] = open_remote_devices(texts, options)
    with contextlib.ExitStack() as on_error:
        for device in devices:
            on_error.callback(device.close)
        toolchain = Toolchain.with_driver(devices[0].compiler.command, description, driver)
        on_error.pop_all()
    for device in devices:
        device.compiler, device.name = toolchain, options.name or device.name + suffix
    return devices


def _digest(driver: Path) -> str:
    """Times belong to one driver, so that its text is part of the device's name."""
    try:
        if not driver.is_file():
            raise InputError(f"there is no file {driver}; check the path in --driver")
        return hashlib.sha256(driver.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:8]
    except OSError as error:
        raise InputError(f"cannot read {driver}: {error.strerror}; check --driver") from None
