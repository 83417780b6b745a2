"""Tensors that depend on ranges and on no input, such as positions and causal masks.

At fixed sizes they are folded to constants. With ranges they are written into their readers, as
formulas of the indices, so that they take no kernel and no memory.
"""

from collections.abc import Sequence
from dataclasses import replace

import tvm
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from search_spaces.ranges.tasks import size_variables
from search_spaces.size_expressions import size_expression
from search_spaces.sizes import is_ranged
from search_spaces.stages import Stage, map_loads
from tuner.graph.formulas import INDEX, compute, index, numbered
from tuner.graph.patterns import long_axes

# A formula that is read twice is written out twice, which could double it at every step.
_MOST_NODES = 80


def depends_on_ranges(stage: Stage) -> bool:
    return is_ranged(stage.work) or bool(size_variables(stage.value))


class IndexFormulas:
    """The stages of a network that read nothing, by their buffers."""

    def __init__(self) -> None:
        self._stages: dict[Buffer, Stage] = {}

    def note(self, stage: Stage) -> None:
        is_small = len(ir.collect(stage.value, tvm.ir.Expr)) <= _MOST_NODES
        if not stage.sources and not stage.reducer and is_small:
            self._stages[stage.buffer] = stage

    def inlined(self, stage: Stage) -> Stage:
        def element(load: Expr) -> Expr:
            return self._at(load.source, load.indices) if load.source in self._stages else load

        def with_simple_indices(load: Expr) -> Expr:
            at = [i if ir.loads_in(i) else analyzer.simplify(i) for i in load.indices]
            return tirx.BufferLoad(load.source, at)

        if not self._stages or not any(source in self._stages for source in stage.sources):
            return stage
        value, analyzer = map_loads(stage.value, element), tvm.sym.Analyzer()
        for var, size in size_variables([value, stage.buffer]).items():
            analyzer.bind(var, tvm.ir.Range(index(size.low), index(size.high + 1)))
        for axis in stage.axes:
            analyzer.bind(axis.var, tvm.ir.Range(index(0), size_expression(axis.extent)))
        is_exact = not ir.loads_in(value) and "float" not in ir.dtype_of(value)
        value = analyzer.simplify(value) if is_exact else map_loads(value, with_simple_indices)
        return replace(stage, value=value)

    def reshaped(self, tensor: Buffer, shape: Sequence[int]) -> Stage | None:
        """None unless the tensor is a formula, and only axes of 1 come or go."""
        old, rank = ir.shape_of(tensor), len(tensor.shape)
        before, after = long_axes(old), long_axes(shape)
        if tensor not in self._stages or [old[i] for i in before] != [shape[i] for i in after]:
            return None

        def element(*at: Expr) -> Expr:
            kept = {axis: at[position] for axis, position in zip(before, after, strict=True)}
            return self._at(tensor, [kept.get(axis, index(0)) for axis in range(rank)])

        return compute(self._stages[tensor].name, numbered(shape), element)

    def transposed(self, tensor: Buffer, axes: Sequence[int]) -> Stage | None:
        if tensor not in self._stages:
            return None

        def element(*at: Expr) -> Expr:
            return self._at(tensor, [at[list(axes).index(axis)] for axis in range(len(axes))])

        shape = [ir.shape_of(tensor)[axis] for axis in axes]
        return compute(self._stages[tensor].name, numbered(shape), element)

    def _at(self, tensor: Buffer, indices: Sequence[Expr]) -> Expr:
        stage = self._stages[tensor]
        pairs = zip(stage.axes, indices, strict=True)
        return ir.substitute(stage.value, {axis.var: at.astype(INDEX) for axis, at in pairs})
