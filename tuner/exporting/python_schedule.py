"""The format `python`: each task, its schedule function and its lowered code, for plain TVM."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tvm import s_tir

from search_spaces import ir
from search_spaces.candidate import Candidate
from search_spaces.program import split_program
from tuner.exporting.job import Job
from tuner.exporting.program_check import check_programs
from tuner.exporting.python_builds import check_builds, python_build
from tuner.exporting.templating import render
from tuner.schedules.printing.names import AuthorNames, comment
from tuner.schedules.printing.readable_trace import ReadableTrace
from tuner.schedules.printing.script import module_script
from tuner.workloads.user_code import import_file

DEFAULT_FUNCTION = "apply_trace"


@dataclass(frozen=True)
class _Section:
    """The part of the file that holds one task and its schedule function."""

    module: str
    function: str
    notes: list[str]
    script: str
    lines: list[str]
    intrinsics: list[str]


def write(job: Job, path: Path) -> None:
    job.register_intrinsics()
    sections = [_section(job, i, candidate) for i, candidate in enumerate(job.candidates)]
    names = dict.fromkeys(name for section in sections for name in section.intrinsics)
    intrinsics = {
        name: module_script(f"Intrinsic{number}", _intrinsic_functions(name))
        for number, name in enumerate(names)
    }
    builds = [python_build(job, i, program) for i, program in enumerate(job.programs())]
    text = render(
        "schedule.py", heading=job.heading, sections=sections, intrinsics=intrinsics, builds=builds
    )
    path.write_text(text, encoding="utf-8")


def check(job: Job, path: Path) -> None:
    file, programs = import_file(path), []
    for distinct, (module, apply) in zip(job.workload.tasks, file.TASKS, strict=True):
        schedule = s_tir.Schedule(module)
        apply(schedule)
        programs.append(split_program(distinct.task, schedule.mod["main"]))
    check_programs(job, programs, pipeline="default")
    check_builds(job, file)


def _section(job: Job, number: int, candidate: Candidate) -> _Section:
    task = job.workload.tasks[number].task
    authors, func = AuthorNames(task), candidate.variant.apply(task)
    trace = ReadableTrace(func, candidate.trace, authors)
    notes = job.notes(number)
    if candidate.variant.name != "direct":
        notes.append(f"Rewritten as {candidate.variant.name}: same inputs and outputs.")
    if prepare := candidate.program(task, job.target).prepare:
        blocks = [authors.of(b.name_hint) for b in ir.collect(prepare.body, s_tir.SBlock)[:-1]]
        notes.append(f"One-time preparation, which reads only constants: {', '.join(blocks)}.")
        notes.append("Tuning did not time it. Only `build` keeps it from running on every call.")
    alone = len(job.workload.tasks) == 1
    module = "Module" if alone else f"Task{number}"
    function = (job.name or DEFAULT_FUNCTION) + ("" if alone else f"_{number}")
    script = module_script(module, {"main": authors.restore(func)})
    return _Section(
        module, function, [*map(comment, notes)], script, trace.lines(), trace.intrinsics
    )


def _intrinsic_functions(name: str) -> Mapping[str, ir.PrimFunc]:
    intrinsic = s_tir.TensorIntrin.get(name)
    return {"description": intrinsic.desc, "implementation": intrinsic.impl}
