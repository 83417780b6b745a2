"""The variant `partial_sums`: reductions along rows, with one partial result in each lane.

    partial[row, lane] = sum(x[row, step * width + lane] for step)
    vector[row, lane] = the vectors of `partial` added in pairs
    total[row] = the lanes of `vector` added in pairs

TVM's rfactor does the first step, but only before a block is placed in another's loops.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import tvm
import tvm_ffi
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr, PrimFunc
from search_spaces.stages import REDUCER_NODES, Axis, Stage, new_axis, new_stage, write_stages
from search_spaces.task import Task
from search_spaces.variants.v2.factors import following
from search_spaces.variants.v2.indices import (
    axis_like,
    element,
    guarded,
    identity_for,
    is_number,
    like,
)

#: The ends of the names of the stages that are added, which are worth their buffers.
SUFFIXES = ("_partial", "_vector", "_inverse")


def rewrite(
    task: Task,
    *,
    along: Mapping[str, int],
    lanes: int,
    vectors: int,
    chunks: int,
    reciprocals: bool,
) -> PrimFunc:
    """`along` has, for each reduction's name, the position of the axis that lies across the lanes.

    With several `chunks`, each has partial results of its own, so that threads can share one row.
    """
    stages: list[Stage] = []
    for stage in task.stages:
        if stage.name in along:
            stages += _in_lanes(stage, stage.axes[along[stage.name]], lanes, vectors, chunks)
        else:
            stage = _with_signs_shown(stage, task.stages)
            stages += _with_reciprocals(stage, task.stages) if reciprocals else [stage]
    return write_stages(task.func, stages)


def safe_divisors(stage: Stage, stages: Sequence[Stage]) -> list[Expr]:
    """The divisors that many elements share, and whose reciprocal is a normal number.

    Those are square roots, and the sums of a softmax, which hold a 1 and nothing greater.
    """
    producers = {each.buffer: each for each in stages}

    def formula(value: Expr) -> Expr:
        made = producers.get(value.source) if isinstance(value, tvm.ir.TensorLoad) else None
        return value if made is None or made.reducer else formula(made.value)

    def reducer(value: Expr) -> tuple[str | None, Expr | None]:
        made = producers.get(value.source) if isinstance(value, tvm.ir.TensorLoad) else None
        return (made.reducer, formula(made.value)) if made else (None, None)

    def is_safe(divisor: Expr) -> bool:
        if ir.call_name(formula(divisor)) == "sqrt":
            return True
        kind, term = reducer(formula(divisor))
        if kind != "sum" or term is None or ir.call_name(term) != "exp":
            return False
        return _is_below_maximum(formula(term.args[0]), stages)

    return [
        node.b
        for node in ir.collect(stage.value, tirx.Div)
        if isinstance(node.b, tvm.ir.TensorLoad)
        and ir.dtype_of(node) == "float32"
        and is_safe(node.b)
        and producers[node.b.source].size * 8 <= stage.work
    ]


def _is_below_maximum(value: Expr, stages: Sequence[Stage]) -> bool:
    """Whether it is an element less the maximum of the element's own row."""
    value = value.a if isinstance(value, tirx.Mul) and is_number(value.b, 1) else value
    sides = (value.a, value.b) if isinstance(value, tirx.Sub) else ()
    if not sides or not all(isinstance(side, tvm.ir.TensorLoad) for side in sides):
        return False
    x, top = sides
    made = next((each for each in stages if each.buffer.same_as(top.source)), None)
    if not made or made.reducer != "max" or not isinstance(made.value, tvm.ir.TensorLoad):
        return False
    whole = {(axis.var, axis.extent) for axis in made.reducing_axes}
    row = dict(zip((axis.var for axis in made.spatial_axes), top.indices, strict=True))
    indices = list(made.value.indices)
    return made.value.source.same_as(x.source) and all(
        extent == 1
        or ((index, extent) in whole and sum(map(index.same_as, indices)) == 1)
        or (index in row and tvm_ffi.structural_equal(row[index], ours))
        for index, ours, extent in zip(indices, x.indices, ir.shape_of(x.source), strict=True)
    )


def _with_signs_shown(stage: Stage, stages: Sequence[Stage]) -> Stage:
    """Spells the exponent of a softmax `abs(x - top) * -1`, for which lowering has a short exp."""

    def shown(call: Expr) -> Expr:
        if ir.call_name(call) != "exp" or not _is_below_maximum(call.args[0], stages):
            return call
        return tirx.exp(tirx.abs(call.args[0]) * like(-1, call))

    return replace(stage, value=tvm_ffi.structural_map(stage.value, (tvm.ir.Call, shown)))


def _with_reciprocals(stage: Stage, stages: Sequence[Stage]) -> list[Stage]:
    inverses: dict[Buffer, Stage] = {}
    for number, divisor in enumerate(safe_divisors(stage, stages)):
        made = next(each for each in stages if each.buffer.same_as(divisor.source))
        axes = list(map(axis_like, made.spatial_axes))
        value = tirx.Div(like(1, divisor), element(made, [axis.var for axis in axes]))
        inverses.setdefault(
            divisor.source, new_stage(f"{stage.name}_{number}_inverse", axes, value)
        )

    def multiplied(node: Expr) -> Expr:
        if isinstance(node.b, tvm.ir.TensorLoad) and node.b.source in inverses:
            return node.a * element(inverses[node.b.source], node.b.indices)
        return node

    value = tvm_ffi.structural_map(stage.value, (tirx.Div, multiplied))
    return [*inverses.values(), replace(stage, value=value)]


def _picks_a_position(stage: Stage, axis: Axis) -> bool:
    """Whether it is the second half of an argmax, whose lanes need only 32 bits."""
    value = stage.value
    return (
        stage.reducer in ("min", "max")
        and isinstance(value, tirx.Select)
        and value.true_value.same_as(axis.var)
        and isinstance(value.false_value, tirx.IntImm)
        and max(abs(int(value.false_value)), axis.extent) < 2**31
    )


def _in_lanes(stage: Stage, axis: Axis, lanes: int, vectors: int, chunks: int) -> list[Stage]:
    dtype, reducer = ir.dtype_of(axis.var), stage.reducer or "sum"
    width = lanes * min(vectors, axis.extent // lanes) or axis.extent
    own = {each: axis_like(each) for each in stage.axes}
    own[axis] = axis_like(axis, -(-axis.extent // width))
    at = {old.var: new.var for old, new in own.items()}
    longest = max(
        stage.reducing_axes, key=lambda each: own[each].extent if each is axis else each.extent * 8
    )
    chunk, lane = new_axis("chunk", chunks, dtype), new_axis("lane", width, dtype)
    ends = {each: each.extent for each in stage.reducing_axes}
    own[longest] = axis_like(own[longest], -(-own[longest].extent // chunks))
    at[longest.var] = own[longest].var + (chunk.var * own[longest].extent if chunks > 1 else 0)
    at[axis.var] = at[axis.var] * width + lane.var
    value = ir.substitute(stage.value, at)
    if chunks == 1 and _picks_a_position(stage, axis):
        place = own[axis].var.astype("int32") * width + lane.var.astype("int32")
        value = tirx.Select(value.condition, place, like(int(value.false_value), place))
    identity = identity_for(reducer, value)
    for each, end in ends.items():
        if (
            own[each].extent * (chunks if each is longest else 1) * (width if each is axis else 1)
            > end
        ):
            value = guarded(at[each.var] < end, value, identity)
    rows, summed = (
        [own[each] for each in kind] for kind in (stage.spatial_axes, stage.reducing_axes)
    )
    axes = [*rows, *[chunk] * (chunks > 1), lane, *summed]
    stages = [new_stage(f"{stage.name}_partial", axes, value, reducer, identity)]

    def in_pairs(terms: list[Expr]) -> Expr:
        if len(terms) == 1:
            return terms[0]
        half = len(terms) // 2
        return REDUCER_NODES[reducer](in_pairs(terms[:half]), in_pairs(terms[half:]))

    if (size := min(lanes, width)) < width * chunks:
        rows, lane = list(map(axis_like, stage.spatial_axes)), new_axis("lane", size, dtype)
        terms = [
            element(
                stages[0],
                [*(a.var for a in rows), *[like(c, lane.var)] * (chunks > 1), lane.var + i],
            )
            for c in range(chunks)
            for i in range(0, width, size)
        ]
        stages.append(new_stage(f"{stage.name}_vector", [*rows, lane], in_pairs(terms)))
    row = [each.var for each in stage.spatial_axes]
    total = in_pairs([element(stages[-1], [*row, like(i, axis.var)]) for i in range(size)])
    total = total.astype(ir.dtype_of(stage.buffer))
    if not is_number(stage.init, identity_for(reducer, total).value):
        total = REDUCER_NODES[reducer](stage.init, total)
    return [*stages, following(stage, total)]
