"""A task's winning schedule as Python, and its use of an accelerator."""

import json
from dataclasses import dataclass

from db.records import StoredTrial
from search_spaces.target import Target
from search_spaces.task import Task
from tuner.report.accelerator_use import AcceleratorUse, accelerator_use
from tuner.schedules.printing.names import AuthorNames
from tuner.schedules.printing.readable_trace import ReadableTrace
from tuner.schedules.printing.trace_calls import read_step, spell_call
from tuner.schedules.results import candidate_of
from tuner.system.faults import Fault
from tuner.system.limits import Stop
from tuner.system.workers import Worker

_SECONDS = 120.0


@dataclass(frozen=True)
class Winner:
    """A winning schedule as the report shows it. `remark` says what is missing, and why."""

    lines: list[str]
    use: AcceleratorUse | None = None
    remark: str | None = None


def describe_winner(
    worker: Worker, trial: StoredTrial, task: Task | None, target: Target | None
) -> Winner:
    """A stored trace is replayed in a worker, since a damaged one can crash TVM."""
    lines = _as_stored(trial.record.trace)
    if task is None:
        return Winner(lines, remark="Its workload is not at hand: give the file to tuner report.")
    if target is None:
        return Winner(lines, remark="Its target is not at hand: give the file with --target.")
    try:
        lines = worker.call(_SECONDS, Stop(), _readable, trial, task, target)
        if target.accelerator is None:
            return Winner(lines)
        return Winner(lines, worker.call(_SECONDS, Stop(), _use, trial, task, target))
    except Fault as fault:
        return Winner(lines, remark=f"It could not be rebuilt here: {fault}")


def _readable(trial: StoredTrial, task: Task, target: Target) -> list[str]:
    target.register_intrinsics()
    candidate = candidate_of(trial)
    return ReadableTrace(candidate.variant.apply(task), candidate.trace, AuthorNames(task)).lines()


def _use(trial: StoredTrial, task: Task, target: Target) -> AcceleratorUse:
    assert target.accelerator is not None
    return accelerator_use(target.accelerator, candidate_of(trial).program(task, target).kernel)


def _as_stored(trace: str | None) -> list[str]:
    """Without the task, blocks and loops have only the names in the trace."""
    if trace is None:
        return []
    try:
        document = json.loads(trace)
        decisions = dict(document["decisions"])
        lines = []
        for position, stored in enumerate(document["steps"]):
            step = read_step(stored, decisions.get(position))
            names = ", ".join(handle.id for handle in step.outputs)
            lines.append(f"{names}{' = ' * bool(names)}{spell_call(step, lambda h: h.id)}")
    except Exception:  # of a later format, or damaged: the text itself is still worth showing
        return [trace]
    return lines
