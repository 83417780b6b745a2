"""Passes for a user's own Relax pipeline."""

import pkgutil
from typing import TYPE_CHECKING, Any

from db.errors import DatabaseError
from search_spaces.workarounds import keep_error_classes
from tuner.errors import InputError, ScheduleError, TunerError

if TYPE_CHECKING:
    from tuner.relax.applying import ApplySchedules
    from tuner.relax.legalizing import legalize_with
    from tuner.relax.offloading import Offload
    from tuner.schedules.lookups import Lookup, Report

__all__ = ["ApplySchedules", "Lookup", "Offload", "Report", "legalize_with"]

# Each is imported on first use, so that a hand-written kernel needs no database or search space.
_HOMES = {
    "ApplySchedules": "tuner.relax.applying",
    "Lookup": "tuner.schedules.lookups",
    "Offload": "tuner.relax.offloading",
    "Report": "tuner.schedules.lookups",
    "legalize_with": "tuner.relax.legalizing",
}

keep_error_classes(DatabaseError, InputError, ScheduleError, TunerError)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{_HOMES[name]}:{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
