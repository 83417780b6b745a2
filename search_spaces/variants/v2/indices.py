"""Index arithmetic that knows the bounds of a stage's axes."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Expr
from search_spaces.size_expressions import size_expression
from search_spaces.sizes import RangedSize
from search_spaces.stages import Axis, Stage, map_loads, new_axis

DIVISIONS = (tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod)
_MOST_ENUMERATED = 4096


def analyzer_of(axes: Iterable[Axis]) -> Any:
    analyzer = tvm.sym.Analyzer()
    for axis in axes:
        analyzer.bind(axis.var, tvm.ir.Range(like(0, axis.var), like(axis.extent, axis.var)))
    return analyzer


def like(number: float, value: Expr) -> Expr:
    if isinstance(number, RangedSize):
        return size_expression(number, ir.dtype_of(value))
    return tirx.const(number, ir.dtype_of(value))


def identity_for(reducer: str, value: Expr) -> Expr:
    """The number of the value's type that changes nothing when it is combined with another."""
    dtype = ir.dtype_of(value)
    if reducer in ("sum", "product") or dtype == "bool":
        return like(int(reducer in ("product", "min")), value)
    if "float" in dtype:
        return like(-math.inf if reducer == "max" else math.inf, value)
    return tirx.min_value(dtype) if reducer == "max" else tirx.max_value(dtype)


def axis_like(axis: Axis, extent: int | None = None, suffix: str = "") -> Axis:
    dtype = ir.dtype_of(axis.var)
    return new_axis(axis.name + suffix, extent or axis.extent, dtype, reduces=axis.reduces)


def element(stage: Stage, at: Sequence[Expr] | None = None) -> Expr:
    """A load of a stage's result, by default at the stage's own axes."""
    indices = [axis.var for axis in stage.spatial_axes] if at is None else list(at)
    return tirx.BufferLoad(stage.buffer, indices)


def inlined(value: Expr, stage: Stage) -> Expr:
    """`value` with the formula of an elementwise stage in place of each load of its result."""

    def expand(load: Expr) -> Expr:
        if not load.source.same_as(stage.buffer):
            return load
        pairs = zip(stage.axes, load.indices, strict=True)
        return ir.substitute(stage.value, {a.var: at.astype(ir.dtype_of(a.var)) for a, at in pairs})

    return map_loads(value, expand)


def guarded(condition: Expr, value: Expr, otherwise: Expr) -> Expr:
    if isinstance(condition, tirx.IntImm):
        return value if int(condition) else otherwise
    return tirx.if_then_else(condition, value, otherwise)


def branches(value: Expr) -> tuple[Expr, Expr, Expr] | None:
    """The condition and both arms of a choice, however it is written."""
    if isinstance(value, tirx.Select):
        return value.condition, value.true_value, value.false_value
    return tuple(value.args) if ir.call_name(value) == "if_then_else" else None


def conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, tirx.And):
        return [*conjuncts(condition.a), *conjuncts(condition.b)]
    return [condition]


def all_of(conditions: Sequence[Expr]) -> Expr:
    return tirx.all(*conditions) if conditions else tirx.const(True, "bool")


def is_number(value: Expr | None, number: float) -> bool:
    return isinstance(value, tirx.IntImm | tirx.FloatImm) and value.value == number


def divisions_in(root: Any) -> int:
    return len(ir.collect(root, DIVISIONS))


def simplified(value: Expr, axes: Iterable[Axis]) -> Expr:
    """Simplifies indices and the conditions on them. Arithmetic on elements stays as it is."""
    simplify = analyzer_of(axes).simplify

    def load(old: Expr) -> Expr:
        indices = [at if ir.loads_in(at) else simplify(at) for at in old.indices]
        return tirx.BufferLoad(old.source, indices)

    def choice(old: Expr) -> Expr:
        if (arms := branches(old)) is None or ir.loads_in(arms[0]):
            return old
        condition = simplify(arms[0])
        if isinstance(old, tirx.Select) and not isinstance(condition, tirx.IntImm):
            return tirx.Select(condition, *arms[1:])
        if is_number(arms[1], 0) and is_number(arms[2], 0):
            return arms[1]
        return guarded(condition, *arms[1:])

    rules = [(tvm.ir.TensorLoad, load), (tvm.ir.Call, choice), (tirx.Select, choice)]
    return tvm_ffi.structural_map(value, rules)


def bounds(index: Expr, axes: Sequence[Axis]) -> tuple[int, int]:
    """The least and the greatest value of an index, exactly if its axes are short."""
    used = [axis for axis in axes if axis.var in ir.variables_in(index)]
    analyzer = analyzer_of(used)
    if not divisions_in(index) or math.prod(axis.extent for axis in used) > _MOST_ENUMERATED:
        bound = analyzer.const_int_bound(analyzer.simplify(index))
        return int(bound.min_value), int(bound.max_value)
    found = [
        analyzer.const_int_bound(analyzer.simplify(ir.substitute(index, dict(point))))
        for point in itertools.product(
            *([(axis.var, like(i, axis.var)) for i in range(axis.extent)] for axis in used)
        )
    ]
    return min(int(b.min_value) for b in found), max(int(b.max_value) for b in found)


def with_axes(
    stage: Stage, old: Sequence[Axis], new: Sequence[Axis], indices: Callable[..., Sequence[Expr]]
) -> Stage:
    """The stage over other reduction axes. `indices` gives the old ones from the new."""
    at = dict(zip((a.var for a in old), indices(*(a.var for a in new)), strict=True))
    axes = [
        each
        for axis in stage.axes
        for each in (new if axis is old[0] else [] if axis in old else [axis])
    ]
    return replace(stage, axes=tuple(axes), value=simplified(ir.substitute(stage.value, at), axes))
