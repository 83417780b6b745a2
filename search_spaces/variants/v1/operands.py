"""Rewrites of a contraction's operands that no schedule primitive can make."""

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Expr, PrimFunc
from search_spaces.stages import Axis, Stage, new_axis, new_stage, write_stages
from search_spaces.task import Task
from search_spaces.variants.v1.factors import bare_factors


def copy_operand(task: Task, *, stage: int) -> PrimFunc:
    """In `x @ x`, gives the second factor a copy, so that it can have a layout of its own."""
    anchor = task.stages[stage]
    _, second = _factors(anchor)
    axes = _axes_for(second, anchor)
    copy = new_stage("copy", axes, tirx.BufferLoad(second.source, [axis.var for axis in axes]))
    value = ir.replace_node(anchor.value, second, tirx.BufferLoad(copy.buffer, second.indices))
    return _replacing(task, stage, [copy, replace(anchor, value=value)])


def group_operands(
    task: Task,
    *,
    stage: int,
    weights: int,
    depth: int,
    columns: int,
    lanes: int,
    group: int,
    dtypes: Sequence[str],
) -> PrimFunc:
    """Lays an 8-bit contraction out for a dot-product instruction.

    `weights` is the position of a factor, and `depth` and `columns` are positions of axes:

        sums[i, j] = sum(data[i, d, g] * weights[d, j, g] for d in depth / group, g in group)

    `depth` and `columns` are padded with zero weights. If the instruction wants data of the other
    signedness, 128 is added or taken away, and `128 * sum(weights)` corrects each column.
    """
    anchor = task.stages[stage]
    loads = _factors(anchor)
    old_depth, old_columns = anchor.axes[depth], anchor.axes[columns]
    padded = {
        old_depth: -(-old_depth.extent // group),
        old_columns: -(-old_columns.extent // lanes) * lanes,
    }
    axes = {axis: _like(axis, padded.get(axis)) for axis in anchor.axes}
    member = new_axis("g", group, _index_dtype(anchor), reduces=True)
    offset = {("int8", "uint8"): 128, ("uint8", "int8"): -128}.get(
        (ir.dtype_of(loads[1 - weights]), dtypes[0]), 0
    )

    def regroup(name: str, load: Expr, dtype: str, add: int) -> tuple[Stage, Expr]:
        order = list(range(len(load.indices)))
        own = _axes_for(load, anchor)
        lane = new_axis("g", group, _index_dtype(anchor))
        at = [axis.var for axis in own]
        in_range = []
        for dim, index in enumerate(load.indices):
            for axis, step in ((old_depth, group), (old_columns, 1)):
                if index.same_as(axis.var):
                    own[dim] = _like(own[dim], padded[axis])
                    at[dim] = own[dim].var * group + lane.var if step > 1 else own[dim].var
                    in_range += [at[dim] < axis.extent] * (padded[axis] * step > axis.extent)
            if index.same_as(old_columns.var):
                order.append(order.pop(order.index(dim)))
        value = tirx.BufferLoad(load.source, at)
        value = (value.astype("int16") + tirx.const(add, "int16") if add else value).astype(dtype)
        if in_range:
            value = tirx.if_then_else(tirx.all(*in_range), value, tirx.const(0, dtype))
        regrouped = new_stage(name, [*(own[dim] for dim in order), lane], value)
        renamed = {old.var: new.var for old, new in axes.items()}
        indices = [ir.substitute(load.indices[dim], renamed) for dim in order]
        return regrouped, tirx.BufferLoad(regrouped.buffer, [*indices, member.var])

    data, datum = regroup("data", loads[1 - weights], dtypes[0], offset)
    packed, weight = regroup("weights", loads[weights], dtypes[1], 0)
    product = datum.astype("int32") * weight.astype("int32")
    sums = new_stage("sums", [*axes.values(), member], product, "sum", anchor.init)
    stages = [data, packed, sums]
    result = tirx.BufferLoad(sums.buffer, [axis.var for axis in anchor.spatial_axes])
    if offset:
        used = ir.variables_in(weight)
        kept = [axis for axis in anchor.spatial_axes if axes[axis].var in used]
        own = {axis: _like(axis) for axis in (*(axes[old] for old in kept), *sums.reducing_axes)}
        term = ir.substitute(weight, {old.var: new.var for old, new in own.items()})
        zero = tirx.const(0, "int32")
        totals = new_stage("totals", list(own.values()), term.astype("int32") * offset, "sum", zero)
        stages.insert(2, totals)
        result -= tirx.BufferLoad(totals.buffer, [axis.var for axis in kept])
    return _replacing(
        task, stage, [*stages, Stage(anchor.name, anchor.buffer, anchor.spatial_axes, result)]
    )


def _factors(anchor: Stage) -> list[Expr]:
    factors = bare_factors(anchor)
    if not factors:
        raise ValueError(f"block {anchor.name} is not a sum of products")
    return factors


def _replacing(task: Task, position: int, stages: list[Stage]) -> PrimFunc:
    return write_stages(task.func, [*task.stages[:position], *stages, *task.stages[position + 1 :]])


def _axes_for(load: Expr, anchor: Stage) -> list[Axis]:
    shape = ir.shape_of(load.source)
    return [new_axis(f"i{dim}", extent, _index_dtype(anchor)) for dim, extent in enumerate(shape)]


def _like(axis: Axis, extent: int | None = None) -> Axis:
    return new_axis(axis.name, extent or axis.extent, ir.dtype_of(axis.var), reduces=axis.reduces)


def _index_dtype(anchor: Stage) -> str:
    return ir.dtype_of(anchor.axes[0].var)
