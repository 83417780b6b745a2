"""Checks a task's best few kernels on hard inputs, before one of them may win."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from tuner.checking.hard_inputs import hard_kinds
from tuner.measure.build_steps import task_of
from tuner.measure.device import Executable, MeasureJob
from tuner.system.faults import Fault

#: A larger task's inputs take seconds to draw. Its export is still checked on them.
_MOST_OPERATIONS = 2**33


def hard_checks(
    job: MeasureJob, executables: Sequence[Executable], seconds: float
) -> Iterator[tuple[MeasureJob, Executable]]:
    """The checks to make, one kind of inputs after another until `seconds` have passed."""
    if job.operations > _MOST_OPERATIONS:
        return
    task, deadline = task_of(job), time.monotonic() + seconds
    for_any_variant = hard_kinds(task, same_formulas=False)
    for kind in hard_kinds(task):
        if time.monotonic() >= deadline:
            return
        for executable in executables:
            if executable.error_factor == 1 or kind in for_any_variant:
                yield job.with_hard_inputs(kind), executable


@contextlib.contextmanager
def naming_inputs(job: MeasureJob) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        raise fault.during(f"on {job.hard_inputs}") from None
