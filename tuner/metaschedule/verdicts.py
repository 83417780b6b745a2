"""What our checks found, for the parts that MetaSchedule tells nothing but seconds."""

from typing import Any

import tvm_ffi

from db.records import Scope
from tuner.schedules.outcomes import Outcome
from tuner.system.recent import Recent

_outcomes: Recent[tuple[Scope, int], Outcome] = Recent(4096)


def remember(scope: Scope, scheduled: Any, outcome: Outcome) -> None:
    _outcomes.put((scope, module_key(scheduled)), outcome)


def recall(scope: Scope, scheduled: Any) -> Outcome | None:
    return _outcomes.get((scope, module_key(scheduled)))


def module_key(scheduled: Any) -> int:
    """Good within one process only."""
    return int(tvm_ffi.structural_hash(scheduled))
