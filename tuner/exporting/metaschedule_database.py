"""The format `metaschedule`: a folder that stock TVM opens as `JSONDatabase(work_dir=...)`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from db import Store
from db.records import Scope, StoredTrial
from search_spaces.program import split_program
from search_spaces.target import Target
from search_spaces.task import Task
from tuner.errors import InputError, ScheduleError
from tuner.exporting.job import Job
from tuner.exporting.program_check import check_programs
from tuner.graph.task_graph import DistinctTask, Workload
from tuner.schedules.results import candidate_of
from tuner.schedules.stock.conversion import packs_weights, stock_slowdown, with_portable_names
from tuner.schedules.stock.ranking import NOTABLE_SLOWDOWN, choose_for_stock, why_not_for_stock


def choose_trials(
    store: Store, workload: Workload, scopes: Sequence[Scope], target: Target
) -> tuple[tuple[StoredTrial | None, ...], tuple[str, ...]]:
    """A trial for each task, and lines for the user."""
    trials, lines = [], []
    for distinct, scope in zip(workload.tasks, scopes, strict=True):
        trial, notes = choose(store, scope, distinct.task, target)
        trials.append(trial)
        lines += [f"{distinct.record.label}: {' '.join(notes)}"] if notes else []
    # Functions that TVM's own passes made are private, and ours are all called main.
    if len(trials) > 1 and any("global_symbol" in t.task.original.attrs for t in workload.tasks):
        lines.append(
            "TVM fuses this model into other functions, for which it will find no record; "
            "tune and export the module after your own LegalizeOps and FuseTIR."
        )
    return tuple(trials), tuple(lines)


def choose(
    store: Store, scope: Scope, task: Task, target: Target
) -> tuple[StoredTrial | None, list[str]]:
    """The checked trial that stock TVM runs fastest, and sentences on what was left out."""
    _require_cpu(target)
    if (winner := store.best(scope)) is None:
        return None, []
    choices = choose_for_stock(store, scope, task, target, 1, unchecked=False)
    lack = why_not_for_stock(winner) or "our lowering of remainders and padding"
    if not choices:
        return None, [f"Left out, because its schedules need {lack}."]
    trial, notes = choices[0].trial, []
    if trial.id != winner.id:
        ratio = (trial.cost or 0) / (winner.cost or 1)
        notes.append(
            f"The winner needs {lack}, so trial {trial.id} ({trial.record.space}), "
            f"which takes {ratio:.2f} times as long, is written instead."
        )
    func = with_portable_names(task, candidate_of(trial).trace, _module(task.original))[1].mod[
        "main"
    ]
    if (slowdown := stock_slowdown(task, func)) > NOTABLE_SLOWDOWN:
        notes.append(
            f"Its remainders or padding may make it {slowdown:.1f} times slower in stock TVM; "
            "tune with --space metaschedule too, or use tuner.relax.ApplySchedules."
        )
    if packs_weights(func):
        notes.append("It packs weights on every call, until SplitLayoutRewritePreproc has run.")
    return trial, notes


def write(job: Job, path: Path) -> None:
    target = _require_cpu(job.target)
    if not any(map(_is_written, job.trials)):
        lack = next(why_not_for_stock(trial) for trial in job.trials if trial)
        raise InputError(f"stock TVM lacks {lack}, which the schedule needs; give another --format")
    path.mkdir(exist_ok=True)
    database = ms.database.JSONDatabase(work_dir=str(path))
    for distinct, trial in zip(job.workload.tasks, job.trials, strict=True):
        if trial is None or not _is_written(trial):
            continue
        for given in _modules(distinct):
            if database.has_workload(given):
                continue
            module, schedule = with_portable_names(distinct.task, candidate_of(trial).trace, given)
            arguments = ms.arg_info.ArgInfo.from_prim_func(module["main"])
            workload = database.commit_workload(module)
            database.commit_tuning_record(
                ms.database.TuningRecord(
                    schedule.trace, workload, [trial.cost], target.tvm_target, arguments
                )
            )


def check(job: Job, path: Path) -> None:
    database = ms.database.JSONDatabase(work_dir=str(path), allow_missing=False)
    target, programs = _require_cpu(job.target).tvm_target, []
    for distinct, trial in zip(job.workload.tasks, job.trials, strict=True):
        func = distinct.task.original
        if _is_written(trial):
            found = [database.query_schedule(each, target, "main") for each in _modules(distinct)]
            if any(schedule is None for schedule in found):
                raise ScheduleError(f"TVM does not find the record of {distinct.record.label}")
            func = found[0].mod["main"]
        programs.append(split_program(distinct.task, s_tir.renew_defs(func)))
    check_programs(job, programs, pipeline="default")


def _is_written(trial: StoredTrial | None) -> bool:
    return trial is not None and why_not_for_stock(trial) is None


def _modules(distinct: DistinctTask) -> Iterator[Any]:
    """TVM also compares attributes, such as the one that AttachAttrLayoutFreeBuffers adds."""
    for task in dict.fromkeys(step.task for step in distinct.steps):
        yield _module(task.original)
        if task.constants:
            yield _module(task.original.with_attr("layout_free_buffers", sorted(task.constants)))


def _module(func: Any) -> Any:
    return tvm.get_global_func("tvm.s_tir.meta_schedule.normalize_mod")(func)


def _require_cpu(target: Target) -> Target:
    if target.cpu is None:
        raise InputError("--format metaschedule is for CPU targets; give another --format")
    return target
