"""Which functions of a module got a stored schedule, and why the others did not."""

from dataclasses import dataclass

from db import Store
from db.records import BASELINE_SPACE, Scope, StoredTrial


@dataclass(frozen=True)
class Lookup:
    """The result of looking for one function's stored schedule.

    `trial` is None for a miss, and `miss` then says why. `workload` is the task's label.
    """

    function: str
    workload: str | None
    trial: StoredTrial | None = None
    miss: str | None = None

    def __str__(self) -> str:
        name = self.function if self.workload is None else f"{self.function} ({self.workload})"
        if self.trial is None:
            return f"miss {name}: {self.miss}"
        record = self.trial.record
        unit = record.unit.replace("cycles", "simulated cycles")
        unchecked = "" if record.checked else ", unchecked"
        unchecked += ", the untuned code" * (record.space == BASELINE_SPACE)
        return f"hit  {name}: trial {self.trial.id}, {self.trial.cost:.3g} {unit}{unchecked}"


@dataclass(frozen=True)
class Report:
    """The lookups of one run of a pass. Printing it gives a count, and a line for each."""

    lookups: tuple[Lookup, ...] = ()

    @property
    def hits(self) -> tuple[Lookup, ...]:
        return tuple(each for each in self.lookups if each.trial is not None)

    @property
    def misses(self) -> tuple[Lookup, ...]:
        return tuple(each for each in self.lookups if each.trial is None)

    def __str__(self) -> str:
        tuned = [h for h in self.hits if h.trial and h.trial.record.space != BASELINE_SPACE]
        count = f"{len(tuned)} of {len(self.lookups)} functions have a tuned schedule"
        return "\n".join([count, *map(str, self.hits), *map(str, self.misses)])


def why_missing(store: Store | None, scope: Scope) -> str:
    scopes = store.scopes([scope.workload_id]) if store else []
    if scope in scopes:
        return "none of its trials has passed the check; tune it again"
    if not scopes:
        return "it has not been tuned; give this module to tuner.tune"
    return f"it was tuned for {' and '.join(map(_setting, scopes))}, not for {_setting(scope)}"


def _setting(scope: Scope) -> str:
    return f"{scope.target} on {scope.device} with threads={scope.threads}"
