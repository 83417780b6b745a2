"""An auto-tuner for tensor programs on Apache TVM. Only the names in `__all__` are public."""

import importlib.util
import pkgutil
from typing import TYPE_CHECKING, Any

from tuner.errors import InputError, ScheduleError, TunerError

if TYPE_CHECKING:
    from db.errors import DatabaseError
    from tuner.compiling.compiler import compile
    from tuner.database import open_database
    from tuner.exporting.exporter import export
    from tuner.runtime.library import load
    from tuner.sweeping.sweeper import sweep
    from tuner.tuning.session import tune

__all__ = [
    "DatabaseError",
    "InputError",
    "ScheduleError",
    "TunerError",
    "compile",
    "export",
    "load",
    "open_database",
    "sweep",
    "tune",
]

# Each is imported on first use, since TVM alone takes seconds and a query needs none of it.
_HOMES = {
    "DatabaseError": "db.errors",
    "compile": "tuner.compiling.compiler",
    "export": "tuner.exporting.exporter",
    "load": "tuner.runtime.library",
    "open_database": "tuner.database",
    "sweep": "tuner.sweeping.sweeper",
    "tune": "tuner.tuning.session",
}


def __getattr__(name: str) -> Any:
    if name in ("metaschedule", "relax"):
        return importlib.import_module(f"tuner.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tuner' has no attribute {name!r}")
    database = importlib.util.find_spec("db")
    if name != "load" and database and not database.submodule_search_locations:
        raise InputError(f"{database.origin} hides schedule-tuner's package `db`; rename that file")
    return pkgutil.resolve_name(f"{_HOMES[name]}:{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
