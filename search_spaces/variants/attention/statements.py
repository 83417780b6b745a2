"""The loops, buffers and formulas from which the forms of attention write their nests."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr, PrimFunc, Var
from search_spaces.size_expressions import size_expression
from search_spaces.stages import Axis
from search_spaces.task import Task
from search_spaces.variants.attention.structure import Attention, bound

INDEX = "int64"
KINDS = tirx.ForKind
# 2^x for |x| <= 1/2, a minimax fit with a relative error below 1e-7.
_EXP2 = (1.0, 0.693146978, 0.240222421, 0.0555073375, 0.00967151305, 0.00132647273)
_LOG2_E = 1.4426950408889634
# Adding this rounds a float32 to a whole number, whose biased value is then in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_ROUNDER_BITS = 0x4B40007F


def with_nest(task: Task, nest: Any) -> PrimFunc:
    root = s_tir.SBlock([], [], [], "root", nest)
    return task.func.with_body(s_tir.SBlockRealize([], True, root))


def head_at(attention: Attention, number: Expr) -> dict[Var, Expr]:
    """The indices of a head along the batch axes."""
    head = {}
    for axis in reversed(attention.batch):
        head[axis.var], number = number % extent_of(axis), number // extent_of(axis)
    return head


def put_result(a: Attention, query: Expr, position: Expr, mix: Expr) -> Any:
    places = {a.queries.var: query, a.width.var: position, a.mix: mix}
    at = [bound(index, places) if isinstance(index, tirx.Var) else index for index in a.at]
    return put(a.result, at, bound(a.epilogue, places))


def higher(new: Expr, old: Expr) -> Expr:
    """A NaN is passed over here, and reaches the total through its own weight."""
    return tirx.Select(new > old, new, old)


def shift_for(peak: Expr) -> Expr:
    """While every key so far is masked, the weights must be 0 and not NaN."""
    return tirx.Select(peak < real(-3.4028234663852886e38), real(0), peak)


def multiplied(logit: Expr) -> Expr:
    """Divisions by a number become products, which are several times faster."""

    def product(node: Expr) -> Expr:
        is_plain = isinstance(node.b, tirx.FloatImm) and 1e-30 < abs(node.b.value) < 1e30
        return node.a * tirx.const(1 / node.b.value, ir.dtype_of(node)) if is_plain else node

    return tvm_ffi.structural_map(logit, (tirx.Div, product))


def decay(x: Expr) -> Expr:
    """exp of a number up to 0, or NaN. It is 0 where the true value would be subnormal."""

    def power(y: Var, rounded: Var) -> Expr:
        def polynomial(rest: Var) -> Expr:
            value = real(_EXP2[-1])
            for coefficient in reversed(_EXP2[:-1]):
                value = value * rest + real(coefficient)
            return value

        whole = tirx.reinterpret("int32", rounded) << tirx.IntImm("int32", 23)
        # The whole number is taken from the bits, since a simplifier would cancel `+ c - c`.
        exponent = (tirx.reinterpret("int32", rounded) - _ROUNDER_BITS).astype("float32")
        return _let(y - exponent, polynomial) * tirx.reinterpret("float32", whole)

    def floored(y: Var) -> Expr:
        low = tirx.Select(y < real(-127), real(-127), y)
        return _let(low, lambda y: _let(y + real(_ROUNDER), lambda rounded: power(y, rounded)))

    return _let(x * real(_LOG2_E), floored)


def _let(value: Expr, body: Callable[[Var], Expr]) -> Expr:
    name = tirx.Var("x", "float32")
    return tirx.Let(name, value, body(name))


def loop(name: str, extent: Expr | int, body: Callable[[Var], Any], kind: Any = None) -> Any:
    var = tirx.Var(name, INDEX)
    return tirx.For(
        var, as_index(0), as_index(extent), KINDS.SERIAL if kind is None else kind, body(var)
    )


def in_lanes(count: int, body: Callable[[Var], Any]) -> Any:
    return loop("lane", count, body, KINDS.VECTORIZED if count > 1 else None)


def scratch(name: str, *shape: int) -> Buffer:
    return tirx.decl_buffer([*map(as_index, shape)], "float32", name, scope="local", layout=None)


def put(buffer: Buffer, at: Sequence[Expr | int], value: Expr) -> Any:
    return tirx.BufferStore(buffer, value, [*map(as_index, at)])


def extent_of(axis: Axis) -> Expr:
    return size_expression(axis.extent, INDEX)


def as_index(value: Expr | int) -> Expr:
    return tirx.IntImm(INDEX, value) if type(value) is int else value


def real(value: float) -> Expr:
    return tirx.const(value, "float32")


def least(one: Expr | int, other: Expr | int) -> Expr:
    return tirx.Min(as_index(one), as_index(other))


def ceil_div(size: Expr, step: int) -> Expr:
    return (size + (step - 1)) // step
