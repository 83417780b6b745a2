"""Finds two faults that TVM accepts, and that then fail to build or compute the wrong result."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir, tirx

from search_spaces import ir
from search_spaces.ir import Buffer, PrimFunc
from search_spaces.order.lost_work import MOVES
from search_spaces.order.replay import BlockName, TraceStep, extent_of


@dataclass(frozen=True, eq=False)
class UnderVector:
    """A finding that a block was moved under a vectorized loop, whose lanes then share a buffer.

    `vectorize` is None for a loop that was vectorized in the module itself.
    """

    move: TraceStep
    vectorize: TraceStep | None
    block: BlockName


@dataclass(frozen=True, eq=False)
class WrongStrides:
    """A finding that a tensor intrinsic is used on a buffer whose strides it does not expect.

    It takes `operand` to have the `assumed` strides, where `buffer` has the `actual` ones.
    """

    tensorize: TraceStep
    operand: str
    buffer: str
    assumed: tuple[int | None, ...]
    actual: tuple[int, ...]
    declared: bool


def find_under_vector(steps: Sequence[TraceStep]) -> Iterator[UnderVector]:
    """Finds blocks under a vectorized loop, whichever of the two steps came first."""
    moves = [step for step in steps if step.kind in MOVES and step.loops]
    last_moves = {move.before.nest_of(move.inputs[0])[0]: move for move in moves}
    for block, move in last_moves.items():
        final = steps[-1].after
        nest = final.nest_named(block)
        for loop in nest.loops if nest else ():
            is_shared = sum(loop.loop_var in set(n.variables) for _, n in final.nests) > 1
            if loop.kind == tirx.ForKind.VECTORIZED and extent_of(loop) != 1 and is_shared:
                marks = (s for s in steps if s.kind == "Vectorize" and loop.loop_var in {*s.loops})
                yield UnderVector(move, next(marks, None), block)
                break


def find_wrong_strides(steps: Sequence[TraceStep]) -> Iterator[WrongStrides]:
    calls = [step for step in steps if step.kind == "Tensorize"]
    if not calls:
        return
    final = {name: _compacted(func) for name, func in steps[-1].after.functions.items()}
    for step in calls:
        earlier = [nest.realize.block for _, nest in step.before.nests]
        for (function, name), nest in step.after.nests:
            block = nest.realize.block
            views = {view.buffer for view in block.match_buffers}
            if not views - {view.buffer for old in earlier for view in old.match_buffers}:
                continue
            for lowered in ir.collect(final[function].body, s_tir.SBlock):
                if lowered.name_hint == name:
                    yield from filter(None, (_misfit(step, lowered, v) for v in _views(lowered)))
                    break


def _compacted(func: PrimFunc) -> PrimFunc:
    """Shrinks the function's own buffers as lowering will, which changes their strides."""
    passes = [
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.CompactBufferAllocation(),
    ]
    return tvm.ir.transform.Sequential(passes)(tvm.IRModule({"main": func}))["main"]


def _views(block: Any) -> list[Any]:
    """The block's `match_buffer`s of static sizes, since the others cannot be checked."""
    return [
        view
        for view in block.match_buffers
        if not ir.variables_in([*view.buffer.shape, *view.source.source.shape])
        and not ir.variables_in(list(view.source.source.strides))
    ]


def _misfit(step: TraceStep, block: Any, view: Any) -> WrongStrides | None:
    operand, buffer = view.buffer, view.source.source
    shape, declared = ir.shape_of(operand), len(operand.strides) > 0
    actual = tuple(map(int, buffer.strides)) or _dense_strides(ir.shape_of(buffer))
    actual = actual[len(actual) - len(shape) :]
    assumed: tuple[int | None, ...] = _dense_strides(shape)
    if declared:
        assumed = tuple(int(s) if isinstance(s, tirx.IntImm) else None for s in operand.strides)
    elif not _counts_on_layout(block, operand):
        return None
    for extent, theirs, ours in zip(shape, assumed, actual, strict=True):
        if theirs not in (None, ours) and (declared or extent > 1):
            names = str(operand.name), str(buffer.name)
            return WrongStrides(step, *names, assumed, actual, declared)
    return None


def _dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


def _counts_on_layout(block: Any, operand: Buffer) -> bool:
    """TVM redirects an access by index, but not a pointer, nor a vector longer than a row."""
    for call in ir.collect(block.body, tvm.ir.Call):
        is_pointer = ir.call_name(call) in ("buffer_data", "address_of")
        if is_pointer and operand in ir.variables_in(call.args):
            return True
    accesses = [(load.source, load.indices) for load in ir.loads_in(block.body)]
    accesses += [(s.buffer, s.indices) for s in ir.collect(block.body, tirx.BufferStore)]
    return any(
        int(ramp.lanes) > ir.shape_of(operand)[-1]
        for buffer, indices in accesses
        if buffer.same_as(operand)
        for ramp in ir.collect(indices, tirx.Ramp)
    )
