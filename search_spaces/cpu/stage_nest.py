"""Vectors and threads for one block that is not a contraction: a copy, a map or a reduction."""

import math
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir, tirx

from search_spaces import ir
from search_spaces.ir import Var
from search_spaces.linear import Linear
from search_spaces.phases import Block, Loop, ScheduleBuilder

# Below this many elements, waking the other threads takes longer than the work.
PARALLEL_WORK = 16_384
_UNROLLED_WINDOW = 25


@dataclass(frozen=True)
class Vectors:
    """A vector width: each step of the innermost loop fills `count` registers of `size` bytes."""

    size: int
    count: int = 2


@dataclass(frozen=True, eq=False)
class _StageLoop:
    """One of a block's own loops. It is `whole` if it covers all of its axis."""

    handle: Loop
    var: Var
    extent: int
    whole: bool
    reduces: bool


@dataclass(frozen=True, eq=False)
class _StageNest:
    """A block's own loops, with the offsets at which it stores and loads.

    `guarded` holds the variables that a condition or the block's predicate depends on.
    """

    builder: ScheduleBuilder
    block: Block
    loops: list[_StageLoop]
    store: Linear
    loads: list[Linear]
    guarded: set[Var]
    lanes: int

    def strides(self, loop: _StageLoop) -> set[int | None]:
        return {load.stride(loop.var) for load in self.loads}

    def contiguous_run(
        self, loops: list[_StageLoop], last: _StageLoop, enough: int
    ) -> list[_StageLoop]:
        """Returns `last` and the loops around it that are contiguous with it in memory.

        The run ends at `enough` elements, and at two loops unless their elements are a power of
        two, since TVM may fail to simplify the index of many fused loops.
        """
        run = [last]
        for outer in reversed(loops[: loops.index(last)]):
            inner = run[0]
            if _extent(run) >= enough or not inner.whole or {outer.var, inner.var} & self.guarded:
                break
            if len(run) > 1 and _extent(run).bit_count() > 1:
                break
            steps = [
                (at.stride(outer.var), at.stride(inner.var)) for at in (self.store, *self.loads)
            ]
            if any(small is None or large != small * inner.extent for large, small in steps):
                break
            run.insert(0, outer)
        return run


def schedule_stage(
    builder: ScheduleBuilder, block: Block, vectors: Vectors, *, parallel: bool = False
) -> None:
    nest = _read_nest(builder, block, vectors.size)
    spatial = [loop for loop in nest.loops if not loop.reduces]
    reducing = [loop for loop in nest.loops if loop.reduces]
    last = min(spatial, key=lambda loop: abs(nest.store.stride(loop.var) or 1 << 62), default=None)
    along = [loop for loop in reducing if nest.strides(loop) <= {0, 1} and 1 in nest.strides(loop)]
    along = [loop for loop in along if loop.extent > 1]
    if along and not (last and nest.strides(last) <= {0, 1} and last.extent * 2 > nest.lanes):
        run = nest.contiguous_run(reducing, along[-1], 8 * nest.lanes)
        if _extent(run) >= 2 * nest.lanes and _starts_from_identity(builder.get(block)):
            _sum_in_lanes(nest, run, vectors, parallel)
            return
    if last:
        _results_in_lanes(nest, nest.contiguous_run(spatial, last, nest.lanes), vectors, parallel)


def _results_in_lanes(
    nest: _StageNest, run: list[_StageLoop], vectors: Vectors, parallel: bool
) -> None:
    """Vectorizes along the result: `for outer, step: for reduction: for lane`."""
    builder = nest.builder
    outer = [loop for loop in nest.loops if not loop.reduces and loop not in run]
    reducing = [loop for loop in nest.loops if loop.reduces]
    gathered = [load for load in nest.loads if load.stride(run[-1].var) not in (0, 1, 2)]
    across = [loop for loop in outer if any(load.stride(loop.var) == 1 for load in gathered)][-1:]
    outer = [loop for loop in outer if loop not in across]
    _put_in_order(nest, [*outer, *across, *run, *reducing])
    if across and _extent(run) <= 4 and not reducing:
        # LLVM interleaves a few rows with shuffles if the long loop is left to it.
        _parallelize(builder, [loop.handle for loop in outer], parallel)
        for loop in run:
            builder.unroll(loop.handle)
        return
    width = nest.lanes * vectors.count
    if _extent(run) <= (8 * nest.lanes if run[-1].var in nest.guarded else width):
        width = _extent(run)
    if across:
        width = min(nest.lanes, _extent(run))
    step, lane = builder.split(_fuse(builder, run), [None, width])
    handles = [loop.handle for loop in outer]
    columns = []
    if across:  # a square at a time, which lowering transposes in registers
        squares, *columns = builder.split(across[0].handle, [None, width])
        handles.append(squares)
    rows = [handles.pop()] if outer and not across and _rows_share(nest, outer[-1], run[-1]) else []
    if inner := [*rows, *(loop.handle for loop in reducing), *columns]:
        builder.reorder(step, *inner, lane)
    enough = math.prod(map(builder.extent, handles)) >= 16
    _parallelize(builder, handles if enough else [*handles, step], parallel)
    for column in columns:
        builder.unroll(column)
    builder.vectorize(lane)
    if reducing:
        if _extent(reducing) <= _UNROLLED_WINDOW:
            for tap in reducing:
                builder.unroll(tap.handle)
        builder.decompose_reduction(nest.block, reducing[0].handle)


def _rows_share(nest: _StageNest, row: _StageLoop, lane: _StageLoop) -> bool:
    """Whether a strip of columns is best done for all rows before the next strip.

    So it is if each lane's index is computed, as in a resizing, or all rows sum over one matrix.
    """
    reducing = [loop for loop in nest.loops if loop.reduces and loop.extent > _UNROLLED_WINDOW]
    return any(
        load.stride(lane.var) is None
        or (
            (load.stride(lane.var), load.stride(row.var)) == (1, 0)
            and any(load.stride(loop.var) for loop in reducing)
        )
        for load in nest.loads
    )


def _sum_in_lanes(
    nest: _StageNest, run: list[_StageLoop], vectors: Vectors, parallel: bool
) -> None:
    """Vectorizes along the reduction with `rfactor`, and then combines the lanes."""
    builder = nest.builder
    spatial = [loop for loop in nest.loops if not loop.reduces]
    reducing = [loop for loop in nest.loops if loop.reduces and loop not in run]
    _put_in_order(nest, [*spatial, *reducing, *run])
    width = nest.lanes * min(vectors.count, _extent(run) // nest.lanes)
    _, lane = builder.split(_fuse(builder, run), [None, width])
    partial = builder.rfactor(lane, len(builder.get(nest.block).writes[0].region))
    *loops, lane = builder.get_loops(partial)
    reduction_start = loops[-len(reducing) - 1]
    outer = loops[: -len(reducing) - 1]
    if outer:
        builder.unchecked.reverse_compute_at(nest.block, outer[-1], True)
        _parallelize(builder, outer, parallel)
    builder.vectorize(lane)
    builder.decompose_reduction(partial, reduction_start)


def _read_nest(builder: ScheduleBuilder, block: Block, vector_bytes: int) -> _StageNest:
    node = builder.get(block)
    handles = builder.get_loops(block)[-len(node.iter_vars) :] if node.iter_vars else []
    analyzer = tvm.sym.Analyzer()
    loops = []
    for handle, iterator in zip(handles, node.iter_vars, strict=False):
        analyzer.bind(iterator.var, iterator.dom)
        extent = builder.get(handle).extent
        known = int(extent if isinstance(extent, tirx.IntImm) else iterator.dom.extent)
        whole = known == int(iterator.dom.extent)
        reduces = iterator.iter_type == iterator.CommReduce
        if known > 1 or reduces:
            loops.append(_StageLoop(handle, iterator.var, known, whole, reduces))

    def offset(buffer: Any, indices: Any) -> Linear:
        flat = Linear.offset_in(buffer, indices)
        if all(isinstance(term, tirx.Var) for term, _ in flat.terms):
            return flat
        return Linear.of(analyzer.simplify(flat.expression(ir.dtype_of(flat.terms[0][0]))))

    store = node.body
    loads = [load for load in ir.loads_in(store.value) if not load.source.same_as(store.buffer)]
    calls = ir.collect(store.value, tvm.ir.Call)
    conditions = [call.args[0] for call in calls if ir.call_name(call) == "if_then_else"]
    if handles:  # a block that was placed is guarded where its last part is short
        (realize,) = ir.collect(builder.get(handles[0]), s_tir.SBlockRealize)
        guarded = ir.variables_in(realize.predicate)
        conditions += [each.var for each in loops if builder.get(each.handle).loop_var in guarded]
    widest = max(ir.bytes_per_element(ir.dtype_of(each)) for each in (store.buffer, *loads))
    return _StageNest(
        builder,
        block,
        loops,
        offset(store.buffer, store.indices),
        [offset(load.source, load.indices) for load in loads],
        ir.variables_in(conditions),
        max(vector_bytes // widest, 1),
    )


def _starts_from_identity(block: Any) -> bool:
    """Whether the initial value is the identity, as rfactor starts each lane from it."""
    dtype, combine = ir.dtype_of(block.init.value), type(block.body.value)
    if dtype == "bool":
        return False
    identity = {
        tirx.Add: tirx.const(0, dtype),
        tirx.Mul: tirx.const(1, dtype),
        tirx.Max: tirx.min_value(dtype),
        tirx.Min: tirx.max_value(dtype),
    }[combine]
    return bool(getattr(block.init.value, "value", None) == identity.value)


def _put_in_order(nest: _StageNest, order: list[_StageLoop]) -> None:
    """Loops of extent 1 go outside, so that they separate no loops that are to be fused."""
    builder = nest.builder
    own = builder.get_loops(nest.block)[-len(builder.get(nest.block).iter_vars) :]
    variables = [builder.get(handle).loop_var for handle in own]
    wanted = [builder.get(loop.handle).loop_var for loop in order]
    if not all(
        have.same_as(want) for have, want in zip(variables[::-1], wanted[::-1], strict=False)
    ):
        units = [
            handle for handle, var in zip(own, variables, strict=True) if var not in set(wanted)
        ]
        builder.reorder(*units, *(loop.handle for loop in order))


def _parallelize(builder: ScheduleBuilder, loops: list[Loop], parallel: bool) -> None:
    if parallel and loops:
        builder.parallel(builder.fuse(*loops) if len(loops) > 1 else loops[0])


def _fuse(builder: ScheduleBuilder, loops: list[_StageLoop]) -> Loop:
    return builder.fuse(*(loop.handle for loop in loops)) if len(loops) > 1 else loops[0].handle


def _extent(loops: list[_StageLoop]) -> int:
    return math.prod(loop.extent for loop in loops)
