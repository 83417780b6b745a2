"""How much memory a lowered kernel takes from its runtime, besides its stack."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from search_spaces import ir
from search_spaces.cpu.stack import is_on_stack
from search_spaces.ir import PrimFunc

_ALIGNMENT = 64


@dataclass(frozen=True)
class Scratch:
    """The most bytes that a kernel holds at once: outside parallel loops, and in each thread."""

    shared: int = 0
    each_thread: int = 0

    @classmethod
    def most(cls, needs: Iterable["Scratch"]) -> "Scratch":
        """Enough for any of these, one at a time."""
        needs = [cls(), *needs]
        return cls(max(each.shared for each in needs), max(each.each_thread for each in needs))


def scratch_of(func: PrimFunc) -> Scratch:
    """`func` has its storage planned. A buffer lives until its loop's body or its branch ends."""
    return _scope(func.body)


def _scope(body: Any) -> Scratch:
    held, peaks = 0, []
    pending = [body]
    while pending:
        statement = pending.pop()
        if isinstance(statement, tirx.SeqStmt):
            pending += reversed(list(statement.seq))
        elif isinstance(statement, tirx.AttrStmt):
            pending.append(statement.body)
        elif isinstance(statement, tirx.AllocBuffer) and not is_on_stack(statement):
            held += _bytes(statement.buffer)
        elif isinstance(statement, tirx.For | tirx.While | tirx.IfThenElse):
            inner = _nested(statement)
            peaks.append(Scratch(held + inner.shared, inner.each_thread))
    return Scratch.most([Scratch(held), *peaks])


def _nested(statement: Any) -> Scratch:
    if isinstance(statement, tirx.IfThenElse):
        return Scratch.most(map(_scope, (statement.then_case, statement.else_case)))
    inner = _scope(statement.body)
    if isinstance(statement, tirx.For) and statement.kind == tirx.ForKind.PARALLEL:
        return Scratch(0, inner.shared + inner.each_thread)
    return inner


def _bytes(buffer: ir.Buffer) -> int:
    size = math.prod(ir.shape_of(buffer)) * ir.bytes_per_element(ir.dtype_of(buffer))
    return -(-size // _ALIGNMENT) * _ALIGNMENT
