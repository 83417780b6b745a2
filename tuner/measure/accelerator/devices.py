"""The devices of an accelerator: its simulator, and its own driver here or behind RPC."""

import functools
import hashlib
import platform
from collections.abc import Sequence
from pathlib import Path

from db.location import hide_passwords
from search_spaces.accelerator.description import Description
from search_spaces.accelerator.simulator import simulator_name
from search_spaces.target import Target
from tuner.checking.arrays import GuardedArray
from tuner.checking.kernel_check import Runnable
from tuner.errors import InputError
from tuner.measure.accelerator.library import AcceleratorLibrary
from tuner.measure.accelerator.toolchain import Toolchain
from tuner.measure.device import Artifact, Compiler, Device, MeasureJob
from tuner.measure.options import DeviceOptions, is_remote
from tuner.measure.worker_device import WorkerDevice
from tuner.system.compiler import find_compiler
from tuner.system.machine import local_device_name


def open_accelerator_devices(
    texts: Sequence[str], key: str, description: Description, options: DeviceOptions
) -> list[Device]:
    """By default the simulator or, with a driver, this machine. `key` is the target's."""
    kinds = {"remote" if is_remote(t) else t.lower() for t in texts}
    kinds = {"sim" if kind == simulator_name(description) else kind for kind in kinds}
    if unknown := kinds - {"sim", "local", "remote"}:
        raise InputError(
            f"--device {hide_passwords(min(unknown))!r} cannot run {key}; "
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
        return [LibraryDevice(simulator_name(description), description, options)]
    if kind == "sim":
        raise InputError("--driver takes the simulator's place; leave it or --device sim out")
    suffix = f"+driver-{_digest(options.driver)}"
    if kind == "remote":
        from tuner.measure.remote.devices import open_remote_drivers

        build = functools.partial(
            Toolchain.with_driver, description=description, driver=options.driver
        )
        return open_remote_drivers(texts, options, build, suffix)
    return [LibraryDevice(options.name or local_device_name() + suffix, description, options)]


class LibraryDevice(WorkerDevice):
    """An accelerator whose kernels run here, through its driver or else on the simulator."""

    cores = 1

    def __init__(self, name: str, description: Description, options: DeviceOptions) -> None:
        super().__init__(name, _load, options.limits, "seconds" if options.driver else "cycles")
        self._description, self._options = description, options

    @functools.cached_property
    def compiler(self) -> Compiler:
        command = find_compiler(self._options.cc, platform.machine())
        if self._options.driver is None:
            return Toolchain.with_simulator(command, self._description)
        return Toolchain.with_driver(command, self._description, self._options.driver)

    def require_runnable(self, target: Target) -> None:
        _ = self.compiler

    def _check_limit(self, job: MeasureJob, best: float | None) -> float:
        # `best` may be in cycles, and a simulator or a driver's stand-in is slower than a CPU.
        return 4 * self._limits.run(job.operations, None)


@functools.lru_cache(2)  # a kernel and its `prepare`, since a simulator's memories are large
def _load(artifact: Artifact, name: str) -> Runnable[GuardedArray]:
    library = AcceleratorLibrary(artifact.code)
    return lambda arrays, calls: library.cost(name, [each.tensor for each in arrays], calls)


def _digest(driver: Path) -> str:
    """Times belong to one driver, so that its text is part of the device's name."""
    try:
        if not driver.is_file():
            raise InputError(f"there is no file {driver}; check the path in --driver")
        return hashlib.sha256(driver.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:8]
    except OSError as error:
        raise InputError(f"cannot read {driver}: {error.strerror}; check --driver") from None
