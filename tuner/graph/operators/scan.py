"""Cumulative sums and products."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tvm.script import tirx as T

from search_spaces import ir
from search_spaces.ir import Buffer, PrimFunc
from search_spaces.stages import REDUCER_NODES
from tuner.graph.formulas import identity_of, index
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
        rows, length, columns = shape = [index(extent) for extent in lines]
        combine, start = REDUCER_NODES[self.reducer], identity_of(self.reducer, dtype)
        first, step = (length - 1, -1) if self.reverse else (index(0), 1)
        lag, name = step * self.exclusive, "cumsum" if self.reducer == "sum" else "cumprod"
        is_inclusive = not self.exclusive

        @T.prim_func(s_tir=True)
        def main(x: T.Buffer(shape, dtype), out: T.Buffer(shape, dtype)):  # type: ignore[no-untyped-def]
            T.func_attr({"tirx.noalias": True})
            for i, j in T.grid(rows, columns):
                out[i, first, j] = x[i, first, j] if is_inclusive else start
            for i, t, j in T.grid(rows, length - 1, columns):
                with T.sblock(name):
                    out[i, first + (t + 1) * step, j] = combine(
                        out[i, first + t * step, j], x[i, first + (t + 1) * step - lag, j]
                    )

        return main
