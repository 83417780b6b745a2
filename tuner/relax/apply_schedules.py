"""Applies what `tuner tune` stored to a Relax module for a CPU."""

import os
import re
from typing import Any

import tvm

from db import Store
from search_spaces.cpu.target import CpuTarget
from search_spaces.program import Program
from search_spaces.task import Task
from tuner.measure.tvm_targets import cpu_target, stored_device
from tuner.relax.calls import Lowered
from tuner.relax.external_modules import libraries_of, with_library
from tuner.relax.replacer import replace_tasks
from tuner.relax.stored import StoredSchedules, opened
from tuner.schedules.lookups import Report


@tvm.transform.module_pass(opt_level=0, name="tuner.ApplySchedules")
class ApplySchedules:
    """A pass that gives each tuned task its checked winner, and leaves the others as they are.

    The options are those of `tuner tune`. `target` may also be TVM's, and is by default that of
    the enclosing `with target:`, or else this machine. Afterwards, `report` has hits and misses.
    """

    def __init__(
        self,
        db: str | os.PathLike[str] | None = None,
        *,
        target: Any = None,
        device: str | None = None,
        threads: int | None = None,
    ) -> None:
        self._db, self._target, self._device, self._threads = db, target, device, threads
        self.report = Report()

    def transform_module(self, module: Any, _context: Any) -> Any:
        target = cpu_target(self._target, self._threads)
        with opened(self._db) as store:
            prefix = f"tuner{len(libraries_of(module))}"
            schedules = _CpuSchedules(store, target, stored_device(self._device, target), prefix)
            module = replace_tasks(module, schedules)
        self.report = schedules.report
        if not schedules.symbols:
            return module
        # Compiled here, as tuning did: TVM's own lowering would lose the speed of remainders.
        kernels = {symbol: program.kernel for program, symbol in schedules.symbols.items()}
        return with_library(module, target.build(kernels))


class _CpuSchedules(StoredSchedules):
    """The stored winners for a CPU. `symbols` names the function of each that was used."""

    def __init__(self, store: Store | None, target: CpuTarget, device: str, prefix: str) -> None:
        super().__init__(store, target, device)
        self._prefix = prefix
        self.symbols: dict[Program, str] = {}

    def is_offered(self, task: Task) -> bool:
        return self.is_tuned(task)

    def lowered(self, name: str, task: Task) -> Lowered | None:
        if (program := self.program(name, task)) is None:
            return None
        symbol = re.sub(r"\W", "_", f"{self._prefix}_{len(self.symbols)}_{name}", flags=re.ASCII)
        return Lowered(program, self.symbols.setdefault(program, symbol))
