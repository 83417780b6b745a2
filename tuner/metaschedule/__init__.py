"""Our parts as MetaSchedule's own kinds. Each works alone among stock parts."""

import pkgutil
from typing import TYPE_CHECKING, Any

from db.errors import DatabaseError
from search_spaces.workarounds import keep_error_classes
from tuner.errors import InputError, ScheduleError, TunerError

if TYPE_CHECKING:
    from tuner.metaschedule.builder_and_runner import Builder, Runner
    from tuner.metaschedule.database import Database
    from tuner.metaschedule.importer import import_database
    from tuner.metaschedule.search_strategy import SearchStrategy
    from tuner.metaschedule.space_generator import SpaceGenerator

__all__ = ["Builder", "Database", "Runner", "SearchStrategy", "SpaceGenerator", "import_database"]

# Each is imported on first use, so that a worker that builds does not wait for Optuna and SQL.
_HOMES = {
    "Builder": "builder_and_runner",
    "Database": "database",
    "Runner": "builder_and_runner",
    "SearchStrategy": "search_strategy",
    "SpaceGenerator": "space_generator",
    "import_database": "importer",
}

keep_error_classes(DatabaseError, InputError, ScheduleError, TunerError)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_HOMES[name]}:{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
