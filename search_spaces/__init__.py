"""What may be tried: from a function, facts of the hardware and parameters to a schedule.

The names in `__all__` are what a search space of your own needs, and are all that is public.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from search_spaces.errors import NotApplicable, PhaseError, Rejected
    from search_spaces.phases import ScheduleBuilder
    from search_spaces.space import Params, SearchSpace

__all__ = ["NotApplicable", "Params", "PhaseError", "Rejected", "ScheduleBuilder", "SearchSpace"]

# Each is imported on first use, so that reading a CPU's facts does not wait for TVM.
_HOMES = {"ScheduleBuilder": "phases", "Params": "space", "SearchSpace": "space"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'search_spaces' has no attribute {name!r}")
    return pkgutil.resolve_name(f"search_spaces.{_HOMES.get(name, 'errors')}:{name}")
