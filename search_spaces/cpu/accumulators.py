"""Keeps a reduction's accumulators in registers while its loops run.

LLVM does this by itself for a small tile, but gives up in silence when the tile is part of a
larger buffer with many uses. Then each multiply-add loads and stores, at half the speed.

    for c: acc[i*16 + 8] += ...         held[0] = acc[i*16 + 8]
                                        for c: held[0] += ...
                                        acc[i*16 + 8] = held[0]
"""

import itertools
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from search_spaces import ir
from search_spaces.cpu.prefetch import is_prefetch
from search_spaces.ir import Expr, PrimFunc
from search_spaces.linear import Linear


def promote_accumulators(func: PrimFunc) -> PrimFunc:
    """Moves accumulators into a small buffer of their own. It runs after vectorization."""
    return func.with_body(_outermost_first(func.body))


def _outermost_first(statement: Any) -> Any:
    if isinstance(statement, tirx.For):
        held = _promoted(statement) if statement.kind == tirx.ForKind.SERIAL else None
        return held or ir.replace_loop(statement, body=_outermost_first(statement.body))
    if isinstance(statement, tirx.SeqStmt):
        return ir.sequence([_outermost_first(each) for each in statement.seq])
    if isinstance(statement, tirx.IfThenElse):
        branches = (statement.then_case, statement.else_case)
        return tirx.IfThenElse(statement.condition, *map(_outermost_first, branches))
    return statement


def _promoted(loop: Any) -> Any | None:
    """The rewritten nest, or None unless it only updates loop-invariant slices of one buffer."""
    loops, stores = [], []
    pending = [loop]
    while pending:
        each = pending.pop()
        if isinstance(each, tirx.For):
            loops.append(each)
            pending.append(each.body)
        elif isinstance(each, tirx.SeqStmt):
            pending.extend(each.seq)
        elif isinstance(each, tirx.BufferStore) and isinstance(each.indices[0], tirx.Ramp):
            stores.append(each)
        elif not _is_idle(each):
            return None
    if not stores or any(not store.buffer.same_as(stores[0].buffer) for store in stores):
        return None
    buffer, used = stores[0].buffer, ir.variables_in([store.indices for store in stores])
    runs = all(getattr(each.extent, "value", None) != 0 for each in loops)
    if not used or not runs or used & {each.loop_var for each in loops}:
        return None
    accesses = [*stores, *(load for load in ir.loads_in(stores) if load.source.same_as(buffer))]
    places = _places([access.indices[0] for access in accesses])
    if places is None:
        return None
    size = max(start + int(ramp.lanes) for ramp, start in places.values())
    held = tirx.decl_buffer((size,), ir.dtype_of(buffer), "held", scope="local", layout=None)

    def slot(ramp: Expr) -> list[Expr]:
        return [tirx.Ramp(places[tvm_ffi.structural_hash(ramp)][1], 1, int(ramp.lanes))]

    def load(old: Expr) -> Expr:
        return tirx.BufferLoad(held, slot(old.indices[0])) if old.source.same_as(buffer) else old

    def store(old: Any) -> Any:
        return tirx.BufferStore(held, old.value, slot(old.indices[0]))

    ramps = [ramp for ramp, _ in places.values()]
    return tirx.SeqStmt(
        [
            tirx.AllocBuffer(held),
            *(tirx.BufferStore(held, tirx.BufferLoad(buffer, [at]), slot(at)) for at in ramps),
            tvm_ffi.structural_map(loop, [(tvm.ir.TensorLoad, load), (tirx.BufferStore, store)]),
            *(tirx.BufferStore(buffer, tirx.BufferLoad(held, slot(at)), [at]) for at in ramps),
        ]
    )


def _is_idle(statement: Any) -> bool:
    """Whether it changes no memory: a no-op or a prefetch."""
    return isinstance(statement, tirx.Evaluate) and (
        isinstance(statement.value, tirx.IntImm) or is_prefetch(statement.value)
    )


def _places(indices: list[Expr]) -> dict[int, tuple[Expr, int]] | None:
    """Each distinct index and its place among the accumulators, or None if two may overlap."""
    distinct = {tvm_ffi.structural_hash(index): index for index in indices}
    if not all(
        isinstance(index, tirx.Ramp) and getattr(index.stride, "value", None) == 1
        for index in distinct.values()
    ) or not all(
        tvm_ffi.structural_equal(i, distinct[tvm_ffi.structural_hash(i)]) for i in indices
    ):
        return None
    bases = {key: Linear.of(ramp.base) for key, ramp in distinct.items()}
    ordered = sorted(distinct, key=lambda key: bases[key].constant)
    for low, high in itertools.pairwise(ordered):
        gap = bases[high].constant - bases[low].constant
        if gap < int(distinct[low].lanes) or not bases[low].has_terms_of(bases[high]):
            return None
    starts = itertools.accumulate((int(distinct[key].lanes) for key in ordered), initial=0)
    return {key: (distinct[key], start) for key, start in zip(ordered, starts, strict=False)}
