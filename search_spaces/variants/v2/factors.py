"""Rewrites a sum of products until each of its two factors is one plain load.

    sum(if_then_else(1 <= y + r, x[y + r - 1], 0) * (w[2 - r, k] * scale[k]) for r)

becomes a padding stage, a flipped copy of the weights, their contraction, and a scaling after it.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import tvm
import tvm_ffi
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from search_spaces.linear import Linear
from search_spaces.stages import Axis, Stage, new_axis, new_stage
from search_spaces.variants.v2.indices import (
    all_of,
    axis_like,
    bounds,
    branches,
    conjuncts,
    element,
    guarded,
    is_number,
    like,
    simplified,
)

_COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)


def with_loads_as_factors(stage: Stage) -> list[Stage]:
    """The stages that replace a sum. It stays as it is unless it multiplies two arrays."""
    conditions: list[Expr] = []
    value = stage.value
    while (arms := branches(value)) and is_number(arms[2], 0):
        conditions, value = conditions + conjuncts(arms[0]), arms[1]
    reducing = {axis.var for axis in stage.reducing_axes}
    factors = _multiplied(value)
    scales = [each for each in factors if not ir.variables_in(each) & reducing]
    if not is_number(stage.init, 0):
        scales = []
    sides = _two_sides([f for f in factors if not any(f is each for each in scales)], stage.axes)
    if sides is None:
        return [stage]
    for condition in conditions:
        owner = next((i for i in (0, 1) if _is_bounds_check(condition, sides[i])), None)
        if owner is None:
            return [stage]
        arms = branches(sides[owner])
        if not arms or not is_number(arms[2], 0):
            arms = all_of([]), sides[owner], like(0, value)
        sides[owner] = guarded(tirx.And(condition, arms[0]), *arms[1:])
    hoisted = [_hoisted(side, stage, f"{stage.name}_factor{i}") for i, side in enumerate(sides)]
    before = [producer for producer, _ in hoisted if producer]
    if any(producer.size * 2 > stage.work for producer in before):
        return [stage]
    product = tirx.Mul(*(load for _, load in hoisted))
    if not scales:
        return [*before, replace(stage, value=product)]
    total = new_stage(f"{stage.name}_sum", stage.axes, product, "sum", stage.init)
    return [*before, total, following(stage, functools.reduce(tirx.Mul, scales, element(total)))]


def with_plain_constants(
    stage: Stage, loads: Sequence[Expr], constants: Collection[Buffer]
) -> list[Stage]:
    """Copies a constant factor that is read flipped, flattened or in part, so it can be packed."""
    before = []
    for position, load in enumerate(loads):
        used = [a for a in stage.axes if a.var in ir.variables_in(load) and a.extent > 1]
        dimensions = zip(load.indices, ir.shape_of(load.source), strict=True)
        whole = {(axis.var, axis.extent) for axis in used}
        is_plain = all(extent == 1 or (index, extent) in whole for index, extent in dimensions)
        grows = math.prod(a.extent for a in used) > math.prod(ir.shape_of(load.source))
        if (
            load.source in constants
            and not is_plain
            and not grows
            and not ir.loads_in(load.indices)
        ):
            own = [new_axis(a.name, a.extent, ir.dtype_of(a.var)) for a in used]
            at = {axis.var: like(0, axis.var) for axis in stage.axes}
            at |= {old.var: new.var for old, new in zip(used, own, strict=True)}
            copy = new_stage(f"{stage.name}_constant{position}", own, ir.substitute(load, at))
            plain = element(copy, [axis.var for axis in used])
            stage = replace(stage, value=ir.replace_node(stage.value, load, plain))
            before.append(copy)
    return [*before, stage]


def following(stage: Stage, value: Expr) -> Stage:
    """An elementwise stage in the place of another, whose spatial axes `value` is written in."""
    own = tuple(map(axis_like, stage.spatial_axes))
    at = {axis.var: like(0, axis.var) for axis in stage.reducing_axes}
    at |= {old.var: new.var for old, new in zip(stage.spatial_axes, own, strict=True)}
    return Stage(stage.name, stage.buffer, own, ir.substitute(value, at))


def _multiplied(value: Expr) -> list[Expr]:
    if isinstance(value, tirx.Mul):
        return [*_multiplied(value.a), *_multiplied(value.b)]
    return [value]


def _two_sides(factors: Sequence[Expr], axes: Sequence[Axis]) -> list[Expr] | None:
    """Joins each factor to one that varies along all of its axes. Two must be left."""
    long = {axis.var for axis in axes if axis.extent > 1}
    used = [ir.variables_in(factor) & long for factor in factors]
    leaders = sorted(range(len(factors)), key=lambda i: -len(used[i]))
    second = next((i for i in leaders[1:] if not used[i] <= used[leaders[0]]), None)
    if len(factors) < 2 or (second is None and all(each == long for each in used)):
        return None
    pair = sorted([leaders[0], leaders[1] if second is None else second])
    sides = [factors[i] for i in pair]
    for i in leaders:
        if i not in pair:
            homes = [side for side in (1, 0) if used[i] <= used[pair[side]]]
            if not homes:
                return None
            home = min(homes, key=lambda side: len(used[pair[side]]))
            sides[home] = tirx.Mul(sides[home], factors[i])
    return sides if all(map(ir.loads_in, sides)) else None


def _windows(factor: Expr) -> list[Linear]:
    """The sums of several axes, such as `2 * y + r`, at which a factor's loads are indexed."""
    found: list[Linear] = []
    for load in ir.loads_in(factor):
        for index in load.indices:
            linear = Linear.of(index)
            while len(linear.terms) == 1 and isinstance(linear.terms[0][0], tirx.FloorDiv):
                linear = Linear.of(linear.terms[0][0].a)
            if len(linear.terms) > 1 and not any(linear.has_terms_of(each) for each in found):
                found.append(Linear(linear.terms))
    return [] if any(ir.loads_in(load.indices) for load in ir.loads_in(factor)) else found


def _in_terms_of(value: Expr, window: Linear, position: Expr) -> Expr:
    """Writes `position` wherever the window's terms occur together."""

    def rewritten(linear: Linear, dtype: str) -> Expr | None:
        term, factor = window.terms[0]
        times = linear.coefficient(term) // factor
        rest = linear + window * -times
        if not times or any(rest.coefficient(each) for each, _ in window.terms):
            return None
        return position * times + rest.expression(dtype)

    def total(node: Expr) -> Expr:
        if not ir.dtype_of(node).startswith("int") or ir.loads_in(node):
            return node
        new = rewritten(Linear.of(node), ir.dtype_of(node))
        return node if new is None else new

    def comparison(node: Expr) -> Expr:
        if not ir.dtype_of(node.a).startswith("int") or ir.loads_in(node):
            return node
        new = rewritten(Linear.of(node.a) + Linear.of(node.b) * -1, ir.dtype_of(node.a))
        return node if new is None else type(node)(new, like(0, new))

    rules: list[tuple[object, Callable[[Expr], Expr]]]
    rules = [((tirx.Add, tirx.Sub), total), (_COMPARISONS, comparison)]
    return tvm_ffi.structural_map(value, rules)


def _is_bounds_check(condition: Expr, factor: Expr) -> bool:
    """Whether the condition tests one index of the factor, as that of padding does."""
    for window in _windows(factor):
        position = tirx.Var("position", window.terms[0][0].ty)
        if ir.variables_in(_in_terms_of(condition, window, position)) == {position}:
            return True
    used = ir.variables_in(condition)
    return len(used) == 1 and used <= ir.variables_in(factor)


def _hoisted(factor: Expr, stage: Stage, name: str) -> tuple[Stage | None, Expr]:
    """A stage that computes each value of the factor once, and the load that replaces it."""
    bare, casts = factor, []
    while isinstance(bare, tirx.Cast):
        casts.append(ir.dtype_of(bare))
        bare = bare.value
    if (arms := branches(bare)) and isinstance(arms[1], tirx.Cast) and is_number(arms[2], 0):
        casts.append(ir.dtype_of(bare))  # padding comes first, so that the copy stays narrow
        bare = guarded(arms[0], arms[1].value, like(0, arms[1].value))
    if isinstance(bare, tvm.ir.TensorLoad):
        return None, factor
    dtype = ir.dtype_of(stage.axes[0].var)
    value = bare
    indices = {a.var: (Axis(a.var, a.extent), a.var) for a in stage.axes}
    for number, window in enumerate(_windows(bare)):
        least, most = bounds(window.expression(dtype), stage.axes)
        axis = new_axis(f"window{number}", most - least + 1, dtype)
        new = _in_terms_of(value, window, axis.var + least)
        if not ir.variables_in(new) & ir.variables_in(window.expression(dtype)):
            value, indices[axis.var] = new, (axis, window.expression(dtype) - least)
    in_order = [*ir.collect([load.indices for load in ir.loads_in(value)], tirx.Var)]
    largest = max(ir.loads_in(value), key=lambda load: math.prod(ir.shape_of(load.source)))
    in_order = [*ir.collect(largest.indices, tirx.Var), *in_order, *ir.collect(value, tirx.Var)]
    used = [indices[var] for var in dict.fromkeys(in_order) if var in indices]
    own = [axis_like(axis) for axis, _ in used]
    at = {old.var: new.var for (old, _), new in zip(used, own, strict=True)}
    producer = new_stage(name, own, simplified(ir.substitute(value, at), own))
    load = element(producer, [index for _, index in used])
    return producer, functools.reduce(lambda x, dtype: tirx.Cast(dtype, x), reversed(casts), load)
