"""Counts what the host does in a statement: elements in format 1, and operations in format 2."""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Expr


def is_fixed(loop: Any) -> bool:
    starts_at_zero = isinstance(loop.min, tirx.IntImm) and loop.min.value == 0
    return starts_at_zero and isinstance(loop.extent, tirx.IntImm) and loop.step is None


def fixed_work(statement: Any, *, by_operation: bool) -> int:
    """The work apart from that in loops which count for themselves."""
    if isinstance(statement, tirx.For):
        inner = fixed_work(statement.body, by_operation=by_operation)
        return int(statement.extent) * inner if is_fixed(statement) else 0
    if isinstance(statement, tirx.SeqStmt):
        return sum(fixed_work(each, by_operation=by_operation) for each in statement.seq)
    if isinstance(statement, tirx.BufferStore):
        return 1 + (_operations(statement.value, set()) if by_operation else 0)
    if isinstance(statement, tirx.While):
        return 0
    parts = (getattr(statement, name, None) for name in ("block", "body", "then_case", "else_case"))
    return max(
        (fixed_work(p, by_operation=by_operation) for p in parts if p is not None), default=0
    )


def _operations(value: Expr, seen: set[int]) -> int:
    """Loads and arithmetic on elements, each counted once. Casts and index arithmetic are free."""
    if not ir.loads_in(value) or (key := tvm_ffi.structural_hash(value)) in seen:
        return 0
    seen.add(key)
    if isinstance(value, tirx.Cast):
        return _operations(value.value, seen)
    if isinstance(value, tvm.ir.TensorLoad):
        parts = list(value.indices)
    elif isinstance(value, tvm.ir.Call):
        parts = list(value.args)
    else:
        names = ("a", "b", "condition", "true_value", "false_value", "value", "body")
        parts = [getattr(value, name) for name in names if hasattr(value, name)]
    return 1 + sum(_operations(part, seen) for part in parts)
