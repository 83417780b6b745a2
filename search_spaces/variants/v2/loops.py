"""Finds the stages in loops that are not written as one block for each buffer.

    for i, j:                           product[i, j] = sum(a[i, k] * b[k, j] for k)
        acc = 0                         c[i, j] = max(product[i, j], 0)
        for k: acc += a[i, k] * b[k, j]
        c[i, j] = max(acc, 0)

Each assignment becomes a stage with a buffer of its own. That is right if the loops which two
assignments share carry no dependence between them.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import tvm_ffi
from tvm import tirx

from search_spaces import ir
from search_spaces.errors import NotApplicable
from search_spaces.ir import Buffer, Expr, PrimFunc, Var
from search_spaces.linear import Linear
from search_spaces.stages import REDUCER_NODES, Axis, Reducer, Stage, map_loads, new_axis, new_stage
from search_spaces.variants.v2.arg_extremes import with_arg_extremes_apart
from search_spaces.variants.v2.assignments import Assignment, read_assignments
from search_spaces.variants.v2.indices import (
    all_of,
    analyzer_of,
    element,
    guarded,
    identity_for,
    inlined,
    is_number,
    like,
    simplified,
)


def stages_of_loops(func: PrimFunc) -> list[Stage]:
    """Raises NotApplicable if the order of its iterations matters, as in a scan."""
    assignments = _with_starts_outside(read_assignments(func))
    assignments, private = with_private_buffers(assignments, set(func.params))
    assignments = with_arg_extremes_apart(assignments)
    _check_dependences(assignments)
    dtype = next((ir.dtype_of(loop.var) for each in assignments for loop in each.loops), "int32")
    inputs = set(func.params) - {each.buffer for each in assignments}
    latest: dict[Buffer, Stage] = {}
    stages: list[Stage] = []

    def current(load: Expr) -> Expr:
        if load.source in inputs:
            return load
        if (stage := latest.get(load.source)) is None:
            raise NotApplicable("it reads a buffer that it has not yet filled")
        is_formula = not stage.reducer and (load.source in private or not stage.sources)
        newest = element(stage, load.indices)
        return inlined(newest, stage) if is_formula else newest

    for number, assignment in enumerate(assignments):
        if assignment.buffer in private - set(latest) and not assignment.repeating_loops:
            assignment = replace(assignment, conditions=())  # all that read it have them too
        is_last = all(later.name != assignment.name for later in assignments[number + 1 :])
        name = (
            assignment.name if assignment.name and is_last else f"{assignment.buffer.name}_{number}"
        )
        stages += _stages_of(assignment, name, dtype, current)
        latest[assignment.buffer] = stages[-1]
    results = {latest[param].buffer: param for param in func.params if param in latest}
    return [
        replace(each, buffer=results.get(each.buffer, each.buffer), value=value)
        for each in stages
        for value in [ir.substitute(each.value, results)]
    ]


def _with_starts_outside(assignments: list[Assignment]) -> list[Assignment]:
    """Takes `if k == 0: c = 0` out of the loop over `k`, where the update of `c` follows it."""
    result = list(assignments)
    for position, (start, update) in enumerate(itertools.pairwise(assignments)):
        loops = start.repeating_loops
        repeated = {loop.var for loop in loops}
        tests = [each for each in start.conditions if ir.variables_in(each) & repeated]
        tested = {t.a for t in tests if isinstance(t, tirx.EQ) and is_number(t.b, 0)}
        if (
            tests
            and tested == repeated
            and len(tests) == len(loops)
            and not ir.variables_in(start.value) & repeated
            and tvm_ffi.structural_equal(start.target, update.target)
            and start.loops == update.loops
        ):
            kept = tuple(loop for loop in start.loops if loop not in loops)
            others = tuple(c for c in start.conditions if not ir.variables_in(c) & repeated)
            result[position] = replace(start, loops=kept, conditions=others)
    return result


def with_private_buffers(
    assignments: list[Assignment], params: set[Buffer]
) -> tuple[list[Assignment], set[Buffer]]:
    """Gives a temporary that each iteration of some loops fills anew an axis for each of them."""
    private = set()
    for buffer in dict.fromkeys(each.buffer for each in assignments if each.buffer not in params):
        users = [a for a in assignments if buffer in ir.variables_in([a.target, a.loads])]
        stored = ir.variables_in([a.target for a in users if a.buffer.same_as(buffer)])
        loops = [
            loop
            for loop in users[0].loops
            if loop.var not in stored and all(loop in each.loops for each in users)
        ]
        is_fresh = users[0].buffer.same_as(buffer) and buffer not in ir.variables_in(users[0].loads)
        is_fresh = is_fresh and all(
            tvm_ffi.structural_equal(
                each.conditions[: len(users[0].conditions)], users[0].conditions
            )
            for each in users
        )
        if loops and is_fresh:
            assignments, wider = _widened(assignments, buffer, loops, users[-1].target)
            private.add(wider)
    return assignments, private


def _widened(
    assignments: list[Assignment], buffer: Buffer, loops: Sequence[Axis], result: Expr
) -> tuple[list[Assignment], Buffer]:
    """A scalar is laid out as the `result` that it ends up in, whatever the order of the loops."""
    kept = [dim for dim, extent in enumerate(ir.shape_of(buffer)) if extent != 1]
    shape = [*(loop.extent for loop in loops), *(ir.shape_of(buffer)[dim] for dim in kept)]
    at = [loop.var for loop in loops]
    if not kept and ir.variables_in(result.indices) == set(at):
        shape, at = list(ir.shape_of(result.source)), list(result.indices)
    wider = tirx.decl_buffer(shape, ir.dtype_of(buffer), buffer.name, layout=None)

    def moved(load: Expr) -> Expr:
        if not load.source.same_as(buffer):
            return load
        return tirx.BufferLoad(wider, [*at, *(load.indices[d] for d in kept)])

    rewritten = [
        replace(
            each,
            conditions=tuple(map_loads(condition, moved) for condition in each.conditions),
            target=map_loads(each.target, moved),
            value=map_loads(each.value, moved),
            early=tuple(
                replace(r, buffer=wider) if r.buffer.same_as(buffer) else r for r in each.early
            ),
        )
        for each in assignments
    ]
    return rewritten, wider


def check_early_reads(assignments: Sequence[Assignment]) -> None:
    """Raises NotApplicable unless each assignment may evaluate its own conditions and names."""
    for position, each in enumerate(assignments):
        for read in each.early:
            end = position if read.depth >= len(each.loops) else len(assignments)
            if any(read.buffer.same_as(other.buffer) for other in assignments[read.since : end]):
                raise NotApplicable("a condition or a named value reads what is then overwritten")


def _check_dependences(assignments: Sequence[Assignment]) -> None:
    check_early_reads(assignments)
    for each in assignments:
        for store in assignments:
            for access in (each.target, *each.loads):
                if access.source.same_as(store.buffer) and not _is_local(store, each, access):
                    raise NotApplicable("an iteration reads or overwrites what another has stored")


def _is_local(store: Assignment, user: Assignment, access: Expr) -> bool:
    """Whether the access reaches only what the store writes in that iteration of shared loops."""
    if user is store:
        return bool(tvm_ffi.structural_equal(access, store.target))
    shared = {loop.var for loop in store.loops if loop in user.loops}
    extents = {loop.var: loop.extent for loop in (*store.loops, *user.loops)}

    def pattern(index: Expr) -> object:
        linear = Linear.of(index)
        own = [
            (factor, extents.get(term, 0)) for term, factor in linear.terms if term not in shared
        ]
        return [linear.coefficient(var) for var in shared], sorted(own), linear.constant

    return shared <= ir.variables_in(store.target.indices) and all(
        pattern(written) == pattern(read)
        for written, read in zip(store.target.indices, access.indices, strict=True)
        if ir.variables_in(written) & shared
    )


def _stages_of(
    assignment: Assignment, name: str, dtype: str, current: Callable[[Expr], Expr]
) -> list[Stage]:
    """`current` maps a load to one of the latest stage that has filled its buffer."""
    spatial, at, inside = _spatial_axes(assignment, dtype)
    reducing = [new_axis(a.name, a.extent, dtype, reduces=True) for a in assignment.repeating_loops]
    at |= {old.var: new.var for old, new in zip(assignment.repeating_loops, reducing, strict=True)}
    axes = [*spatial, *reducing]

    def moved(expr: Expr) -> Expr:
        return simplified(map_loads(ir.substitute(expr, at), current), axes)

    def before() -> Expr:
        return current(tirx.BufferLoad(assignment.buffer, [axis.var for axis in spatial]))

    conditions = [*inside, *map(moved, assignment.conditions)]
    condition = all_of([c for c in conditions if not analyzer_of(axes).can_prove(c)])
    if not reducing:
        value = moved(assignment.value)
        value = value if is_number(condition, 1) else guarded(condition, value, before())
        return [new_stage(name, axes, value)]
    reducer, term = _read_update(assignment)
    identity, start = identity_for(reducer, term), before()
    value = guarded(condition, moved(term), identity)
    if isinstance(start, tirx.IntImm | tirx.FloatImm):
        return [new_stage(name, axes, value, reducer, start)]
    total = new_stage(f"{name}_{reducer}", axes, value, reducer, identity)
    own = [new_axis(axis.name, axis.extent, dtype) for axis in spatial]
    result = REDUCER_NODES[reducer](element(total), start)
    renamed = {old.var: new.var for old, new in zip(spatial, own, strict=True)}
    return [total, new_stage(name, own, ir.substitute(result, renamed))]


def _spatial_axes(
    assignment: Assignment, dtype: str
) -> tuple[list[Axis], dict[Var, Expr], list[Expr]]:
    """An axis for each dimension, the loops in terms of them, and where the loops reach."""
    loops: Mapping[Var, Axis] = {loop.var: loop for loop in assignment.loops}
    axes, at, inside = [], {}, []
    pairs = zip(assignment.target.indices, ir.shape_of(assignment.buffer), strict=True)
    for dimension, (index, extent) in enumerate(pairs):
        linear, axis, reach = Linear.of(index), new_axis(f"i{dimension}", extent, dtype), 1
        for var, factor in sorted(linear.terms, key=lambda term: term[1]):
            if var not in loops or var in at or factor != reach:
                raise NotApplicable("its loops do not fill a buffer axis by axis")
            reach *= loops[var].extent
            at[var] = (axis.var - linear.constant) // factor % loops[var].extent
            if reach == math.prod(loops[v].extent for v, _ in linear.terms if v in loops):
                at[var] = (axis.var - linear.constant) // factor
        inside += [axis.var >= linear.constant, axis.var < like(linear.constant + reach, axis.var)]
        axes.append(axis)
    return axes, at, inside


def _read_update(assignment: Assignment) -> tuple[Reducer, Expr]:
    value, old = assignment.value, assignment.target
    if isinstance(value, tirx.Sub):
        value = tirx.Add(value.a, value.b * like(-1, value))
    if ir.call_name(value) == "fma":
        value = tirx.Add(value.args[2], value.args[0] * value.args[1])
    for reducer, node in REDUCER_NODES.items():
        for own, term in (
            [(value.a, value.b), (value.b, value.a)] if isinstance(value, node) else []
        ):
            reads_own = assignment.buffer in ir.variables_in([term, assignment.conditions])
            if tvm_ffi.structural_equal(own, old) and not reads_own:
                return reducer, term
    raise NotApplicable("a loop updates an element by no sum, product, maximum or minimum")
