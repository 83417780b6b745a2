"""Cumulative sums and products."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tvm import s_tir, tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr, PrimFunc
from search_spaces.stages import REDUCER_NODES
from tuner.graph.formulas import INDEX, identity_of, index, load, new_buffer
from tuner.graph.operators.base import Lowering, Operator
from tuner.graph.shapes import ValueType, axes_within


@dataclass(frozen=True, eq=False)
class Scan(Operator):
    """The running sum or product along an axis, in the type of its input.

    An `exclusive` scan leaves each element out of its own result. With `reverse`, it starts from
    the last element.
    """

    reducer: Literal["sum", "product"]
    axis: int
    exclusive: bool = False
    reverse: bool = False

    def infer(self, operands: Sequence[ValueType]) -> ValueType:
        axes_within([self.axis], len(operands[0].shape))
        return operands[0]

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> Buffer:
        network, (x,) = lowering.network, operands
        shape = ir.shape_of(x)
        if 0 in shape:
            return x
        axis = self.axis % len(shape)
        lines = [math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])]
        (result,) = network.call(self._function(lines, ir.dtype_of(x)), [network.reshape(x, lines)])
        return network.reshape(result, shape)

    def _function(self, lines: Sequence[int], dtype: str) -> PrimFunc:
        """A recurrence is no stage, since each result is read from the buffer being filled."""
        x, out = (new_buffer(name, lines, dtype) for name in ("x", "out"))
        combine, start = REDUCER_NODES[self.reducer], identity_of(self.reducer, dtype)
        first, step = (lines[1] - 1, -1) if self.reverse else (0, 1)

        def nest(steps: int, update: Callable[[Expr, Expr, Expr], Any]) -> Any:
            counters = [tirx.Var(name, INDEX) for name in "itj"]
            body = update(counters[0], counters[1] * step + first, counters[2])
            for var, extent in zip(counters[::-1], (lines[2], steps, lines[0]), strict=True):
                body = tirx.For(var, index(0), index(extent), tirx.ForKind.SERIAL, body)
            return body

        def begin(i: Expr, t: Expr, j: Expr) -> Any:
            return tirx.BufferStore(out, start if self.exclusive else load(x, [i, t, j]), [i, t, j])

        def advance(i: Expr, t: Expr, j: Expr) -> Any:
            term = load(x, [i, t if self.exclusive else t + step, j])
            return tirx.BufferStore(out, combine(load(out, [i, t, j]), term), [i, t + step, j])

        body = ir.sequence([nest(1, begin), nest(lines[1] - 1, advance)][: 1 + (lines[1] != 1)])
        name = "cumsum" if self.reducer == "sum" else "cumprod"
        regions = [ir.whole_region(x)], [ir.whole_region(out)]
        body = s_tir.SBlockRealize([], True, s_tir.SBlock([], *regions, name, body))
        body = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
        return tirx.PrimFunc([x, out], body).with_attr({"s_tir": True, "tirx.noalias": True})
