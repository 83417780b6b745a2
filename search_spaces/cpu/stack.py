"""Keeps small scratch buffers off the heap.

TVM takes every `local` buffer from there. LLVM must then assume that its last content is read, so
it keeps one tile's accumulators in registers while the next is computed, and spills those.
"""

import itertools
import math
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr, PrimFunc

_LARGEST_BYTES = 8 * 1024
_BYTES_IN_ALL = 256 * 1024
_NOT_FROM_THE_HEAP = "disable_lower_builtin"

#: The first element and the number of elements.
_Slot = tuple[int, int]


def keep_on_stack(func: PrimFunc) -> PrimFunc:
    """Marks small buffers for the stack. It runs after StorageRewrite, which drops such marks."""
    room = _BYTES_IN_ALL

    def visit(allocation: Any) -> Any:
        nonlocal room
        buffer = allocation.buffer
        if not all(isinstance(extent, tirx.IntImm) for extent in buffer.shape):
            return allocation
        size = math.prod(ir.shape_of(buffer)) * ir.bytes_per_element(ir.dtype_of(buffer))
        if size > min(_LARGEST_BYTES, room):
            return allocation
        room -= size
        marks = {**allocation.annotations, _NOT_FROM_THE_HEAP: tirx.const(True, "bool")}
        return tirx.AllocBuffer(buffer, marks)

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.AllocBuffer, visit)))


def is_on_stack(allocation: Any) -> bool:
    return _NOT_FROM_THE_HEAP in allocation.annotations


def split_into_vectors(func: PrimFunc) -> PrimFunc:
    """Gives each vector of a local buffer its own buffer, if only fixed vectors are accessed.

    This is for TVM's own pipeline, which puts only `global` buffers below 1 KiB on the stack.
    """
    parts: dict[Buffer, dict[_Slot, Buffer]] = {}
    accesses = [(load.source, load.indices) for load in ir.loads_in(func.body)]
    accesses += [(each.buffer, each.indices) for each in ir.collect(func.body, tirx.BufferStore)]
    pointed_at = _pointed_at(func)
    for allocation in ir.collect(func.body, tirx.AllocBuffer):
        buffer = allocation.buffer
        found = {_slot(indices) for each, indices in accesses if each.same_as(buffer)}
        slots = sorted(filter(None, found))
        if str(buffer.scope()) != "local" or None in found or not slots or buffer in pointed_at:
            continue
        if all(sum(low) <= high[0] for low, high in itertools.pairwise(slots)):
            dtype = ir.dtype_of(buffer)
            parts[buffer] = {s: tirx.decl_buffer(s[1:], dtype, "sums", layout=None) for s in slots}

    def place(buffer: Buffer, indices: Any) -> tuple[Buffer, list[Expr]]:
        slot = _slot(indices)
        assert slot is not None
        return parts[buffer][slot], [tirx.Ramp(0, 1, slot[1])]

    def allocate(old: Any) -> Any:
        if old.buffer not in parts:
            return old
        return ir.sequence([tirx.AllocBuffer(each) for each in parts[old.buffer].values()])

    def load(old: Any) -> Any:
        return tirx.BufferLoad(*place(old.source, old.indices)) if old.source in parts else old

    def store(old: Any) -> Any:
        if old.buffer not in parts:
            return old
        buffer, indices = place(old.buffer, old.indices)
        return tirx.BufferStore(buffer, old.value, indices)

    def flatten(old: Any) -> Any:
        return ir.sequence(list(old.seq))

    rules = [(tvm.ir.TensorLoad, load), (tirx.BufferStore, store), (tirx.AllocBuffer, allocate)]
    return func.with_body(tvm_ffi.structural_map(func.body, [*rules, (tirx.SeqStmt, flatten)]))


def _pointed_at(func: PrimFunc) -> set[Any]:
    """Buffers that a call or a view reaches other than by loading values."""
    calls = ir.collect(func.body, tvm.ir.Call)
    by_address = [call for call in calls if ir.call_name(call) == "address_of"]
    whole = [arg for call in calls for arg in call.args if isinstance(arg, tirx.Var)]
    return ir.variables_in([*by_address, *whole])


def _slot(indices: Any) -> _Slot | None:
    ramp = indices[0]
    if len(indices) > 1 or not isinstance(ramp, tirx.Ramp):
        return None
    if not all(isinstance(each, tirx.IntImm) for each in (ramp.base, ramp.stride, ramp.lanes)):
        return None
    return (int(ramp.base), int(ramp.lanes)) if int(ramp.stride) == 1 else None
