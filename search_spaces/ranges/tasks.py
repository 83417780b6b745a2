"""A ranged task at fixed sizes."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from search_spaces import ir
from search_spaces.errors import NotApplicable
from search_spaces.ir import Buffer, Expr, PrimFunc, Var
from search_spaces.size_expressions import range_of, size_expression, size_of
from search_spaces.sizes import SizeRange, is_ranged, ranges_in, size_at
from search_spaces.stages import Axis, Stage, map_loads, read_stages, write_stages
from search_spaces.task import Task
from search_spaces.variants.v2.indices import identity_for

Sizes = Mapping[str, int]

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max)


def size_variables(root: Any) -> dict[Var, SizeRange]:
    """The variables below `root` that stand for ranges, also in the shapes of its buffers."""
    variables = ir.variables_in(root)
    variables |= ir.variables_in([var.shape for var in variables if ir.is_buffer(var)])
    return {var: size for var in variables if (size := range_of(var)) is not None}


@functools.lru_cache(1024)
def ranges_of(task: Task) -> list[SizeRange]:
    """The ranges that a task depends on. An ordinary task has none."""
    return ranges_in(size_variables([task.original.params, task.original.body]).values())


@functools.lru_cache(1024)
def stages_of(task: Task) -> tuple[Stage, ...]:
    """Empty if the task is no list of stages. Such a task runs as it is written."""
    try:
        return read_stages(task.original)
    except NotApplicable:
        return ()


def ranged_extents(task: Task) -> list[int]:
    extents = [extent for param in task.original.params for extent in ir.shape_of(param)]
    extents += [axis.extent for stage in stages_of(task) for axis in stage.axes]
    return list(dict.fromkeys(filter(is_ranged, extents)))


def task_at(task: Task, sizes: Sizes) -> Task:
    """The ordinary task that it is at these sizes."""
    if not ranges_of(task):
        return task
    if stages := stages_of(task):
        func = _with_extents(task.original, stages, sizes, lambda value: formula_at(value, sizes))
    else:
        func = function_at(task.original, sizes)
    return Task(func, task.constants)


def task_up_to(task: Task, sizes: Sizes) -> Task:
    """The task with the extents of these sizes, and the formulas of all smaller ones.

    A trace of `task_at` applies to it. It has one more parameter, whose shape defines the sizes.
    """
    stages, ranges = read_stages(task.original), ranges_of(task)
    one_each = {var: size_expression(size, ir.dtype_of(var))
                for var, size in size_variables(task.original.body).items()}  # fmt: skip
    masked = [_with_masked_terms(stage, stages) for stage in stages]
    func = _with_extents(task.original, masked, sizes, lambda value: ir.substitute(value, one_each))
    defined = tirx.decl_buffer(list(map(size_expression, ranges)), "int64", "sizes", layout=None)
    params = [*func.params, defined]
    return Task(tirx.PrimFunc(params, func.body, func.ret_type, func.attrs), task.constants)


def function_at(func: PrimFunc, sizes: Sizes) -> PrimFunc:
    """Any function at these sizes. A range that is left out stays one."""
    values = {var: size_at(n, sizes) for var, n in size_variables([func.params, func.body]).items()}
    return with_values(func, {var: n for var, n in values.items() if not is_ranged(n)})


def with_values(func: PrimFunc, values: Mapping[Var, int]) -> PrimFunc:
    """Puts sizes in the place of scalar parameters, or of variables in the parameters' shapes."""
    if not values:
        return func
    given = {var: size_expression(size, ir.dtype_of(var)) for var, size in values.items()}
    # Only parameters can be specialized, so the sizes become parameters first.
    hidden = [var for var in values if var not in set(func.params)]
    opened = tirx.PrimFunc([*func.params, *hidden], func.body, func.ret_type, func.attrs)
    return opened.specialize(given)


def true_constants(task: Task) -> Task:
    """Leaves out of `constants` what cannot be prepared once, because it depends on a size."""
    if not ranges_of(task):
        return task
    params = list(task.original.params)
    constants = {params[i] for i in task.constants if not is_ranged(*ir.shape_of(params[i]))}
    derived: dict[Buffer, set[Buffer]] = {buffer: {buffer} for buffer in constants}
    for stage in stages_of(task):
        if stage.sources and all(source in derived for source in stage.sources):
            origins = set().union(*(derived[source] for source in stage.sources))
            if size_variables([stage.buffer, stage.value]) or is_ranged(stage.work):
                constants -= origins
            else:
                derived[stage.buffer] = origins
    kept = frozenset(i for i in task.constants if params[i] in constants)
    return task if kept == task.constants else Task(task.original, kept)


def _with_extents(
    func: PrimFunc, stages: Sequence[Stage], sizes: Sizes, rewrite: Callable[[Expr], Expr]
) -> PrimFunc:
    def resized(buffer: Buffer) -> Buffer:
        shape = [size_expression(size_at(size_of(n), sizes), ir.dtype_of(n)) for n in buffer.shape]
        return tirx.decl_buffer(shape, ir.dtype_of(buffer), buffer.name, layout=None)

    buffers = {each: resized(each) for each in (*func.params, *(s.buffer for s in stages))}

    def formula(value: Expr) -> Expr:
        return rewrite(map_loads(value, lambda e: tirx.BufferLoad(buffers[e.source], e.indices)))

    fixed = [
        replace(
            stage,
            buffer=buffers[stage.buffer],
            axes=tuple(replace(axis, extent=size_at(axis.extent, sizes)) for axis in stage.axes),
            value=formula(stage.value),
            init=None if stage.init is None else formula(stage.init),
        )
        for stage in stages
    ]
    params = [buffers[param] for param in func.params]
    return write_stages(tirx.PrimFunc(params, tirx.Evaluate(0), func.ret_type, func.attrs), fixed)


def formula_at(value: Expr, sizes: Sizes) -> Expr:
    """With a literal for each size, as a reader would have written the formula at these sizes."""
    numbers = {
        var: size_expression(size_at(size, sizes), ir.dtype_of(var))
        for var, size in size_variables(value).items()
    }

    def fold(node: Expr) -> Expr:
        operands = [node.value] if isinstance(node, tirx.Cast) else [node.a, node.b]
        is_known = all(isinstance(operand, tirx.IntImm) for operand in operands)
        return tvm.sym.Analyzer().simplify(node) if is_known else node

    if not numbers:
        return value
    return tvm_ffi.structural_map(ir.substitute(value, numbers), ((*_ARITHMETIC, tirx.Cast), fold))


def _with_masked_terms(stage: Stage, stages: Sequence[Stage]) -> Stage:
    """A reduction ends where its operands do. If none ends there, its formula must say so."""
    loose = [a for a in stage.reducing_axes if is_ranged(a.extent) and not _ends(stage, a, stages)]
    if not loose:
        return stage
    inside = tirx.all(*(a.var < size_expression(a.extent, ir.dtype_of(a.var)) for a in loose))
    neutral = identity_for(str(stage.reducer), stage.value)
    return replace(stage, value=tirx.if_then_else(inside, stage.value, neutral))


def _ends(stage: Stage, axis: Axis, stages: Sequence[Stage]) -> bool:
    """Whether a step past the axis's end is sure to lead to a read past the end of a parameter."""
    for load, conditions in loads_with_conditions(stage.value):
        producer = next((each for each in stages if each.buffer.same_as(load.source)), None)
        for dim, (index, extent) in enumerate(
            zip(load.indices, ir.shape_of(load.source), strict=True)
        ):
            if conditions or not index.same_as(axis.var) or extent != axis.extent:
                continue
            if producer is None or _ends(producer, producer.spatial_axes[dim], stages):
                return True
    return False


def loads_with_conditions(value: Expr) -> Iterable[tuple[Expr, list[Expr]]]:
    """Each load, with the conditions that decide whether it is evaluated."""
    choices = [(e.condition, [e.true_value, e.false_value]) for e in ir.collect(value, tirx.Select)]
    calls = [c for c in ir.collect(value, tvm.ir.Call) if ir.call_name(c) == "if_then_else"]
    choices += [(call.args[0], list(call.args)[1:]) for call in calls]
    chosen = [(condition, set(ir.loads_in(arms))) for condition, arms in choices]
    for load in ir.loads_in(value):
        yield load, [condition for condition, loads in chosen if load in loads]
