"""Evaluates a task's stages in NumPy, with no help from TVM's compiler."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from tvm import tirx

from search_spaces import ir
from search_spaces.errors import NotApplicable
from search_spaces.ir import Buffer, Expr, Var
from search_spaces.stages import Stage
from search_spaces.task import Task
from tuner.checking.error_bounds import (
    ABSOLUTE_ERROR,
    ULPS,
    Array,
    BoundedValue,
    add_errors,
    epsilon,
    is_float,
    numpy_type,
    propagate,
    rounded,
    undefined_where,
    widened,
)
from tuner.graph.evaluator import FUNCTIONS, Evaluator, NotEvaluable, take

#: The most elements in one temporary array.
CHUNK = 1 << 22
#: A part of a stage's iteration space, with the axes in the stage's order.
Box: TypeAlias = dict[Var, range]
_COMBINE: dict[str, Any] = {
    "sum": np.add,
    "product": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def evaluate(
    task: Task, inputs: Mapping[int, Array], slack: float = 1.0
) -> dict[int, BoundedValue]:
    """Each output, with every rounding error taken `slack` times. Raises NotEvaluable."""
    try:
        stages = task.stages
    except NotApplicable as error:
        raise NotEvaluable(str(error)) from None
    params = task.func.params
    known = {params[i]: BoundedValue(np.asarray(inputs[i])) for i in task.inputs}
    with np.errstate(all="ignore"):
        for stage in stages:
            known[stage.buffer] = _StageEvaluator(stage, known, slack).result()
    return {i: known[params[i]] for i in task.outputs}


class _StageEvaluator(Evaluator[BoundedValue]):
    """The evaluator of one stage, which adds an error bound to every value."""

    def __init__(self, stage: Stage, known: Mapping[Buffer, BoundedValue], slack: float) -> None:
        self.stage, self.known, self.slack = stage, known, slack
        self.dtype = ir.dtype_of(stage.buffer)
        self.reducing = tuple(i for i, axis in enumerate(stage.axes) if axis.reduces)
        self.shape = [1 if axis.reduces else axis.extent for axis in stage.axes]
        self.whole = {axis.var: range(axis.extent) for axis in stage.axes}
        self.length = math.prod(axis.extent for axis in stage.reducing_axes)

    def result(self) -> BoundedValue:
        if self.stage.reducer == "sum" and self.dtype != "bool":
            found = self._sum()
        else:
            found = self._fold() if self.stage.reducer else self._map()
        shape = ir.shape_of(self.stage.buffer)
        if found.error is None or not found.error.any():
            return BoundedValue(found.value.reshape(shape))
        error = np.where(np.isnan(found.error), 0, found.error)
        return BoundedValue(found.value.reshape(shape), error.reshape(shape))

    def _map(self) -> BoundedValue:
        value, error = widened(np.zeros(self.shape), self.dtype), np.zeros(self.shape)
        for box in _boxes(self.whole, [set(self.whole)]):
            part = self._evaluate(self.stage.value, box)
            value[self._place(box)] = part.value
            if part.error is not None:
                error[self._place(box)] = part.error
        return BoundedValue(value, error)

    def _start(self) -> tuple[Array, Array]:
        init = self._evaluate(self.stage.init, self.whole)
        error = np.zeros(self.shape) + (0 if init.error is None else init.error)
        return np.broadcast_to(init.value, self.shape).copy(), error

    def _fold(self) -> BoundedValue:
        combine = _COMBINE[str(self.stage.reducer)]
        value, error = self._start()
        is_product = self.stage.reducer == "product" and self.dtype != "bool"
        if is_product:
            error = np.nan_to_num(error / np.abs(value))
        for box in _boxes(self.whole, [set(self.whole)]):
            terms, at = self._evaluate(self.stage.value, box), self._place(box)
            full = np.broadcast_to(terms.value, [len(span) for span in box.values()])
            value[at] = combine(value[at], combine.reduce(full, self.reducing, keepdims=True))
            if terms.error is not None and is_product:
                error[at] += np.nan_to_num(terms.error / np.abs(full)).sum(
                    self.reducing, keepdims=True
                )
            elif terms.error is not None:
                worst = np.broadcast_to(terms.error, full.shape).max(self.reducing, keepdims=True)
                error[at] = np.maximum(error[at], worst)
        if not is_product:
            return undefined_where(BoundedValue(value, error), np.isnan(value))
        ulps = self.slack * (2 + 2 * math.sqrt(self.length))
        return rounded(BoundedValue(value, error * np.abs(value)), self.dtype, ulps)

    def _sum(self) -> BoundedValue:
        """Evaluates each factor over its own axes only, and leaves their product to BLAS."""
        factors = _factors(self.stage.value)
        spatial = {axis.var for axis in self.stage.spatial_axes}
        groups = [spatial, *(ir.variables_in(factor) & set(self.whole) for factor in factors)]
        value, error = self._start()
        squares = np.square(value, dtype=np.float64)
        for box in _boxes(self.whole, groups):
            parts, at = [self._evaluate(factor, box) for factor in factors], self._place(box)
            values = [part.value for part in parts]
            if is_float(self.dtype):
                value[at] += self._contract(values, box)
                squares[at] += self._contract([each * each for each in values], box)
            else:
                value[at] += self._contract_exactly(values, box).astype(self.dtype)
            for i, part in enumerate(parts):
                if part.error is not None:
                    others = [np.abs(v, dtype=np.float64) for v in values[:i] + values[i + 1 :]]
                    error[at] += self._contract([part.error, *others], box)
        if not is_float(self.dtype):
            return BoundedValue(value, error)
        own = sum_error(self.length, self.dtype, np.abs(value), np.sqrt(squares))
        error += self.slack * np.where(np.isfinite(own), own, 0)
        return rounded(BoundedValue(value, error), self.dtype, self.slack)

    def _contract_exactly(self, values: Sequence[Array], box: Box) -> Array:
        largest = math.prod(max(int(each.max()), -int(each.min())) for each in values)
        # float64 holds every integer below 2**53, and int64 wraps as any narrower type does.
        dtype = np.float64 if largest * self.length < 2**53 else np.int64
        return self._contract([each.astype(dtype) for each in values], box).astype(np.int64)

    def _contract(self, values: Sequence[Array], box: Box) -> Array:
        operands: list[Any] = []
        used: set[int] = set()
        for each in values:
            axes = [i for i, extent in enumerate(each.shape) if extent > 1]
            operands += [each.squeeze(), axes]
            used.update(axes)
        extents = [len(span) for span in box.values()]
        kept = sorted(used.difference(self.reducing))
        total = np.einsum(*operands, kept, optimize=len(values) > 1)
        repeats = math.prod(extents[i] for i in self.reducing if i not in used)
        return np.reshape(total * repeats, [n if i in kept else 1 for i, n in enumerate(extents)])

    def _place(self, box: Box) -> tuple[Any, ...]:
        spans = [range(1) if axis.reduces else box[axis.var] for axis in self.stage.axes]
        return (*(slice(span.start, span.stop) for span in spans), ...)

    def _evaluate(self, expr: Expr, box: Box) -> BoundedValue:
        grids = np.ix_(*box.values())
        names = {
            var: BoundedValue(grid.astype(ir.dtype_of(var)))
            for var, grid in zip(box, grids, strict=True)
        }
        return self.visit(expr, names)

    def literal(self, number: float, dtype: str) -> BoundedValue:
        return BoundedValue(widened(np.asarray(number).astype(numpy_type(dtype)), dtype))

    def apply(self, name: str, operands: list[BoundedValue], dtype: str) -> BoundedValue:
        found = propagate(lambda *values: widened(FUNCTIONS[name](*values), dtype), operands)
        if name in ("Min", "Max") and is_float(dtype):
            # Whether a NaN wins depends on the order of the operands.
            found = undefined_where(found, np.isnan(found.value))
        if name in ABSOLUTE_ERROR:
            floor = np.full(found.value.shape, 2 * self.slack * epsilon(dtype))
            found = BoundedValue(found.value, add_errors(found.error, floor))
        return rounded(found, dtype, ULPS.get(name, 0) * self.slack)

    def load(self, buffer: Buffer, indices: list[BoundedValue], dtype: str) -> BoundedValue:
        if buffer not in self.known:
            raise NotEvaluable("a buffer that nothing fills")
        source = self.known[buffer]
        found = propagate(lambda *at: widened(take(source.value, at), dtype), indices)
        if source.error is None:
            return found
        error = take(source.error, [index.value for index in indices])
        return BoundedValue(found.value, add_errors(found.error, error))

    def cast(self, operand: BoundedValue, source: str, dtype: str) -> BoundedValue:
        found = propagate(lambda value: widened(value, dtype), [operand])
        if is_float(source) and "int" in dtype:
            limits, whole = np.iinfo(dtype), np.trunc(operand.value)
            return undefined_where(found, ~((limits.min <= whole) & (whole <= limits.max)))
        if is_float(dtype) and operand.error is None:
            # A conversion is correctly rounded, so an exact operand has one right result.
            return BoundedValue(widened(found.value.astype(numpy_type(dtype)), dtype))
        widens = is_float(source) and is_float(dtype) and epsilon(dtype) <= epsilon(source)
        return rounded(found, dtype, 0 if widens else self.slack)


def sum_error(length: int, dtype: str, total: Array, norm: Array) -> Array:
    """The rounding error of a sum in any order, from its size and its terms' Euclidean norm.

    Each addition errs in proportion to the partial sum, and the errors add up as a random walk.
    The last term is for sums so long that their terms begin to vanish beside the partial sum.
    """
    unit = epsilon(dtype) / 2
    return unit * math.sqrt(length) * (4 * norm + 2 * total) + (length * unit) ** 2 * total


def _factors(expr: Expr) -> list[Expr]:
    return [*_factors(expr.a), *_factors(expr.b)] if isinstance(expr, tirx.Mul) else [expr]


def _boxes(box: Box, groups: Sequence[set[Var]]) -> Iterator[Box]:
    """Halves the box until an array over any one group of its axes is small."""
    largest = max(groups, key=lambda group: math.prod(len(box[var]) for var in group))
    if math.prod(len(box[var]) for var in largest) <= CHUNK:
        yield box
        return
    var = max((var for var in box if var in largest), key=lambda var: len(box[var]))
    middle = len(box[var]) // 2
    for half in (box[var][:middle], box[var][middle:]):
        yield from _boxes({**box, var: half}, groups)
