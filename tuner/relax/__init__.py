"""Passes for a user's own Relax pipeline."""

import pkgutil
from typing import TYPE_CHECKING, Any

from db.errors import DatabaseError
from search_spaces.workarounds import keep_error_classes
from tuner.errors import InputError, ScheduleError, TunerError

if TYPE_CHECKING:
    from tuner.relax.apply_schedules import ApplySchedules
    from tuner.relax.extern_kernels import legalize_with
    from tuner.relax.offload import Offload
    from tuner.schedules.lookups import Lookup, Report

__all__ = ["ApplySchedules", "Lookup", "Offload", "Report", "legalize_with"]

# Each is imported on first use, so that a hand-written kernel needs no database or search space.
_HOMES = {
    "ApplySchedules": "tuner.relax.apply_schedules",
    "Lookup": "tuner.schedules.lookups",
    "Offload": "tuner.relax.offload",
    "Report": "tuner.schedules.lookups",
    "legalize_with": "tuner.relax.extern_kernels",
}

keep_error_classes(DatabaseError, InputError, ScheduleError, TunerError)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{_HOMES[name]}:{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
