"""What our checks found, for the parts that MetaSchedule tells nothing but seconds."""

import threading
from typing import Any

import tvm_ffi
from cachetools import LRUCache

from db.records import Scope
from tuner.schedules.outcomes import Outcome

_outcomes: LRUCache[tuple[Scope, int], Outcome] = LRUCache(4096)
_lock = threading.Lock()


def remember(scope: Scope, scheduled: Any, outcome: Outcome) -> None:
    with _lock:
        _outcomes[scope, module_key(scheduled)] = outcome


def recall(scope: Scope, scheduled: Any) -> Outcome | None:
    with _lock:
        return _outcomes.get((scope, module_key(scheduled)))


def module_key(scheduled: Any) -> int:
    """Good within one process only."""
    return int(tvm_ffi.structural_hash(scheduled))
