"""Carries a trace over to an equal function whose blocks and buffers have other names.

TVM names the blocks that it adds after those that were there, so a name cannot be looked up in a
table. Both functions are scheduled up to the step that asks for it, where blocks pair by position.
"""

import json
from typing import Any

from tvm import s_tir

from search_spaces import ir
from search_spaces.errors import ReplayError
from search_spaces.ir import PrimFunc
from search_spaces.traces import apply_trace


def renamed_trace(trace: str, source: PrimFunc, destination: PrimFunc) -> str:
    """Raises ReplayError if the trace does not apply to `source`."""
    given, renamed = json.loads(trace), json.loads(trace)
    names = _paired_names(source, destination)
    for position, (kind, _, attrs, _) in enumerate(renamed["steps"]):
        if kind != "GetSBlock":
            continue
        if attrs[0] not in names:
            names = _paired_names(
                _after(given, position, source), _after(renamed, position, destination)
            )
        if attrs[0] not in names:
            raise ReplayError(f"the trace does not apply: there is no block {attrs[0]!r}")
        attrs[:] = names[attrs[0]], "main"
    return json.dumps(renamed, separators=(",", ":"))


def _after(document: dict[str, Any], count: int, func: PrimFunc) -> PrimFunc:
    decisions = [entry for entry in document["decisions"] if entry[0] < count]
    start = document | {"steps": document["steps"][:count], "decisions": decisions}
    schedule = s_tir.Schedule(func, seed=1)
    apply_trace(json.dumps(start), schedule)
    return schedule.mod["main"]


def _paired_names(source: PrimFunc, destination: PrimFunc) -> dict[str, str]:
    blocks = (ir.collect(func.body, s_tir.SBlock) for func in (source, destination))
    return {str(old.name_hint): str(new.name_hint) for old, new in zip(*blocks, strict=True)}
