"""The operators that choose elements by their values, or places by indices that are data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tvm import tirx
from tvm.script import tirx as T

from search_spaces import ir
from search_spaces.ir import Buffer, Expr, PrimFunc
from search_spaces.stages import REDUCER_NODES, Reducer
from tuner.graph import basics
from tuner.graph.errors import require
from tuner.graph.formulas import INDEX, broadcast_load, index, load, numbered, reduce
from tuner.graph.operators.base import Lowering, Operator
from tuner.graph.shapes import ValueType, axes_within


def is_same_number(value: Expr, extreme: Expr) -> Expr:
    """Whether a value is the maximum or minimum that was found. A NaN always is."""
    is_equal = tirx.EQ(value, extreme)
    return tirx.Or(is_equal, tirx.isnan(value)) if "float" in ir.dtype_of(value) else is_equal


@dataclass(frozen=True, eq=False)
class ArgExtreme(Operator):
    """The int64 index of the first, or last, maximum or minimum along an axis, which stays."""

    reducer: Literal["max", "min"]
    axis: int
    takes_last: bool = False

    def infer(self, operands: Sequence[ValueType]) -> ValueType:
        shape = operands[0].shape
        (axis,) = axes_within([self.axis], len(shape))
        require(shape[axis] != 0, "its axis is empty")
        return ValueType((*shape[:axis], 1, *shape[axis + 1 :]), INDEX)

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> Buffer:
        network, (x,) = lowering.network, operands
        axis, extent = self.axis % len(x.shape), ir.shape_of(x)[self.axis]
        best = basics.reduce_axes(network, x, [axis], self.reducer)

        def place(*indices: Expr) -> Expr:
            *at, k = indices
            at[axis] = k
            is_best = is_same_number(load(x, at), broadcast_load(best, at))
            return tirx.Select(is_best, k, index(0 if self.takes_last else extent - 1))

        rows, over = numbered(ir.shape_of(best)), {"k": extent}
        name = f"arg{self.reducer}"
        return network.add(reduce(name, rows, over, place, "max" if self.takes_last else "min"))


@dataclass(frozen=True, eq=False)
class TopK(Operator):
    """The `count` largest or smallest elements along an axis, in order, and their int64 indices.

    Of equal elements the earlier comes first, and NaN is larger than any number.
    """

    count: int
    axis: int
    largest: bool = True

    def infer(self, operands: Sequence[ValueType]) -> list[ValueType]:
        (x,) = operands
        (axis,) = axes_within([self.axis], len(x.shape))
        require(0 <= self.count <= x.shape[axis], f"it takes {self.count} of {x.shape[axis]}")
        shape = (*x.shape[:axis], self.count, *x.shape[axis + 1 :])
        return [ValueType(shape, x.dtype), ValueType(shape, INDEX)]

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> list[Buffer]:
        network, (x,) = lowering.network, operands
        shape, dtype, axis = ir.shape_of(x), ir.dtype_of(x), self.axis % len(x.shape)
        lines = [math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])]
        results = network.call(self._function(lines, dtype), [network.reshape(x, lines)])
        return [
            network.reshape(y, (*shape[:axis], self.count, *shape[axis + 1 :])) for y in results
        ]

    def _beats(self, a: Expr, b: Expr) -> Expr:
        above, below = (a, b) if self.largest else (b, a)
        if "float" not in ir.dtype_of(a):
            return below < above
        return tirx.Or(below < above, tirx.And(tirx.isnan(above), tirx.Not(tirx.isnan(below))))

    def _function(self, lines: Sequence[int], dtype: str) -> PrimFunc:
        """The results are a heap with the worst on top, and are sorted in place at the end."""
        rows, length, columns = shape = [index(extent) for extent in lines]
        count, beats = index(self.count), self._beats
        kept = [rows, count, columns]

        def is_worse(a: Expr, at_a: Expr, b: Expr, at_b: Expr) -> Expr:
            return tirx.Or(beats(b, a), tirx.And(at_b < at_a, tirx.Not(beats(a, b))))

        @T.inline
        def sift(x, values, indices, i, j, start, size, source):  # type: ignore[no-untyped-def]
            """Puts element `source` at `start` or below it, in a heap of `size`."""
            state = T.alloc_buffer((3,), INDEX, scope="local")  # the place, its child, the element
            state[0] = start
            state[1] = start * 2 + 1
            state[2] = source
            while state[1] < size:
                other: T.let = T.min(state[1] + 1, size - 1)
                if is_worse(
                    values[i, other, j],
                    indices[i, other, j],
                    values[i, state[1], j],
                    indices[i, state[1], j],
                ):
                    state[1] = other
                if is_worse(
                    values[i, state[1], j], indices[i, state[1], j], x[i, state[2], j], state[2]
                ):
                    values[i, state[0], j] = values[i, state[1], j]
                    indices[i, state[0], j] = indices[i, state[1], j]
                    state[0] = state[1]
                    state[1] = state[1] * 2 + 1
                else:
                    state[1] = size
            values[i, state[0], j] = x[i, state[2], j]
            indices[i, state[0], j] = state[2]

        @T.prim_func(s_tir=True)
        def main(  # type: ignore[no-untyped-def]
            x: T.Buffer(shape, dtype),  # type: ignore[valid-type]
            values: T.Buffer(kept, dtype),  # type: ignore[valid-type]
            indices: T.Buffer(kept, INDEX),  # type: ignore[valid-type]
        ):
            T.func_attr({"tirx.noalias": True})
            for row, column in T.grid(rows, columns):
                with T.sblock("top_k"):
                    i, j = T.axis.remap("SS", [row, column])
                    T.reads(x[i, 0:length, j])
                    T.writes(values[i, 0:count, j], indices[i, 0:count, j])
                    for t in range(count):
                        sift(x, values, indices, i, j, count - 1 - t, count, t)
                    for t in range(length - count):
                        if beats(x[i, count + t, j], values[i, 0, j]):
                            sift(x, values, indices, i, j, index(0), count, count + t)
                    for t in range(count - 1):
                        worst = T.alloc_buffer((1,), INDEX, scope="local")
                        worst[0] = indices[i, 0, j]
                        last: T.let = count - 1 - t
                        sift(x, values, indices, i, j, index(0), last, indices[i, last, j])
                        values[i, last, j] = x[i, worst[0], j]
                        indices[i, last, j] = worst[0]

        return main


@dataclass(frozen=True, eq=False)
class Scatter(Operator):
    """A matrix in which the rows at some positions are replaced by updates, or combined with them.

    Its operands are the matrix, the positions and a row for each position. Updates apply in order.
    """

    reducer: Reducer | None = None

    def infer(self, operands: Sequence[ValueType]) -> ValueType:
        data, positions, updates = operands
        fits = updates == ValueType((*positions.shape, *data.shape[1:]), data.dtype)
        require(fits and len(data.shape) == 2, "its updates do not suit its data")
        return data

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> Buffer:
        data, _, updates = operands
        if 0 in ir.shape_of(updates):
            return data
        sizes = *ir.shape_of(data), ir.shape_of(updates)[0]
        return lowering.network.call(self._function(sizes, ir.dtype_of(data)), operands)[0]

    def _function(self, sizes: Sequence[int], dtype: str) -> PrimFunc:
        rows, width, count = map(index, sizes)
        combine = REDUCER_NODES[self.reducer] if self.reducer else lambda old, new: new

        @T.prim_func(s_tir=True)
        def main(  # type: ignore[no-untyped-def]
            data: T.Buffer((rows, width), dtype),  # type: ignore[valid-type]
            positions: T.Buffer((count,), INDEX),  # type: ignore[valid-type]
            updates: T.Buffer((count, width), dtype),  # type: ignore[valid-type]
            out: T.Buffer((rows, width), dtype),  # type: ignore[valid-type]
        ):
            T.func_attr({"tirx.noalias": True})
            with T.sblock("scatter"):
                T.reads(data[0:rows, 0:width], positions[0:count], updates[0:count, 0:width])
                T.writes(out[0:rows, 0:width])
                for i, j in T.grid(rows, width):
                    out[i, j] = data[i, j]
                for t in range(count):
                    row: T.let = T.min(T.max(positions[t], 0), rows - 1)
                    for j in range(width):
                        out[row, j] = combine(out[row, j], updates[t, j])

        return main
