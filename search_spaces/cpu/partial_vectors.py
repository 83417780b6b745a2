"""Computes the last, partial vector of a ranged axis with a mask.

    for lane in vectorized(8):              mask = ramp(0, 1, 8) < n - j
        if j + lane < n:                    masked_store(y, 2 * masked_load(x, j, mask), j, mask)
            y[j + lane] = 2 * x[j + lane]

A kernel's own buffers have room for whole vectors, and nothing reads their spare lanes. So only the
caller's arrays need masks, and a tile's accumulators stay in registers.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from search_spaces import ir
from search_spaces.cpu.guards import read_guard, size_comparisons
from search_spaces.cpu.shuffles import stride_of
from search_spaces.ir import Buffer, Expr, PrimFunc, Var
from search_spaces.linear import Linear
from search_spaces.ranges.bounds import PARTIAL_SUM
from search_spaces.ranges.tasks import size_variables
from search_spaces.variants.v2.indices import all_of, conjuncts, is_number

_DIVISIONS = (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)
_MASKED_TYPES = ("float32", "float64", "int", "uint")


def mask_lanes(body: Any, func: PrimFunc) -> Any:
    """A vectorized loop that cannot take a mask becomes serial."""
    own = {each.buffer for each in ir.collect(func.body, tirx.AllocBuffer)}

    def loop(node: Any) -> Any:
        if node.kind != tirx.ForKind.VECTORIZED:
            return node
        simplified = _without_decided_branches(node)
        if node.loop_var not in ir.variables_in(size_comparisons(simplified)):
            return simplified
        return _masked(simplified, own) or ir.replace_loop(simplified, kind=tirx.ForKind.SERIAL)

    def unmarked(node: Any) -> Any:
        return node.body if node.attr_key == PARTIAL_SUM else node

    body = tvm_ffi.structural_map(body, (tirx.For, loop))
    return tvm_ffi.structural_map(body, (tirx.AttrStmt, unmarked))


def _without_decided_branches(loop: Any) -> Any:
    def branch(node: Any) -> Any:
        tests = [test for test in conjuncts(node.condition) if not is_number(test, 1)]
        if any(is_number(test, 0) for test in tests):
            return node.else_case or tirx.Evaluate(0)
        return (
            tirx.IfThenElse(all_of(tests), node.then_case, node.else_case)
            if tests
            else node.then_case
        )

    return tvm_ffi.structural_map(loop, (tirx.IfThenElse, branch))


def _masked(loop: Any, own: set[Buffer]) -> Any | None:
    lane, store, tests, is_partial_sum = loop.loop_var, loop.body, list[Expr](), False
    while not isinstance(store, tirx.BufferStore):
        if isinstance(store, tirx.IfThenElse) and store.else_case is None:
            tests, store = [*tests, *conjuncts(store.condition)], store.then_case
        elif isinstance(store, tirx.AttrStmt) and store.attr_key == PARTIAL_SUM:
            is_partial_sum, store = True, store.body
        else:
            return None
    on_lanes = [test for test in tests if lane in ir.variables_in(test)]
    masks = [_mask(test, lane, int(loop.extent)) for test in on_lanes]
    if not masks or any(mask is None for mask in masks) or not _takes_any_lanes(store, lane):
        return None
    whole = tvm.IRModule({"main": tirx.PrimFunc([], ir.replace_loop(loop, body=store))})
    vector = tirx.transform.VectorizeLoop()(whole)["main"].body
    if not isinstance(vector, tirx.BufferStore) or not isinstance(vector.indices[-1], tirx.Ramp):
        return None
    mask, accesses = masks[0], [(vector.buffer, vector.indices)]
    for other in masks[1:]:
        mask = tirx.And(mask, other)

    def needs_mask(buffer: Buffer, indices: Any) -> bool:
        is_vector = tvm.DataType(ir.dtype_of(indices[-1])).lanes > 1
        return is_vector and (buffer not in own or bool(size_variables(indices)))

    accesses += [(load.source, load.indices) for load in ir.loads_in(vector.value)]
    for buffer, indices in (access for access in accesses if needs_mask(*access)):
        if stride_of(indices[-1]) != 1 or not ir.dtype_of(buffer).startswith(_MASKED_TYPES):
            return None

    def load(old: Expr) -> Expr:
        if not needs_mask(old.source, old.indices):
            return old
        return tirx.op.masked_load(ir.dtype_of(old), old.source, *old.indices, mask)

    value = tvm_ffi.structural_map(vector.value, (tvm.ir.TensorLoad, load))
    if needs_mask(vector.buffer, vector.indices):
        result = tirx.Evaluate(tirx.op.masked_store(vector.buffer, value, *vector.indices, mask))
    else:
        if is_partial_sum:
            value = tirx.Select(mask, value, tirx.BufferLoad(vector.buffer, vector.indices))
        result = tirx.BufferStore(vector.buffer, value, vector.indices)
    others = [test for test in tests if lane not in ir.variables_in(test)]
    return tirx.IfThenElse(tirx.all(*others), result, None) if others else result


def _mask(test: Expr, lane: Var, lanes: int) -> Expr | None:
    """None unless the test holds for the first lanes and fails for the rest."""
    is_order = isinstance(test, tirx.LT | tirx.LE | tirx.GT | tirx.GE)
    if not is_order or (guard := read_guard(test, {})) is None:
        return None
    guard = guard if guard.sense else guard.mirrored()
    if (step := guard.outer.stride(lane) or 0) < 1:
        return None
    room = (guard.outer * -1 + Linear(((lane, step),), -guard.least)).expression(
        ir.dtype_of(test.a)
    )
    return tirx.Ramp(0, step, lanes) < tirx.Broadcast(room.astype("int32"), lanes)


def _takes_any_lanes(store: Any, lane: Var) -> bool:
    """Whether lanes that hold anything at all are harmless: none is a divisor or an index."""
    loads = ir.loads_in(store.value)
    divisors = [n.b for n in ir.collect(store.value, _DIVISIONS) if "int" in ir.dtype_of(n)]
    risky = [divisors, ir.loads_in([load.indices for load in loads]), size_comparisons(store)]
    return lane not in ir.variables_in(risky)
