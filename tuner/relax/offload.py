"""Runs a Relax module's matmuls and convolutions on an accelerator, or on its simulator."""

import functools
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from db import Store
from search_spaces import ir
from search_spaces.accelerator.layers.layer import listed_layers
from search_spaces.accelerator.layers.space import LayerSpace
from search_spaces.accelerator.simulator import simulator_source
from search_spaces.accelerator.templating import driver_header
from search_spaces.accelerator.tiled import TiledContractionSpace
from search_spaces.analysis import is_contraction
from search_spaces.errors import NotApplicable
from search_spaces.ir import PrimFunc
from search_spaces.program import Program
from search_spaces.target import Target
from search_spaces.task import Task
from search_spaces.templating import Templates
from tuner.errors import InputError
from tuner.graph.identity import workload_id
from tuner.measure.devices import open_devices
from tuner.measure.options import DeviceOptions
from tuner.measure.tvm_targets import stored_device
from tuner.relax.calls import Lowered
from tuner.relax.external_modules import compile_c, with_library
from tuner.relax.replacer import replace_tasks
from tuner.relax.stored import StoredSchedules, opened
from tuner.schedules.lookups import Report
from tuner.schedules.spaces import default_candidate
from tuner.schedules.targets import open_target
from tuner.system.compiler import find_compiler
from tuner.system.paths import expand_home

_TEMPLATES = Templates("tuner.relax")


@tvm.transform.module_pass(opt_level=0, name="tuner.Offload")
class Offload:
    """A pass that moves each matmul and convolution that `target` can run into generated C.

    That C is compiled into the module with the simulator, or with `driver`. A task gets its tuned
    schedule, or else the default one. The options are those of `tuner tune`, and `device` says
    whose results are used. Afterwards, `report` has hits and misses.
    """

    def __init__(
        self,
        target: str | os.PathLike[str],
        db: str | os.PathLike[str] | None = None,
        *,
        device: str | None = None,
        driver: str | os.PathLike[str] | None = None,
        cc: str | None = None,
    ) -> None:
        found = open_target(os.fspath(target), 1)
        if found.accelerator is None:
            raise InputError(f"{target} is a CPU; use tuner.relax.ApplySchedules for it")
        self._target, self._db, self._compiler = found, db, find_compiler(cc, None)
        self._driver = None if driver is None else expand_home(driver)
        if device is None or (device.strip().lower() == "local" and driver is not None):
            (default,) = open_devices([], found, DeviceOptions(driver=self._driver))
            default.close()
            device = default.name
        self._device = stored_device(device, found)
        self.report = Report()

    def transform_module(self, module: Any, _context: Any) -> Any:
        with opened(self._db) as store:
            schedules = _AcceleratorSchedules(store, self._target, self._device)
            module = replace_tasks(module, schedules)
        self.report = schedules.report
        if not schedules.kernels:
            return module
        library = _compile(self._compiler, self._target, schedules.kernels, self._driver)
        return with_library(module, library)


class _AcceleratorSchedules(StoredSchedules):
    """The stored winners and default schedules for an accelerator. `kernels` has those used."""

    def __init__(self, store: Store | None, target: Target, device: str) -> None:
        super().__init__(store, target, device)
        self.kernels: dict[str, PrimFunc] = {}
        self._lowered: dict[str, Lowered] = {}
        self._refusal = functools.cache(functools.partial(_refusal, target))

    def is_tuned(self, task: Task) -> bool:
        return self.is_offered(task) and super().is_tuned(task)

    def is_offered(self, task: Task) -> bool:
        return _has_contraction(task) and self._refusal(task) is None

    def lowered(self, name: str, task: Task) -> Lowered | None:
        if not self.is_offered(task):
            if _has_contraction(task):
                self.miss(name, f"it stays on the host, because {self._refusal(task)}", task)
            return None
        program = self.program(name, task, instead="offloaded with the default schedule")
        symbol = workload_id(task).replace("-", "_")
        if symbol not in self._lowered:
            program = program or default_candidate(task, self.target).program(task, self.target)
            self.kernels[symbol] = program.kernel
            self._lowered[symbol] = Lowered(program, _caller(f"tuner_call_{symbol}", program))
        return self._lowered[symbol]


def _has_contraction(task: Task) -> bool:
    try:
        return any(map(is_contraction, task.stages)) or bool(listed_layers(task.func))
    except NotApplicable:
        return False


def _refusal(target: Target, task: Task) -> str | None:
    has_rows = target.accelerator is not None and target.accelerator.has_rows
    try:
        (LayerSpace if has_rows else TiledContractionSpace)(task, target)
    except NotApplicable as reason:
        return str(reason)
    return None


def _caller(symbol: str, program: Program) -> PrimFunc:
    params = [
        tirx.decl_buffer(ir.shape_of(param), ir.dtype_of(param), f"array{position}")
        for position, param in enumerate(program.kernel.params)
    ]
    inputs = len(params) - len(program.outputs)
    pointers = [param.access_ptr("r" if i < inputs else "w") for i, param in enumerate(params)]
    failed = tirx.call_extern("int32", symbol, *pointers) != 0
    body = tirx.IfThenElse(failed, tirx.Evaluate(tirx.tvm_throw_last_error()), None)
    return tirx.PrimFunc(params, body).with_attr("s_tir", True)


def _compile(
    compiler: Sequence[str],
    target: Target,
    kernels: Mapping[str, PrimFunc],
    driver: Path | None,
) -> Any:
    description = target.accelerator
    assert description is not None
    entries = _TEMPLATES.render("entries.c", source=target.build(kernels))
    with tempfile.TemporaryDirectory(prefix="tuner-") as name:
        folder = Path(name)
        (folder / "driver.h").write_text(driver_header(description))
        (folder / "kernels.c").write_text(entries)
        # Hidden, so that a driver's `load` or `sync` is not taken for the C library's.
        command = [*compiler, "-fvisibility=hidden", f"-I{folder}"]
        if driver is None:
            driver = folder / "sim.c"
            driver.write_text(simulator_source(description))
            command.append("-DTUNER_SIMULATED")
        needed = [call.function for _, call in description.calls()]
        return compile_c(command, [folder / "kernels.c", driver], needed)
