"""The variant `normalized`: one spelling for the many in which a computation can be written."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import tvm
from tvm import tirx

from search_spaces import ir
from search_spaces.errors import NotApplicable
from search_spaces.ir import Buffer, Expr, PrimFunc
from search_spaces.linear import Linear
from search_spaces.stages import Stage, write_stages
from search_spaces.task import Task
from search_spaces.variants.v1.factors import bare_factors
from search_spaces.variants.v1.inlining import FrozenFlow
from search_spaces.variants.v2.factors import with_loads_as_factors, with_plain_constants
from search_spaces.variants.v2.indices import (
    all_of,
    axis_like,
    branches,
    conjuncts,
    divisions_in,
    guarded,
    identity_for,
    inlined,
    is_number,
    simplified,
    with_axes,
)
from search_spaces.variants.v2.loops import stages_of_loops
from search_spaces.variants.v2.transposed import without_inserted_zeros


def rewrite(task: Task, *, hoisted: Sequence[str] = ()) -> PrimFunc:
    """The factors of the sums that `hoisted` names move into stages of their own."""
    return write_stages(task.func, normal_stages(task, lambda stage: stage.name in hoisted))


def normal_stages(task: Task, hoists: Callable[[Stage], bool]) -> list[Stage]:
    """A stage that needs no change is returned itself. Raises NotApplicable."""
    params = set(task.func.params)
    given = _as_read(task)
    stages = given or _pruned(stages_of_loops(task.func), params)
    stages = [_with_simple_indices(stage) for stage in stages]
    stages = [_with_natural_reduction(each) for each in _seeing_through_copies(stages, params)]
    result: list[Stage] = []
    for stage in stages:
        parts = (
            with_loads_as_factors(stage) if stage.reducer == "sum" and hoists(stage) else [stage]
        )
        for part in parts:
            producers = {each.buffer: each for each in result if not each.reducer}
            loads = bare_factors(part)
            result += without_inserted_zeros(part, loads, producers) if loads else [part]
    constants = FrozenFlow.of(task.func, task.constants, result).constants
    stages = [
        part
        for stage in result
        for loads in [bare_factors(stage) if stage.buffer not in constants else None]
        for part in (with_plain_constants(stage, loads, constants) if loads else [stage])
    ]
    return stages if stages == given else _pruned(stages, params)


def _as_read(task: Task) -> list[Stage]:
    try:
        return list(task.stages)
    except NotApplicable:
        return []


def _with_simple_indices(stage: Stage) -> Stage:
    """Takes the simpler form only if it is rid of a division, a clamp or a choice."""

    def obstacles(value: Expr) -> int:
        kinds = (tirx.Min, tirx.Max, tirx.Select, tvm.ir.Call)
        return divisions_in(value) + len(ir.collect(value, kinds))

    if not obstacles(stage.value):
        return stage
    value = simplified(stage.value, stage.axes)
    return replace(stage, value=value) if obstacles(value) < obstacles(stage.value) else stage


def _with_natural_reduction(stage: Stage) -> Stage:
    """Undoes the fusing and the tiling of reduction axes."""
    for axis in stage.reducing_axes:
        for node in ir.collect(stage.value, (tirx.FloorDiv, tirx.FloorMod)):
            size = (
                int(node.b) if node.a.same_as(axis.var) and isinstance(node.b, tirx.IntImm) else 0
            )
            if 1 < size < axis.extent and axis.extent % size == 0 and _is_product_of_loads(stage):
                parts = [axis_like(axis, axis.extent // size), axis_like(axis, size, "_")]
                split = with_axes(stage, [axis], parts, lambda i, j, n=size: [i * n + j])
                if divisions_in(split.value) < divisions_in(stage.value):
                    return _with_natural_reduction(split)
    indices = [Linear.of(at) for load in stage.loads for at in load.indices]
    for outer, inner in itertools.permutations(stage.reducing_axes, 2):
        steps = [(at.stride(outer.var), at.stride(inner.var)) for at in indices]
        if inner.extent > 1 and all(b is not None and a == b * inner.extent for a, b in steps):
            whole = axis_like(outer, outer.extent * inner.extent)
            joined = with_axes(
                stage, [outer, inner], [whole], lambda k, n=inner.extent: [k // n, k % n]
            )
            if divisions_in(joined.value) <= divisions_in(stage.value):
                return _with_natural_reduction(_shortened(joined))
    return stage


def _is_product_of_loads(stage: Stage) -> bool:
    """Weights in blocks that share a scale are indexed with a division too, and stay so."""
    return len(stage.loads) == 2


def _shortened(stage: Stage) -> Stage:
    """Ends a reduction axis where the guard of a last, short tile would."""
    arms = branches(stage.value)
    if not arms or not is_number(arms[2], identity_for(str(stage.reducer), arms[2]).value):
        return stage
    tests = conjuncts(arms[0])
    for test, axis in itertools.product(tests, stage.reducing_axes):
        if (
            isinstance(test, tirx.LT)
            and test.a.same_as(axis.var)
            and isinstance(test.b, tirx.IntImm)
        ):
            others = all_of([each for each in tests if each is not test])
            rest = replace(stage, value=guarded(others, *arms[1:]))
            return with_axes(rest, [axis], [axis_like(axis, int(test.b))], lambda k: [k])
    return stage


def _seeing_through_copies(stages: list[Stage], params: Collection[Buffer]) -> list[Stage]:
    """Inlines into a sum what only transposes or widens its factors, or multiplies them."""
    result: list[Stage] = []
    for stage in stages:
        for producer in reversed(result) if stage.reducer == "sum" else ():
            if (
                producer.reducer
                or producer.buffer in params
                or producer.buffer not in set(stage.sources)
            ):
                continue
            is_product = isinstance(producer.value, tirx.Mul) and len(producer.loads) > 1
            is_product &= isinstance(stage.value, tvm.ir.TensorLoad) and all(
                producer.size > _elements(source) for source in producer.sources
            )
            if is_product or (len(stage.loads) > 1 and _is_relabelling(producer)):
                value = simplified(inlined(stage.value, producer), stage.axes)
                stage = replace(stage, value=value)
        result.append(stage)
    return result


def _is_relabelling(stage: Stage) -> bool:
    """Whether it copies a whole buffer with its axes in any order, or widens its integers."""
    value = stage.value
    if isinstance(value, tirx.Cast) and ir.dtype_of(value.value) in ("int8", "uint8"):
        value = value.value if ir.dtype_of(value) == "int32" else value
    return (
        isinstance(value, tvm.ir.TensorLoad)
        and all(isinstance(index, tirx.Var | tirx.IntImm) for index in value.indices)
        and _elements(value.source) == stage.size
    )


def _elements(buffer: Buffer) -> int:
    return math.prod(ir.shape_of(buffer))


def _pruned(stages: list[Stage], params: Collection[Buffer]) -> list[Stage]:
    """Leaves out the stages that nothing reads, and those that only copy into another buffer."""
    needed = set(params)
    kept: list[Stage] = []
    for stage in reversed(stages):
        if stage.buffer in needed:
            needed.update(stage.sources)
            kept.insert(0, stage)
    for copy in kept:
        if not _is_identity(copy):
            continue
        source = copy.value.source
        is_renamed = copy.buffer in params and source not in params
        if is_renamed or copy.buffer not in params:
            names = {source: copy.buffer} if is_renamed else {copy.buffer: source}
            others = [each for each in kept if each is not copy]
            return _pruned([_renamed(each, names) for each in others], params)
    return kept


def _renamed(stage: Stage, names: dict[Buffer, Buffer]) -> Stage:
    value, init = ir.substitute([stage.value, stage.init], names)
    return replace(stage, buffer=names.get(stage.buffer, stage.buffer), value=value, init=init)


def _is_identity(stage: Stage) -> bool:
    value = stage.value
    return (
        not stage.reducer
        and isinstance(value, tvm.ir.TensorLoad)
        and ir.shape_of(value.source) == ir.shape_of(stage.buffer)
        and all(
            a.extent == 1 or a.var.same_as(i)
            for a, i in zip(stage.axes, value.indices, strict=True)
        )
    )
