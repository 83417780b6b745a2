"""Ends loops at sizes that are known only at run time, and compiles each remainder.

    for i in range(86):                     for i in range(n // 6):
        for k in range(384):                    for k in range(384): ...6 rows...
            for row in unroll(6):           if n % 6 == 5:
                if i*6 + row < n: ...           for k in range(384): ...5 rows...
                                            elif n % 6 == 4: ...

A remainder without a loop of its own keeps its guards, and one across lanes gets a mask. Any guard
that is not understood stays where it is, which is slower and still right.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from search_spaces import ir
from search_spaces.cpu.guards import (
    Guard,
    read_guard,
    replace_comparisons,
    size_comparisons,
    span_of,
)
from search_spaces.cpu.partial_vectors import mask_lanes
from search_spaces.cpu.prefetch import is_prefetch
from search_spaces.ir import Buffer, Expr, PrimFunc, Var
from search_spaces.linear import Linear
from search_spaces.ranges.kernel import SIZES
from search_spaces.variants.v2.indices import conjuncts

_INNER_KINDS = (tirx.ForKind.UNROLLED, tirx.ForKind.VECTORIZED)
# Each version is a copy of a loop's body, so this bounds the size of the code.
_MOST_VERSIONS = 32


@dataclass(frozen=True)
class _Digit:
    """One of the loops that were fused into one: `fused // step % count`."""

    var: Var
    step: int
    count: int


def end_loops_at_sizes(func: PrimFunc) -> PrimFunc:
    """It runs just before vectorization, when the guards on fixed sizes are gone."""
    if SIZES not in (func.attrs or {}):
        return func
    return func.with_body(mask_lanes(_rewritten(func.body, is_outermost=True), func))


def _rewritten(node: Any, *, is_outermost: bool = False) -> Any:
    again = functools.partial(_rewritten, is_outermost=is_outermost)
    if isinstance(node, tirx.SeqStmt):
        return ir.sequence([again(each) for each in node.seq])
    if isinstance(node, tirx.IfThenElse):
        return tirx.IfThenElse(node.condition, again(node.then_case), again(node.else_case))
    if isinstance(node, tirx.AttrStmt):
        return tirx.AttrStmt(node.node, node.attr_key, node.value, again(node.body))
    if not isinstance(node, tirx.For) or node.kind in _INNER_KINDS or not size_comparisons(node):
        return node
    digits = _digits_of(node)
    counts = [_steps_needed(node, digit, digits) for digit in digits]
    loop = ir.replace_loop(node, body=_rewritten(node.body))
    result = _ended(loop, digits, counts)
    return _versioned(result, _groups(result, None)) if is_outermost else result


def _ended(loop: Any, digits: Sequence[_Digit], counts: Sequence[Expr]) -> Any:
    """The loop over only those steps that do anything, with a version for each remainder."""
    var, groups = loop.loop_var, _groups(loop.body, loop.loop_var)
    if any(not isinstance(count, tirx.IntImm) for count in counts[1:]):
        step, value, within = tirx.Var("step", var.ty), tirx.const(0, ir.dtype_of(var)), 1
        for digit, count in reversed(list(zip(digits, counts, strict=True))):
            value, within = value + step // within % count * digit.step, within * count
        body = ir.sequence([tirx.Bind(var, value), _versioned(loop.body, groups)])
        return ir.replace_loop(loop, loop_var=step, extent=within, body=body)
    extent = counts[0] * digits[0].step if digits else loop.extent
    stepping = [g for g in groups if _stride(g[0].outer, var) > 0] if digits else []
    if loop.kind != tirx.ForKind.SERIAL or not stepping:
        return ir.replace_loop(loop, extent=extent, body=_versioned(loop.body, groups))
    # The whole tiles get a loop of their own, so that nothing in it is tested.
    group, others = stepping[0], [g for g in groups if g is not stepping[0]]
    below = group[0].outer + Linear(constant=max(guard.most for guard in group))
    whole = _steps_below_zero(below, var, extent)
    body = replace_comparisons(loop.body, [(g.node, tirx.const(g.sense, "bool")) for g in group])
    last = _versioned(loop.body, [group, *others], is_past_whole=True)
    return ir.sequence(
        [
            ir.replace_loop(loop, extent=whole, body=_versioned(body, _groups(body, var))),
            ir.replace_loop(loop, min=whole, extent=extent - whole, body=last),
        ]
    )


def _groups(body: Any, var: Var | None) -> list[list[Guard]]:
    """The guards that depend on `var` and on no serial loop of `body`, by their `outer`."""
    loops = ir.collect(body, tirx.For)
    inner = {each.loop_var: span_of(each) for each in loops if each.kind in _INNER_KINDS}
    inner = {name: span for name, span in inner.items() if span}
    within = {each.loop_var for each in loops} | {b.var for b in ir.collect(body, tirx.Bind)}
    groups: list[list[Guard]] = []
    for node in size_comparisons(body):
        guard = read_guard(node, inner)
        used = ir.variables_in([term for term, _ in guard.outer.terms]) if guard else set()
        if guard is None or used & within or any(map(ir.is_buffer, used)):
            continue
        if var is None or var in used:
            guard = guard.mirrored() if var is not None and _falls(guard, var) else guard
            alike = next((g for g in groups if g[0].outer.has_terms_of(guard.outer)), None)
            groups.append([guard]) if alike is None else alike.append(guard)
    return groups


def _falls(guard: Guard, var: Var) -> bool:
    return any(factor < 0 and var in ir.variables_in(term) for term, factor in guard.outer.terms)


def _versioned(
    body: Any,
    groups: Sequence[list[Guard]],
    room: int = _MOST_VERSIONS,
    *,
    is_past_whole: bool = False,
) -> Any:
    """A chain of `if`s that picks a copy of the statements in which the guards are decided."""
    if not groups:
        return body
    statements, group = ir.statements_of(body), groups[0]
    nodes = {guard.node for guard in group}
    found = [i for i, each in enumerate(statements) if nodes & set(size_comparisons(each))]
    if not found:
        return _versioned(body, groups[1:], room)
    first, stop = found[0], found[-1] + 1
    if any(
        isinstance(each, tirx.AllocBuffer | tirx.DeclBuffer | tirx.Bind)
        for each in statements[first:stop]
    ):
        stop = len(statements)
    part = ir.sequence(statements[first:stop])
    cases = list(_cases(part, group, room))[is_past_whole:]
    if room < 2:
        return body
    outer = group[0].outer.expression(ir.dtype_of(group[0].node.a))
    chain = None
    for end, decided in reversed(cases):
        version = _versioned(replace_comparisons(part, decided), groups[1:], room // len(cases))
        chain = version if chain is None else tirx.IfThenElse(outer < end, version, chain)
    before, after = (
        [_versioned(ir.sequence(rest), groups[1:], room)] if rest else []
        for rest in (statements[:first], statements[stop:])
    )
    return ir.sequence([*before, chain, *after])


def _cases(
    part: Any, group: list[Guard], room: int
) -> Iterator[tuple[int, list[tuple[Expr, Expr]]]]:
    """Each version, with the value of `outer` at which it ends: the whole, remainders, nothing."""
    start, end = -max(g.most for g in group), -min(g.least for g in group)
    yield start, [(g.node, tirx.const(g.sense, "bool")) for g in group]
    loops = ir.collect(part, tirx.For)
    lanes = {each.loop_var for each in loops if each.kind == tirx.ForKind.VECTORIZED}
    repeated = [each for each in loops if each.kind not in _INNER_KINDS]
    is_hot = any(g.node in set(size_comparisons(repeated)) for g in group)
    if is_hot and end - start < room and not lanes & ir.variables_in([g.node for g in group]):
        for outer in range(start, end):
            yield outer + 1, [(g.node, g.at(outer)) for g in group]
    elif start < end:
        yield end, []
    yield end + 1, [(g.node, tirx.const(not g.sense, "bool")) for g in group]


def _digits_of(loop: Any) -> list[_Digit]:
    """The outermost first. A loop whose bounds are not plain has none."""
    var, span = loop.loop_var, span_of(loop)
    if not span or span.start:
        return []

    def step_of(expr: Expr) -> int | None:
        """How many steps of the loop make one of a run of its digits."""
        if isinstance(expr, tirx.FloorDiv | tirx.FloorMod) and isinstance(expr.b, tirx.IntImm):
            if (step := step_of(expr.a)) is not None:
                return step * int(expr.b) if isinstance(expr, tirx.FloorDiv) else step
            return None
        return 1 if expr.same_as(var) else None

    cuts = ir.collect(size_comparisons(loop), (tirx.FloorDiv, tirx.FloorMod))
    ends = {1, len(span)} | {
        step * int(cut.b)
        for cut in cuts
        if isinstance(cut.b, tirx.IntImm) and (step := step_of(cut.a)) is not None
    }
    pairs = list(itertools.pairwise(sorted(ends, reverse=True)))
    if any(high % low for high, low in pairs) or max(ends) > len(span) or not pairs:
        pairs = [(len(span), 1)]
    return [_Digit(tirx.Var("digit", var.ty), low, high // low) for high, low in pairs]


def _steps_needed(loop: Any, digit: _Digit, digits: Sequence[_Digit]) -> Expr:
    """How many of the digit's steps may store anything that outlives them."""
    dtype, analyzer = ir.dtype_of(loop.loop_var), tvm.sym.Analyzer()
    full = tirx.const(digit.count, dtype)
    spans = {each.var: range(each.count) for each in digits}
    spans |= {each.loop_var: span_of(each) for each in ir.collect(loop.body, tirx.For)}
    for var, span in spans.items():
        if span:
            bounds = (tirx.const(n, ir.dtype_of(var)) for n in (span.start, span.stop))
            analyzer.bind(var, tvm.ir.Range(*bounds))
    fused = sum((each.var * each.step for each in digits), tirx.const(0, dtype))

    @functools.cache
    def steps(test: Expr) -> Expr | None:
        guard = read_guard(test, {})
        if guard is None or ir.loads_in(test):
            return None
        guard = guard if guard.sense else guard.mirrored()
        least = Linear(constant=guard.least)
        for term, factor in guard.outer.terms:
            in_digits = Linear.of(analyzer.simplify(ir.substitute(term, {loop.loop_var: fused})))
            least += Linear(constant=in_digits.constant * factor)
            for part, times in (in_digits * factor).terms:
                if part.same_as(digit.var) or not ir.variables_in(part) & spans.keys():
                    least += Linear(((part, times),))
                    continue
                bound = analyzer.const_int_bound(part)
                if abs(end := int(bound.min_value if times > 0 else bound.max_value)) > 2**31:
                    return None
                least += Linear(constant=end * times)
        return _steps_below_zero(least, digit.var, full) if _stride(least, digit.var) > 0 else None

    local = {each.buffer for each in ir.collect(loop.body, tirx.AllocBuffer)}
    needs: dict[str, Expr] = {}
    for buffer, tests in _stores(loop.body, ()):
        if buffer not in local:
            if not (counts := [n for n in map(steps, tests) if n is not None]):
                return full
            needs[str(counts[0])] = counts[0]
    return functools.reduce(tirx.max, needs.values()) if needs else full


def _stores(node: Any, tests: tuple[Expr, ...]) -> Iterator[tuple[Buffer | None, tuple[Expr, ...]]]:
    """The buffer of each store, and the guards on sizes around it. None stands for a call."""
    if isinstance(node, tirx.BufferStore):
        yield node.buffer, tests
    elif isinstance(node, tirx.IfThenElse):
        own = set(size_comparisons(node))
        yield from _stores(
            node.then_case, (*tests, *(t for t in conjuncts(node.condition) if t in own))
        )
        yield from _stores(node.else_case, tests)
    elif isinstance(node, tirx.Evaluate):
        if isinstance(node.value, tvm.ir.Call) and not is_prefetch(node.value):
            yield None, tests
    else:
        for child in (*getattr(node, "seq", ()), *filter(None, [getattr(node, "body", None)])):
            yield from _stores(child, tests)


def _stride(index: Linear, var: Var) -> int:
    return index.stride(var) or 0


def _steps_below_zero(index: Linear, var: Var, most: Expr) -> Expr:
    """For how many of the first `most` values of `var` the index is negative."""
    step, dtype = index.coefficient(var), ir.dtype_of(var)
    room = (index * -1 + Linear(((var, step),), step - 1)).expression(dtype).astype(dtype)
    return tirx.min(tirx.max(room, tirx.const(0, dtype)) // step, most)
