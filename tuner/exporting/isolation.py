"""Runs a stage of an export where a crash or a hang cannot take the caller with it."""

from pathlib import Path

from tuner.checking.reference import count_operations
from tuner.errors import InputError, ScheduleError
from tuner.exporting.formats import Stage
from tuner.exporting.job import Job
from tuner.graph.distinct_tasks import workload_at
from tuner.system.faults import Fault
from tuner.system.limits import Limits, Stop
from tuner.system.workers import Worker


def run_isolated(doing: str, stage: Stage, job: Job, path: Path) -> None:
    """Each stage has a new process, so a check inherits no intrinsic that the file forgot."""
    highest = {size.name: size.high for size in job.workload.ranges}
    steps = workload_at(job.workload, highest).graph.steps
    seconds = sum(2 * Limits().reference(count_operations(step.task)) for step in steps)
    seconds += Limits().build * len(job.workload.ranged)
    with Worker({"TVM_NUM_THREADS": str(job.target.threads), "TVM_BIND_THREADS": "0"}) as worker:
        try:
            # These two are no fault of the schedule.
            raises = InputError, OSError
            worker.call(seconds + Limits().build, Stop(), stage, job, path, raises=raises)
        except Fault as fault:
            fix = "tune the workload again" if any(job.trials) else "report this fault"
            if "TensorIntrin" in fault.text:
                fix = "give the file that registers it with --space"
            raise ScheduleError(f"{doing} failed, so nothing was written: {fault}; {fix}") from None
