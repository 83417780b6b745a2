"""The format `c` for a CPU: a folder with a header, both libraries, a module and a self-test."""

import ast
import inspect
import keyword
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType

import numpy as np

from tuner.checking.error_bounds import Array
from tuner.checking.reference import expect
from tuner.errors import InputError, ScheduleError
from tuner.exporting.c_arrays import DEFAULT_NAME, WARNINGS, little_endian, tolerance
from tuner.exporting.call_plan import data_of
from tuner.exporting.job import Job
from tuner.exporting.library_check import check_library, graph_inputs
from tuner.exporting.library_sources import interface_values
from tuner.exporting.program_check import why_not_run
from tuner.exporting.shared_library import compiled, why_not_symbol
from tuner.exporting.templating import render
from tuner.graph.task_graph import Graph, Tensor
from tuner.runtime import binding, manifest
from tuner.system.compiler import CompileError, run_tool
from tuner.system.output import GENERATED

#: How much further a result may be from the reference's than from the same kernels' on this CPU.
_REFERENCE_SLACK = 8


def write(job: Job, folder: Path) -> None:
    name = _checked_name(job.name or DEFAULT_NAME)
    with compiled(job, name, folder) as linker:
        linker.link_shared(folder / f"lib{name}.so")
        linker.link_static(folder / f"lib{name}.a")
        (linker.folder / "library.h").replace(folder / f"{name}.h")
    sources = [_without_our_imports(module) for module in (manifest, binding)]
    for file, text in {
        f"{name}.py": render("library.py", name=name, sources=sources),
        "Makefile": render("library_Makefile", **interface_values(job, name)),
    }.items():
        (folder / file).write_text(f"# {GENERATED}.\n{text}", encoding="utf-8")


def check(job: Job, folder: Path) -> None:
    """Checks the shared library, makes the self-test of its results, and tests the static one."""
    name, graph = job.name or DEFAULT_NAME, job.workload.graph
    checked = check_library(job, folder / f"lib{name}.so")
    given = checked[0] if checked else graph_inputs(graph)
    wanted = checked[1] if checked else _reference_results(graph, given)
    arrays = [*(given[tensor] for tensor in graph.inputs), *wanted]
    with (folder / f"test_{name}.bin").open("wb") as file:
        file.write(f"{GENERATED}.\n".encode())
        file.writelines(map(little_endian, arrays))
    test = render(
        "library_test.c",
        **interface_values(job, name),
        origin="were checked at export" if checked else "NumPy computed",
        test_sizes=[],
        test_bytes=[array.nbytes for array in arrays],
        tolerances=list(map(tolerance, wanted)) if checked else _loose_tolerances(graph, wanted),
    )
    (folder / f"test_{name}.c").write_text(f"/* {GENERATED}. */\n{test}", encoding="utf-8")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        program = str(Path(scratch, "test").absolute())
        sources = f"test_{name}.c", f"lib{name}.a", "-lm", "-lpthread"
        try:
            run_tool([*job.compiler, *WARNINGS, *sources, "-o", program], folder)
            if not why_not_run(job.target):
                run_tool([program], folder)
        except CompileError as error:
            raise ScheduleError(f"the self-test fails: {error}") from None


def _checked_name(name: str) -> str:
    reason = why_not_symbol(name)
    if keyword.iskeyword(name) or name in (*sys.stdlib_module_names, "numpy"):
        reason = reason or f"would make {name}.py hide one of Python's modules; choose another"
    if reason:
        raise InputError(f"--name {name!r} {reason}")
    return name


def _without_our_imports(module: ModuleType) -> str:
    """The module's text without its docstring, to be joined with what it imports from us."""
    source = inspect.getsource(module)
    docstring, *statements = ast.parse(source).body
    ours = [s for s in statements if isinstance(s, ast.ImportFrom) and "tuner" in str(s.module)]
    lines = source.splitlines()
    for statement in reversed([docstring, *ours]):
        del lines[statement.lineno - 1 : statement.end_lineno]
    return "\n".join(lines).strip() + "\n"


def _reference_results(graph: Graph, inputs: Mapping[Tensor, Array]) -> list[Array]:
    """The graph's outputs by each task's reference, for a CPU whose kernels cannot run here."""
    values = dict(inputs)

    def value_of(tensor: Tensor) -> Array:
        if tensor.storage.data is not None:
            return data_of(tensor)
        return values[tensor.storage].reshape(tensor.shape)

    for step in graph.steps:
        expected = expect(step.task, {i: value_of(step.tensors[i]) for i in step.task.inputs})
        for i, result in expected.estimates(1.0).items():
            values[step.tensors[i].storage] = np.asarray(result.value).astype(step.tensors[i].dtype)
    return [value_of(tensor) for tensor in graph.outputs]


def _loose_tolerances(graph: Graph, wanted: Sequence[Array]) -> list[float | None]:
    """An integer that was rounded from a float may be one step away."""
    has_floats = any("float" in tensor.dtype for step in graph.steps for tensor in step.tensors)
    return [
        (1.0 if has_floats else None) if near is None else near * _REFERENCE_SLACK
        for near in map(tolerance, wanted)
    ]
