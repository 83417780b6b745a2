"""Builds the schedules of a file with plain TVM for this machine, and compares their results."""

from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from search_spaces import ir
from search_spaces.cpu.hardware import host_cpu
from search_spaces.ir import PrimFunc
from search_spaces.program import Program
from search_spaces.task import Task
from tuner.checking.host_arrays import RECHECK_SEED, check_program
from tuner.checking.reference import count_operations, expect, make_inputs, require_memory
from tuner.errors import ScheduleError
from tuner.lint.recording import Recording, record_file
from tuner.system.limits import Limits


class _WithoutIntrinsics(s_tir.Schedule):
    """A schedule that only makes a block where it is asked to tensorize."""

    def tensorize(self, block_or_loop: Any, *_: Any, **__: Any) -> None:
        if isinstance(block_or_loop, s_tir.schedule.LoopRV):
            self.blockize(block_or_loop)


def seconds_to_check(path: Path, member: str | None) -> float:
    """After how long `check_file` counts as hung."""
    tasks = [task for recording in record_file(path, member) for _, task in _tasks(recording)]
    return Limits().build + sum(2 * Limits().reference(count_operations(task)) for task in tasks)


def check_file(path: Path, member: str | None) -> list[str]:
    """Raises Fault for a wrong result. Returns what had to be stood in for."""
    caveats = []
    for recording in record_file(path, member):
        if recording.failure:
            raise ScheduleError(recording.failure[1])
        schedule = s_tir.Schedule(recording.module, seed=1)
        recording.trace.apply_to_schedule(schedule, remove_postproc=False)
        if any(_calls_out(schedule.mod[name]) for name, _ in _tasks(recording)):
            schedule = _WithoutIntrinsics(recording.module, seed=1)
            recording.function(schedule)
            caveats.append("each intrinsic's description in place of its external call")
        for name, task in _tasks(recording):
            func = schedule.mod[name]
            if any(each.thread_binding is not None for each in ir.collect(func.body, tirx.For)):
                func = _on_one_thread(func)
                caveats.append("GPU threads as plain loops")
            _compare(task, func)
    return list(dict.fromkeys(caveats))


def _tasks(recording: Recording) -> list[tuple[str, Task]]:
    """The functions that the schedule names."""
    steps = recording.trace.insts
    tasks = []
    for name in sorted({str(step.attrs[1]) for step in steps if step.kind.name == "GetSBlock"}):
        func = recording.module[name]
        if not all(ir.is_buffer(p) and not ir.variables_in(p.shape) for p in func.params):
            raise ScheduleError(f"{name} needs fixed sizes, and buffers as its only parameters")
        tasks.append((name, Task.of(func)))
    return tasks


def _calls_out(func: PrimFunc) -> bool:
    names = {ir.call_name(call) or "" for call in ir.collect(func.body, tvm.ir.Call)}
    return any("extern" in name or "packed" in name for name in names)


def _on_one_thread(func: PrimFunc) -> PrimFunc:
    def serial(loop: Any) -> Any:
        if loop.thread_binding is None:
            return loop
        return ir.replace_loop(loop, kind=tirx.ForKind.SERIAL, thread_binding=None)

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, serial)))


def _compare(task: Task, func: PrimFunc) -> None:
    if _calls_out(func):
        raise ScheduleError("the module calls an external function, which cannot be run here")
    require_memory(task)
    ordered = [func.params[i] for i in (*task.inputs, *task.outputs)]
    kernel = tirx.PrimFunc(ordered, func.body, func.ret_type, func.attrs)
    module = tvm.tirx.build(
        tvm.IRModule({"kernel": kernel.with_attr("global_symbol", "kernel")}),
        tvm.target.Target(host_cpu().tvm_options),
    )
    inputs, program = make_inputs(task, RECHECK_SEED), Program(kernel, task.inputs, task.outputs)
    check_program(program, lambda name: module[name], inputs, expect(task, inputs))
