"""What the tuning loop asks to have measured, and what it gets back."""

from dataclasses import dataclass

from db.records import Status
from search_spaces.candidate import Candidate
from search_spaces.space import Params
from search_spaces.variants import DIRECT
from tuner.schedules.spaces import BASELINE, SpaceChoice

#: A slice of the untuned code, whose timings are scaled up to the whole. It has no trace.
UNTUNED_SLICE = Candidate(DIRECT, "")


@dataclass(frozen=True)
class Point:
    """A point of a search space to measure. A worker schedules it, since a space may crash."""

    space: SpaceChoice
    params: Params


#: The point that is measured as `UNTUNED_SLICE`.
ESTIMATED_BASELINE = Point(BASELINE, {"estimated": True})


@dataclass(frozen=True)
class Outcome:
    """The result for the `index`-th thing asked. A point that failed to schedule has no candidate.

    `timings` are costs of one call of the kernel, in the device's unit. `rejected` says that the
    space turned the point down while scheduling it, or that the task has no reference. Either is no
    fault of a candidate; `error` then has the reason.
    """

    index: int
    status: Status
    candidate: Candidate | None = None
    timings: tuple[float, ...] = ()
    error: str | None = None
    rejected: bool = False
