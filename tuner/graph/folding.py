"""Computes what depends on constants alone, with NumPy where it can: LLVM takes far longer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import tirx

from search_spaces import ir
from search_spaces.cpu.float_semantics import with_float_semantics
from search_spaces.ir import Buffer, PrimFunc
from search_spaces.stages import REDUCER_NODES, Stage
from tuner.graph.evaluator import FUNCTIONS, Evaluator, NotEvaluable, take
from tuner.graph.formulas import task_of

Array = NDArray[Any]


# A folded number may become a literal of a task, and so a part of its identity. Other calls are
# left to the compiler, since NumPy may round them differently.
NUMPY_CALLS = {"if_then_else", "sqrt", "exp", "log", "floor", "ceil", "fabs", "isnan"}
MOST_TERMS = 1 << 20


class _ArrayEvaluator(Evaluator[Array]):
    """An evaluator that computes each value in its own type, as a kernel would."""

    def __init__(self, data: Mapping[Buffer, Array]) -> None:
        self._data = data

    def literal(self, number: float, dtype: str) -> Array:
        return np.asarray(number, dtype)

    def load(self, buffer: Buffer, indices: list[Array], dtype: str) -> Array:
        if not self._data[buffer].size:
            raise NotEvaluable("an empty array")
        return take(self._data[buffer], indices)

    def cast(self, operand: Array, source: str, dtype: str) -> Array:
        return operand.astype(dtype)

    def apply(self, name: str, operands: list[Array], dtype: str) -> Array:
        if name.islower() and name not in NUMPY_CALLS:
            raise NotEvaluable(name)
        return np.asarray(FUNCTIONS[name](*operands))


def fold_stage(stage: Stage, data: Mapping[Buffer, Array]) -> Array:
    shape, dtype = ir.shape_of(stage.buffer), ir.dtype_of(stage.buffer)
    if 0 in shape:
        return np.empty(shape, dtype)
    if stage.work == 0:
        return np.full(shape, _ArrayEvaluator(data).visit(stage.init, {}), dtype)
    try:
        if stage.reducer and not _is_exact(stage):
            raise NotEvaluable("a reduction that rounds")
        extents = [axis.extent for axis in stage.axes]
        grid = np.indices(extents, sparse=True)
        known = {axis.var: at for axis, at in zip(stage.axes, grid, strict=True)}
        with np.errstate(all="ignore"):
            values = np.broadcast_to(_ArrayEvaluator(data).visit(stage.value, known), extents)
        if stage.reducer and stage.init is not None:
            over = tuple(position for position, axis in enumerate(stage.axes) if axis.reduces)
            combine = FUNCTIONS[REDUCER_NODES[stage.reducer].__name__]
            start = _ArrayEvaluator(data).visit(stage.init, {})
            values = combine.reduce(values, over, initial=start)  # type: ignore[attr-defined]
        return np.array(values, dtype, order="C")
    except NotEvaluable:
        func = task_of([*stage.sources, stage.buffer], [stage], ()).func
        return fold_function(func, [data[source] for source in stage.sources])[0]


def _is_exact(stage: Stage) -> bool:
    """Whether a reduction is small, and gives the same in any order, as one of sizes does."""
    is_integer = "int" in ir.dtype_of(stage.buffer) and isinstance(stage.init, tirx.IntImm)
    return is_integer and stage.work <= MOST_TERMS


def fold_function(func: PrimFunc, arguments: Sequence[Array]) -> list[Array]:
    """The parameters after `arguments` are the results."""
    written = list(func.params)[len(arguments) :]
    results = [tvm.runtime.empty(ir.shape_of(param), ir.dtype_of(param)) for param in written]
    module = tvm.tirx.build(with_float_semantics(func).with_attr("global_symbol", "main"), "llvm")
    module["main"](*map(tvm.runtime.tensor, arguments), *results)
    return [result.numpy() for result in results]
