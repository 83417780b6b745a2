"""The format `c`: a folder of C99 that runs a whole graph, with the simulator and a self-test."""

import platform
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from search_spaces.accelerator.description import Description
from search_spaces.accelerator.fields import why_not_c_name
from search_spaces.accelerator.simulator import simulator_source
from search_spaces.accelerator.target import AcceleratorTarget
from search_spaces.accelerator.templating import driver_header
from search_spaces.ir import PrimFunc
from search_spaces.program import Program
from tuner.errors import InputError, ScheduleError
from tuner.exporting.arena import round_up
from tuner.exporting.c_arrays import (
    DEFAULT_NAME,
    WARNINGS,
    CArray,
    c_arrays,
    for_comment,
    little_endian,
    tolerance,
)
from tuner.exporting.call_plan import CallPlan, plan_calls
from tuner.exporting.job import Job
from tuner.exporting.layer_checks import layer_checks, with_every_result
from tuner.exporting.library_check import graph_inputs, walk_steps
from tuner.exporting.program_check import Built, check_tasks, function_name, functions_of
from tuner.exporting.templating import render
from tuner.measure.accelerator.library import simulated
from tuner.runtime.manifest import ALIGNMENT
from tuner.system.compiler import CompileError, find_compiler, run_tool
from tuner.system.output import GENERATED

_DRIVER = "driver.c"


def write(job: Job, folder: Path) -> None:
    description, graph, programs = job.target.accelerator, job.workload.graph, job.programs()
    assert description is not None
    name = _checked_name(job.name or DEFAULT_NAME, description)
    library = simulated(description, functions_of(programs))
    check_tasks(job, library, programs)
    given = graph_inputs(graph)
    results = walk_steps(with_every_result(job), library, programs, given)
    wanted, checks = results[: len(graph.outputs)], layer_checks(job, results[len(graph.outputs) :])
    plan = plan_calls(
        graph,
        job.task_numbers,
        programs,
        lambda number, constants: Built(library, number, programs[number]).prepare(constants),
    )
    inputs, outputs = c_arrays(graph)
    driver = AcceleratorTarget(description).driver_source
    kept, packed_bytes = _kept_constants(plan, inputs)
    values = {
        "name": name,
        "inputs": inputs,
        "outputs": outputs,
        "packs": bool(graph.bindable),
        "packed_bytes": packed_bytes,
        "warnings": " ".join(WARNINGS),
        "checks": checks,
        "has_driver": driver is not None,
    }
    notes = [job.heading, *(" ".join(job.notes(number)) for number in range(len(programs)))]
    source = job.target.build(_called(programs, plan))
    files = {
        f"{name}.h": render("export.h", **values, notes=list(map(for_comment, notes))),
        f"{name}.c": render("export.c", **values, source=source, plan=plan, kept=kept),
        f"test_{name}.c": render(
            "test.c",
            **values,
            given=[little_endian(given[tensor]) for tensor in graph.inputs],
            wanted=list(map(little_endian, wanted)),
            tolerances=list(map(tolerance, wanted)),
        ),
        "driver.h": driver_header(description),
        "sim.c": simulator_source(description),
        **({_DRIVER: driver} if driver else {}),
    }
    for file, text in files.items():
        (folder / file).write_text(f"/* {GENERATED}. */\n{text}")
    (folder / "Makefile").write_text(f"# {GENERATED}.\n{render('Makefile', **values)}")


def check(job: Job, folder: Path) -> None:
    """Builds and runs the self-test here. With another `--cc`, it must build there too."""
    sources = [str(path.absolute()) for path in sorted(folder.glob("*.c")) if path.name != _DRIVER]
    build = [
        *WARNINGS,
        "-O2",
        "-DTUNER_SIMULATED",
        "-DTUNER_CHECK_LAYERS",
        *sources,
        "-lm",
        "-o",
        "test",
    ]
    native = find_compiler(None, platform.machine())
    with tempfile.TemporaryDirectory(prefix="tuner-") as scratch:
        try:
            for compiler in dict.fromkeys((job.compiler, native)):
                run_tool([*compiler, *build], Path(scratch))
            run_tool([str(Path(scratch, "test"))], Path(scratch))
        except CompileError as error:
            raise ScheduleError(f"the self-test fails: {error}") from None


def _checked_name(name: str, description: Description) -> str:
    reason = why_not_c_name(f"{name}_") or why_not_c_name(name)
    functions = {call.function for _, call in description.calls()}
    if name.lower() == "driver" or functions & {name, f"{name}_pack", f"{name}_packed"}:
        reason = "is taken by the driver; choose another"
    if reason:
        raise InputError(f"--name {name!r} {reason}")
    return name


def _kept_constants(plan: CallPlan, inputs: Sequence[CArray]) -> tuple[Mapping[int, int], int]:
    """Where NAME_pack copies each constant that a kernel reads as it is, and the size of all."""
    places = [place for call in plan.kernel_calls for place in call.operands]
    places += [copy.source for copy in plan.copies]
    offsets, size = {}, plan.state_bytes
    for index in sorted({place.index for place in places if place.region == "input"}):
        if inputs[index].constant:
            offsets[index] = size
            size += round_up(inputs[index].size, ALIGNMENT)
    return offsets, max(size, ALIGNMENT)


def _called(programs: Sequence[Program], plan: CallPlan) -> dict[str, PrimFunc]:
    """A model's weights are packed at export, so that their functions are left out."""
    names = {function_name("kernel", call.task) for call in plan.kernel_calls}
    names |= {function_name("prepare", call.task) for call in plan.prepare_calls}
    return {name: func for name, func in functions_of(programs).items() if name in names}
