"""The variant `loop_nests`: runs the independent iterations of a recurrence side by side.

    for i, t: y[i, t] = y[i, t - 1] + x[i, t]       for block (parallel):
                                                        for t:
                                                            for i in block (unrolled): ...

If neighbours in memory are independent, they go across the lanes of vectors instead. TVM's
primitives refuse a block that reads its own result, so the loops are written here.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx

from search_spaces import ir
from search_spaces.ir import PrimFunc
from search_spaces.linear import Linear
from search_spaces.stages import Axis
from search_spaces.task import Task
from search_spaces.variants.v2.assignments import Assignment, read_assignments
from search_spaces.variants.v2.indices import all_of, like
from search_spaces.variants.v2.loops import check_early_reads, with_private_buffers

_FEWEST_LANES = 4
_LEAST_PARALLEL_WORK = 4096


@dataclass(frozen=True, eq=False)
class Recurrence:
    """The assignments of one loop nest, and its loops whose iterations share no element."""

    assignments: list[Assignment]
    independent: list[Axis]

    @property
    def work(self) -> int:
        return sum(math.prod(loop.extent for loop in each.loops) for each in self.assignments)

    @property
    def across_lanes(self) -> Axis | None:
        stores = [Linear.offset_in(each.buffer, each.target.indices) for each in self.assignments]
        for loop in self.independent:
            if loop.extent >= _FEWEST_LANES and all(at.stride(loop.var) == 1 for at in stores):
                return loop
        return None


def read_recurrences(func: PrimFunc) -> list[Recurrence]:
    """Raises NotApplicable for a function that is more than loops and assignments."""
    assignments = read_assignments(func)
    stored = {each.buffer for each in assignments}
    shared = {b for b in stored if b in set(func.params) or math.prod(ir.shape_of(b)) > 1}
    assignments, _ = with_private_buffers(assignments, shared)
    check_early_reads(assignments)
    nests = [list(nest) for _, nest in itertools.groupby(assignments, lambda each: each.loops[:1])]
    return [
        Recurrence(nest, [loop for loop in nest[0].loops if _is_independent(loop, nest)])
        for nest in nests
    ]


def rewrite(task: Task, *, width: int, rows: int, parallel: bool) -> PrimFunc:
    """A block has `width` lanes, or else `rows` iterations that are unrolled."""
    nests = read_recurrences(task.func)
    body = ir.sequence([_nest(each, width, rows, parallel) for each in nests])
    stored = dict.fromkeys(each.buffer for nest in nests for each in nest.assignments)
    allocated = [buffer for buffer in stored if buffer not in set(task.func.params)]
    root = s_tir.SBlock([], [], [], "root", body, alloc_buffers=allocated)
    return s_tir.renew_defs(task.func.with_body(s_tir.SBlockRealize([], True, root)))


def _is_independent(loop: Axis, nest: Sequence[Assignment]) -> bool:
    """Whether it alone indexes one dimension of each buffer that is written, in every access."""
    if not all(loop in each.loops for each in nest):
        return False
    accesses = [access for each in nest for access in (each.target, *each.loads)]
    return all(
        any(
            all(a.indices[d].same_as(loop.var) for a in accesses if a.source.same_as(each.buffer))
            for d in range(len(each.target.indices))
        )
        for each in nest
    )


def _nest(nest: Recurrence, width: int, rows: int, parallel: bool) -> Any:
    if not nest.independent:
        return _in_loops(nest.assignments, [], lambda statement: statement)
    inner = nest.across_lanes or nest.independent[-1]
    kind = tirx.ForKind.VECTORIZED if nest.across_lanes else tirx.ForKind.UNROLLED
    size = min(width if nest.across_lanes else rows, inner.extent)
    counts = {each: each.extent for each in nest.independent} | {inner: -(-inner.extent // size)}

    def side_by_side(statement: Any) -> Any:
        member = tirx.Var("member", inner.var.ty)
        index = inner.var * size + member
        statement = ir.substitute(statement, {inner.var: index})
        if inner.extent % size:
            statement = tirx.IfThenElse(index < inner.extent, statement, None)
        return tirx.For(member, like(0, member), like(size, member), kind, statement)

    body = _in_loops(nest.assignments, nest.independent, side_by_side)
    is_shared = parallel and nest.work >= _LEAST_PARALLEL_WORK
    shared = max(counts, key=counts.__getitem__) if is_shared else None
    for loop in sorted(counts, key=lambda each: (each is shared, -nest.independent.index(each))):
        outer = tirx.ForKind.PARALLEL if loop is shared else tirx.ForKind.SERIAL
        body = tirx.For(loop.var, like(0, loop.var), like(counts[loop], loop.var), outer, body)
    return body


def _in_loops(
    assignments: Sequence[Assignment], entered: Sequence[Axis], innermost: Callable[[Any], Any]
) -> Any:
    def next_loop(assignment: Assignment) -> Axis | None:
        return next((loop for loop in assignment.loops if loop not in entered), None)

    statements = []
    for loop, group in itertools.groupby(assignments, next_loop):
        if loop is not None:
            body = _in_loops(list(group), [*entered, loop], innermost)
            extent, serial = like(loop.extent, loop.var), tirx.ForKind.SERIAL
            statements.append(tirx.For(loop.var, like(0, loop.var), extent, serial, body))
            continue
        for each in group:
            store = tirx.BufferStore(each.buffer, each.value, each.target.indices)
            if each.conditions:
                store = tirx.IfThenElse(all_of(each.conditions), store, None)
            statements.append(innermost(store))
    return ir.sequence(statements)
