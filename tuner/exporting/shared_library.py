"""The format `so`: one library that runs a whole graph in one call."""

import functools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm
from numpy.typing import NDArray

from search_spaces import ir
from search_spaces.cpu.hardware import host_cpu
from search_spaces.cpu.target import CpuTarget
from search_spaces.ir import PrimFunc
from search_spaces.program import Program
from search_spaces.target import Target
from tuner.errors import InputError
from tuner.exporting.alignment import accept_unaligned
from tuner.exporting.call_plan import CallPlan, TaskCall, plan_calls, size_of
from tuner.exporting.job import Job
from tuner.exporting.library_check import check_library
from tuner.exporting.objects import write_objects
from tuner.exporting.program_check import Built, function_name, functions_of, why_not_run
from tuner.exporting.templating import render
from tuner.graph.task_graph import Graph, Tensor
from tuner.runtime.manifest import ALIGNMENT, ArraySpec, Manifest
from tuner.system.compiler import CompileError, run_tool

DEFAULT_SYMBOL = "kernel"


def write(job: Job, path: Path) -> None:
    target, graph, programs = job.target, job.workload.graph, job.programs()
    assert target.cpu is not None
    plan = plan_calls(graph, job.task_numbers, programs, _Packer(programs, target))
    functions = _functions(programs, plan, graph)
    manifest = Manifest(
        symbol=job.name or DEFAULT_SYMBOL,
        inputs=_specs(graph.inputs),
        outputs=_specs(graph.outputs),
        bindable=tuple(graph.inputs.index(tensor) for tensor in graph.bindable),
        prepare_reads=tuple(_input_alignments("prepare", plan.prepare_calls, functions)),
        state_bytes=plan.state_bytes,
        target=target.key,
        architecture=target.cpu.architecture,
        cpu_flags=target.cpu.required_flags,
        threads=target.threads,
    )
    with tempfile.TemporaryDirectory(dir=path.parent) as name:
        folder = Path(name)
        (folder / "entry.c").write_text(_entry_source(graph, plan, functions, manifest))
        (folder / "manifest.bin").write_bytes(manifest.to_bytes())
        (folder / "weights.bin").write_bytes(plan.weights)
        _link(job.compiler, write_objects(target, functions, folder), folder)
        (folder / "library.so").replace(path)


def check(job: Job, path: Path) -> None:
    check_library(job, path)


class _Packer:
    """A packer of weights, which runs `prepare` here even if the kernels are for another CPU."""

    def __init__(self, programs: Sequence[Program], target: Target) -> None:
        self._programs = programs
        self._target = CpuTarget(host_cpu(), 1) if why_not_run(target) else target

    def __call__(self, number: int, constants: list[NDArray[Any]]) -> list[NDArray[Any]]:
        return Built(self._module, number, self._programs[number]).prepare(constants)

    @functools.cached_property
    def _module(self) -> Any:
        return self._target.build(
            {
                function_name("prepare", number): program.prepare
                for number, program in enumerate(self._programs)
                if program.prepare is not None
            }
        )


def _functions(programs: Sequence[Program], plan: CallPlan, graph: Graph) -> dict[str, PrimFunc]:
    variable = {i for i, tensor in enumerate(graph.inputs) if tensor not in graph.bindable}
    functions = functions_of(programs)
    for number, program in enumerate(programs):
        from_caller = {
            position
            for call in plan.kernel_calls
            if call.task == number
            for position, place in enumerate(call.operands)
            if place.region == "input" and place.index in variable
        }
        functions[function_name("kernel", number)] = accept_unaligned(program.kernel, from_caller)
    return functions


def _input_alignments(
    part: str, calls: Sequence[TaskCall], functions: Mapping[str, PrimFunc]
) -> dict[int, int]:
    """For each input that these calls read, the alignment that the strictest of them assumes."""
    needed: dict[int, int] = {}
    for call in calls:
        params = functions[function_name(part, call.task)].params
        for place, param in zip(call.operands, params, strict=True):
            if place.region == "input":
                alignment = min(int(param.ty.data_alignment), ALIGNMENT)
                needed[place.index] = max(needed.get(place.index, 1), alignment)
    return needed


def _entry_source(
    graph: Graph, plan: CallPlan, functions: Mapping[str, PrimFunc], manifest: Manifest
) -> str:
    return render(
        "entry.c",
        symbol=manifest.symbol,
        threads=manifest.threads,
        alignment=ALIGNMENT,
        inputs=[size_of(tensor) for tensor in graph.inputs],
        outputs=len(graph.outputs),
        plan=plan,
        functions={
            name: [(ir.shape_of(param), tvm.DataType(ir.dtype_of(param))) for param in func.params]
            for name, func in functions.items()
        },
        most_operands=max(len(func.params) for func in functions.values()),
        prepare_alignments=_input_alignments("prepare", plan.prepare_calls, functions),
        kernel_alignments=_input_alignments("kernel", plan.kernel_calls, functions),
    )


def _link(compiler: Sequence[str], objects: Sequence[str], folder: Path) -> None:
    # -Bsymbolic: every library has a kernel0, and each must call its own.
    options = ["-O2", "-fPIC", "-shared", "-Wl,-Bsymbolic", "-o", "library.so"]
    try:
        run_tool([*compiler, *options, "entry.c", *objects, "-lm"], folder)
    except CompileError as reason:
        raise InputError(
            f"{compiler[0]} could not link the library ({reason}); name another compiler with --cc"
        ) from None


def _specs(tensors: Sequence[Tensor]) -> tuple[ArraySpec, ...]:
    """A function may give two parameters one name, and a caller must be able to tell them apart."""
    specs: dict[str, ArraySpec] = {}
    for tensor in tensors:
        name = tensor.name
        while name in specs:
            name += "_"
        specs[name] = ArraySpec(name, tuple(map(int, tensor.shape)), tensor.dtype)
    return tuple(specs.values())
