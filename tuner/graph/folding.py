"""Computes what depends on constants alone, with NumPy where it can: LLVM takes far longer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr, PrimFunc
from search_spaces.stages import Stage
from tuner.graph.formulas import task_of

Array = NDArray[Any]


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


BINARY: dict[Any, Callable[[Array, Array], Array]] = {
    tirx.Add: np.add,
    tirx.Sub: np.subtract,
    tirx.Mul: np.multiply,
    tirx.Div: _divide,
    tirx.Mod: np.fmod,
    tirx.FloorDiv: np.floor_divide,
    tirx.FloorMod: np.mod,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.EQ: np.equal,
    tirx.NE: np.not_equal,
    tirx.LT: np.less,
    tirx.LE: np.less_equal,
    tirx.GT: np.greater,
    tirx.GE: np.greater_equal,
    tirx.And: np.logical_and,
    tirx.Or: np.logical_or,
    tirx.BitwiseAnd: np.bitwise_and,
    tirx.LShift: np.left_shift,
    tirx.RShift: np.right_shift,
}
CALLS: dict[str | None, Callable[..., Array]] = {
    "if_then_else": np.where,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "floor": np.floor,
    "ceil": np.ceil,
    "fabs": np.abs,
}


class _NeedsCompiler(Exception):
    pass


def fold_stage(stage: Stage, data: Mapping[Buffer, Array]) -> Array:
    shape, dtype = ir.shape_of(stage.buffer), ir.dtype_of(stage.buffer)
    if 0 in shape:
        return np.empty(shape, dtype)
    try:
        if stage.reducer:
            raise _NeedsCompiler
        grid = np.indices(shape, sparse=True)
        known = {axis.var: at for axis, at in zip(stage.axes, grid, strict=True)}
        with np.errstate(all="ignore"):
            values = _evaluate(stage.value, known | {b: data[b] for b in stage.sources})
        return np.array(np.broadcast_to(values, shape), dtype, order="C")
    except _NeedsCompiler:
        func = task_of([*stage.sources, stage.buffer], [stage], ()).func
        return fold_function(func, [data[source] for source in stage.sources])[0]


def fold_function(func: PrimFunc, arguments: Sequence[Array]) -> list[Array]:
    """The parameters after `arguments` are the results."""
    written = list(func.params)[len(arguments) :]
    results = [tvm.runtime.empty(ir.shape_of(param), ir.dtype_of(param)) for param in written]
    module = tvm.tirx.build(func.with_attr("global_symbol", "main"), target="llvm")
    module["main"](*map(tvm.runtime.tensor, arguments), *results)
    return [result.numpy() for result in results]


def _evaluate(expr: Expr, known: Mapping[ir.Var, Array]) -> Array:
    def of(*children: Expr) -> list[Array]:
        return [_evaluate(child, known) for child in children]

    if isinstance(expr, tirx.Var) and expr in known:
        return known[expr]
    if isinstance(expr, tirx.IntImm | tirx.FloatImm):
        return np.asarray(expr.value, ir.dtype_of(expr))
    if isinstance(expr, tvm.ir.TensorLoad) and known[expr.source].size:
        # Both sides of a condition are evaluated here, so an index may be out of range.
        array = known[expr.source]
        indices = zip(of(*expr.indices), array.shape, strict=True)
        return array[tuple(np.clip(at, 0, extent - 1) for at, extent in indices)]
    if isinstance(expr, tirx.Cast):
        return of(expr.value)[0].astype(ir.dtype_of(expr))
    if isinstance(expr, tirx.Select):
        return np.where(*of(expr.condition, expr.true_value, expr.false_value))
    if type(expr) in BINARY:
        return BINARY[type(expr)](*of(expr.a, expr.b))
    if ir.call_name(expr) in CALLS:
        return CALLS[ir.call_name(expr)](*of(*expr.args))
    raise _NeedsCompiler
