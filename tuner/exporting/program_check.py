"""Runs what was rebuilt from an exported file, and compares it with each task's reference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm

from search_spaces import ir
from search_spaces.accelerator.target import AcceleratorTarget
from search_spaces.cpu.target import CpuTarget
from search_spaces.ir import Buffer, PrimFunc
from search_spaces.program import Program
from search_spaces.target import Target
from search_spaces.task import Task
from tuner.checking.arrays import GuardedArray
from tuner.checking.error_bounds import Array
from tuner.checking.reference import expect, make_inputs
from tuner.errors import ScheduleError
from tuner.exporting.job import Job
from tuner.measure.accelerator.library import simulated
from tuner.runtime.manifest import why_not_runnable

#: Any but the seed of tuning, so that a schedule which was right by luck is tried anew.
SEED = 0x0E7907


@dataclass(frozen=True, eq=False)
class Built:
    """The functions of the task with this number, in a compiled module."""

    module: Any
    number: int
    program: Program

    def prepare(self, constants: Sequence[Array]) -> list[Array]:
        if self.program.prepare is None:
            return []
        return self._call("prepare", constants, [*map(_blank, self.program.prepared)])

    def run(self, inputs: Mapping[int, Array], poison: Mapping[int, Array]) -> dict[int, Array]:
        program = self.program
        prepared = self.prepare([inputs[i] for i in program.prepare_inputs])
        operands = [*(inputs[i] for i in program.kernel_inputs), *prepared]
        outputs = [GuardedArray.holding(poison[i]) for i in program.outputs]
        return dict(zip(program.outputs, self._call("kernel", operands, outputs), strict=True))

    def _call(self, part: str, inputs: Sequence[Array], outputs: list[GuardedArray]) -> list[Array]:
        arrays = [*map(GuardedArray.holding, inputs), *outputs]
        self.module[function_name(part, self.number)](*(array.tensor for array in arrays))
        if side := next(filter(None, (array.breach() for array in arrays)), None):
            raise ScheduleError(f"{part} {self.number} wrote {side} of an array")
        if not all(array.holds(given.copy()) for array, given in zip(arrays, inputs, strict=False)):
            raise ScheduleError(f"{part} {self.number} changed one of its inputs")
        return [output.array for output in outputs]


def function_name(part: str, number: int) -> str:
    return f"{part}{number}"


def functions_of(programs: Sequence[Program]) -> dict[str, PrimFunc]:
    return {
        function_name(part, number): func
        for number, program in enumerate(programs)
        for part, func in (("kernel", program.kernel), ("prepare", program.prepare))
        if func is not None
    }


def why_not_run(target: Target) -> str | None:
    if not isinstance(target, CpuTarget):
        return None  # its simulator runs anywhere
    return why_not_runnable(target.cpu.architecture, target.cpu.required_flags)


def check_programs(job: Job, programs: Sequence[Program], *, pipeline: str | None = None) -> None:
    """Builds one program for each task and, if this machine can, runs them.

    `pipeline` names one of TVM's. It builds a CPU's programs, as the reader of the file will.
    """
    functions = functions_of(programs)
    if pipeline and isinstance(job.target, CpuTarget):
        named = {name: func.with_attr("global_symbol", name) for name, func in functions.items()}
        module = tvm.tirx.build(tvm.IRModule(named), job.target.tvm_target, pipeline=pipeline)
    elif isinstance(job.target, AcceleratorTarget):
        module = simulated(job.target.description, functions)
    else:
        module = job.target.build(functions)
    if why_not_run(job.target) is None:
        check_tasks(job, module, programs)


def check_tasks(job: Job, module: Any, programs: Sequence[Program]) -> None:
    for number, (distinct, program) in enumerate(zip(job.workload.tasks, programs, strict=True)):
        inputs = make_inputs(distinct.task, SEED)
        checked_run(job, Built(module, number, program), distinct.task, inputs)


def checked_run(
    job: Job, built: Built, task: Task, inputs: Mapping[int, Array]
) -> dict[int, Array]:
    """The outputs, by their positions. Raises ScheduleError if they are not the reference's."""
    expected = expect(task, inputs)
    outputs = built.run(inputs, expected.poison)
    factor = job.candidates[built.number].variant.error_factor
    if mismatch := expected.mismatch(outputs, error_factor=factor):
        raise ScheduleError(f"in {job.workload.tasks[built.number].record.label}, {mismatch}")
    return outputs


def _blank(buffer: Buffer) -> GuardedArray:
    return GuardedArray(ir.shape_of(buffer), ir.dtype_of(buffer))
