"""Runs a stage of an export where a crash or a hang cannot take the caller with it."""

from pathlib import Path

from tuner.checking.reference import count_operations
from tuner.errors import InputError, ScheduleError, TunerError
from tuner.exporting.formats import Stage
from tuner.exporting.job import Job
from tuner.system.faults import Fault
from tuner.system.limits import Limits, Stop
from tuner.system.workers import Worker


def run_isolated(doing: str, stage: Stage, job: Job, path: Path) -> None:
    """Each stage has a new process, so a check inherits no intrinsic that the file forgot."""
    steps = job.workload.graph.steps
    seconds = sum(2 * Limits().reference(count_operations(step.task)) for step in steps)
    with Worker({"TVM_NUM_THREADS": str(job.target.threads), "TVM_BIND_THREADS": "0"}) as worker:
        try:
            refusal = worker.call(seconds + Limits().build, Stop(), _attempt, stage, job, path)
        except Fault as fault:
            fix = "tune the workload again"
            if "TensorIntrin" in fault.text:
                fix = "give the file that registers it with --space"
            raise ScheduleError(f"{doing} failed, so nothing was written: {fault}; {fix}") from None
    if refusal is not None:
        raise refusal


def _attempt(stage: Stage, job: Job, path: Path) -> TunerError | OSError | None:
    # A worker reports whatever is raised as a fault of the schedule, which these two are not.
    try:
        stage(job, path)
    except (InputError, OSError) as error:
        return error
    return None
