"""Cuts formulas that are named inside each other, such as `tanh(log1p(exp(x)))`, into statements.

TVM's code generator writes each named value out at every use in order to reason about it, so the
work multiplies with each level. It does not look through a buffer, and LLVM keeps a buffer of one
element in a register.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Expr, PrimFunc


def store_nested_names(func: PrimFunc) -> PrimFunc:
    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.BufferStore, _in_steps)))


def _in_steps(store: Any) -> Any:
    lets = ir.collect(store.value, tirx.Let)
    if len(lets) < 2:
        return store
    names, steps = {let.var for let in lets}, []
    calls = [c for c in ir.collect(store.value, tvm.ir.Call) if ir.call_name(c) == "if_then_else"]
    # What a condition guards may read outside an array, so it cannot be computed beforehand.
    guarded = {let.var for let in ir.collect(calls, tirx.Let)}

    def stored(let: Expr) -> Expr:
        inner = {each.var for each in ir.collect(let.value, tirx.Let)}
        if not inner or let.var in guarded or (ir.variables_in(let.value) & names) - inner:
            return let
        cell = tirx.decl_buffer([1], let.value.ty.dtype, "nested", scope="local")
        steps.extend([tirx.AllocBuffer(cell), tirx.BufferStore(cell, let.value, [0])])
        return tirx.Let(let.var, tirx.BufferLoad(cell, [0]), let.body)

    last = tvm_ffi.structural_map(store, (tirx.Let, stored))
    return ir.sequence([*steps, last])
