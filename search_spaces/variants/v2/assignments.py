"""A function as a flat list of assignments, each with the loops and conditions around it."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from search_spaces import ir
from search_spaces.errors import NotApplicable
from search_spaces.ir import Buffer, Expr, PrimFunc, Var
from search_spaces.size_expressions import range_of, size_of
from search_spaces.sizes import is_ranged
from search_spaces.stages import Axis, new_axis
from search_spaces.variants.v2.indices import (
    DIVISIONS,
    bounds,
    conjuncts,
    is_number,
    like,
    simplified,
)

_LONGEST_LOOP = 2**31 - 1


@dataclass(frozen=True, eq=False)
class EarlyRead:
    """A load by a condition or a named value, in `depth` loops and before assignment `since`."""

    buffer: Buffer
    since: int
    depth: int


@dataclass(frozen=True, eq=False)
class Assignment:
    """One store, `target = value`, which runs in `loops` wherever all `conditions` hold.

    Every loop runs from 0 to a fixed extent; a varying length becomes a condition.
    """

    name: str
    loops: tuple[Axis, ...]
    conditions: tuple[Expr, ...]
    target: Expr
    value: Expr
    early: tuple[EarlyRead, ...] = ()

    @property
    def buffer(self) -> Buffer:
        return self.target.source

    @property
    def loads(self) -> list[Expr]:
        return ir.loads_in([self.value, self.conditions, self.target.indices])

    @property
    def repeating_loops(self) -> list[Axis]:
        """The loops in all of whose iterations it stores to one element."""
        used = ir.variables_in(self.target.indices)
        return [loop for loop in self.loops if loop.var not in used]


@dataclass(frozen=True, eq=False)
class _Surroundings:
    """What a statement is inside: a block, loops, conditions and named values."""

    name: str = ""
    loops: tuple[Axis, ...] = ()
    conditions: tuple[Expr, ...] = ()
    values: Mapping[Var, Expr] = field(default_factory=dict)
    early: tuple[EarlyRead, ...] = ()
    early_by_name: Mapping[Var, tuple[EarlyRead, ...]] = field(default_factory=dict)
    #: For each loop's variable, the extents of the loops that it is read as.
    digits: Mapping[Var, Sequence[int]] = field(default_factory=dict)
    origins: dict[Var, Var] = field(default_factory=dict)

    def read(self, expr: Expr) -> Expr:
        return ir.substitute(expr, self.values)

    def through_names(self, node: Any) -> tuple[EarlyRead, ...]:
        return tuple(r for var in ir.variables_in(node) for r in self.early_by_name.get(var, ()))

    def reads_of(self, expr: Expr, position: int) -> tuple[EarlyRead, ...]:
        own = (EarlyRead(load.source, position, len(self.loops)) for load in ir.loads_in(expr))
        return (*own, *self.through_names(expr))

    def where(self, condition: Expr, position: int) -> "_Surroundings":
        if is_number(condition, 1):
            return self
        conditions = (*self.conditions, *conjuncts(self.read(condition)))
        early = self.early + self.reads_of(condition, position)
        return replace(self, conditions=conditions, early=early)


def read_assignments(func: PrimFunc) -> list[Assignment]:
    """Raises NotApplicable for a function that does anything else, such as calling one."""
    found: list[Assignment] = []
    _visit(func.body, first := _Surroundings(), found)
    loops = {loop for each in found for loop in each.loops}
    divisions = ir.collect([[each.target, each.value] for each in found], DIVISIONS)
    digits = {first.origins[loop.var]: _digits(loop, divisions) for loop in loops}
    if any(len(sizes) > 1 for sizes in digits.values()):
        _visit(func.body, _Surroundings(digits=digits), found := [])
    if not found:
        raise NotApplicable("the function stores nothing")
    if len({ir.dtype_of(loop.var) for each in found for loop in each.loops}) > 1:
        raise NotApplicable("its loops count in different types")
    known = ir.variables_in([func.params, [each.buffer for each in found]])
    for each in found:
        used = ir.variables_in([each.target, each.value, each.conditions])
        if not used <= known | {loop.var for loop in each.loops}:
            raise NotApplicable("it reads a variable that no loop or assignment sets")
        calls = ir.collect(each.value, tvm.ir.Call)
        if any(word in (ir.call_name(c) or "call_") for c in calls for word in ("call_", "_ptr")):
            raise NotApplicable("it calls other code")
    return found


def _visit(statement: Any, around: _Surroundings, found: list[Assignment]) -> None:
    for each in ir.statements_of(statement):
        if isinstance(each, tirx.Bind):
            values = {**around.values, each.var: around.read(each.value)}
            reads = {**around.early_by_name, each.var: around.reads_of(each.value, len(found))}
            around = replace(around, values=values, early_by_name=reads)
        elif isinstance(each, tirx.BufferStore):
            found.append(_assignment(each, around))
        elif isinstance(each, tirx.For):
            _visit(each.body, _inside_loop(each, around, len(found)), found)
        elif isinstance(each, s_tir.SBlockRealize):
            _visit_block(each, around, found)
        elif isinstance(each, tirx.IfThenElse):
            condition, position = each.condition, len(found)
            _visit(each.then_case, around.where(condition, position), found)
            if each.else_case is not None:
                _visit(each.else_case, around.where(tirx.Not(condition), position), found)
                _join_branches(found, position, around.read(condition), around)
        elif not isinstance(each, tirx.AllocBuffer):
            raise NotApplicable(f"it has a statement of the kind {type(each).__name__}")


def _assignment(store: Any, around: _Surroundings) -> Assignment:
    target = around.read(tirx.BufferLoad(store.buffer, store.indices))
    target, value = (simplified(each, around.loops) for each in (target, around.read(store.value)))
    if "x" in ir.dtype_of(value):
        raise NotApplicable("it stores whole vectors")
    early = around.early + around.through_names(store)
    return Assignment(around.name, around.loops, around.conditions, target, value, early)


def _inside_loop(loop: Any, around: _Surroundings, position: int) -> _Surroundings:
    start, extent = around.read(loop.min), around.read(loop.extent)
    if loop.thread_binding or not (loop.step is None or is_number(loop.step, 1)):
        raise NotApplicable("a loop has a step or is bound to threads")
    used = ir.variables_in(extent)
    is_size = used and all(range_of(var) is not None for var in used)
    least, most = [size_of(extent)] * 2 if is_size else bounds(extent, around.loops)
    if ir.loads_in([start, extent]) or not (is_size or 0 < most < _LONGEST_LOOP):
        raise NotApplicable("the length of a loop has no known bound")
    index, loops = like(0, loop.loop_var), list(around.loops)
    for size in around.digits.get(loop.loop_var, [most] * (most != 1)):
        loops.append(new_axis(str(loop.loop_var.name), size, ir.dtype_of(loop.loop_var)))
        around.origins[loops[-1].var] = loop.loop_var
        index = index * like(size, index) + loops[-1].var
    around = replace(
        around, loops=tuple(loops), values={**around.values, loop.loop_var: start + index}
    )
    return around.where(index < extent, position) if least < most else around


def _digits(loop: Axis, divisions: Sequence[Expr]) -> list[int]:
    """The extents of the loops that were fused into one, going by what it is divided by."""
    if is_ranged(extent := loop.extent):
        return [extent]
    cuts = {1, extent}
    for division in divisions:
        divisor, dividend = division.b, division.a
        while isinstance(dividend, tirx.FloorDiv):
            divisor, dividend = divisor * dividend.b, dividend.a
        while isinstance(dividend, tirx.FloorMod):
            dividend = dividend.a
        if dividend.same_as(loop.var) and isinstance(divisor, tirx.IntImm):
            size = int(divisor)
            if 0 < size < extent and all(max(size, cut) % min(size, cut) == 0 for cut in cuts):
                cuts.add(size)
    ordered = sorted(cuts, reverse=True)
    return [large // small for large, small in itertools.pairwise(ordered)]


def _visit_block(realize: Any, around: _Surroundings, found: list[Assignment]) -> None:
    block = realize.block
    if ir.loads_in(around.read(realize.iter_values)):
        raise NotApplicable(f"block {block.name_hint} takes its indices from a buffer")
    if block.match_buffers:
        raise NotApplicable(f"block {block.name_hint} views a buffer under another shape")
    bound = {
        iterator.var: around.read(value).astype(ir.dtype_of(iterator.var))
        for iterator, value in zip(block.iter_vars, realize.iter_values, strict=True)
    }
    around = around.where(realize.predicate, len(found))
    name = "" if block.name_hint == "root" else block.name_hint
    around = replace(around, name=name, values={**around.values, **bound})
    if block.init is not None:
        reducing = [each for each in block.iter_vars if each.iter_type == each.CommReduce]
        dropped = ir.variables_in([bound[each.var] for each in reducing])
        loops = tuple(loop for loop in around.loops if loop.var not in dropped)
        conditions = [each for each in around.conditions if not ir.variables_in(each) & dropped]
        _visit(block.init, replace(around, loops=loops, conditions=tuple(conditions)), found)
    _visit(block.body, around, found)


def _join_branches(
    found: list[Assignment], position: int, condition: Expr, around: _Surroundings
) -> None:
    """Makes one assignment of an `if` whose branches both store to one element."""
    if len(found) == position + 2:
        first, second = found[position:]
        sizes = len(around.conditions) + len(conjuncts(condition)), len(around.conditions) + 1
        if (
            first.loops == second.loops == around.loops
            and (len(first.conditions), len(second.conditions)) == sizes
            and tvm_ffi.structural_equal(first.target, second.target)
        ):
            value = tirx.if_then_else(condition, first.value, second.value)
            early = tuple(read for read in second.early if read.since <= position)
            found[position:] = [
                replace(first, conditions=around.conditions, value=value, early=first.early + early)
            ]
