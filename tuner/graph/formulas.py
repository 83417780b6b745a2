"""Writes stages from formulas, and a task from stages. Indices are int64, as Relax makes them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from search_spaces.size_expressions import size_expression
from search_spaces.sizes import RangedSize, is_ranged
from search_spaces.stages import Reducer, Stage, new_axis, new_stage, write_stages
from search_spaces.task import Task

INDEX = "int64"


def index(value: int) -> Expr:
    return size_expression(value, INDEX)


def literal(value: Any, dtype: str) -> Expr:
    number = np.asarray(value).item()
    return index(number).astype(dtype) if is_ranged(number) else tirx.const(number, dtype)


def identity_of(reducer: Reducer, dtype: str) -> Expr:
    """The value that changes nothing when it is combined with another."""
    is_float = "float" in dtype
    if reducer == "max":
        return literal(-np.inf if is_float else np.iinfo(dtype).min, dtype)
    if reducer == "min":
        return literal(np.inf if is_float else np.iinfo(dtype).max, dtype)
    return literal(int(reducer == "product"), dtype)


def new_buffer(name: str, shape: Sequence[int], dtype: str) -> Buffer:
    return tirx.decl_buffer([index(extent) for extent in shape], dtype, name, layout=None)


def load(buffer: Buffer, indices: Iterable[Expr | int]) -> Expr:
    at = [index(i) if isinstance(i, int | RangedSize) else i for i in indices]
    return tirx.BufferLoad(buffer, at)


def broadcast_load(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    """Reads `buffer` as NumPy would broadcast it to the shape that `indices` run over."""
    shape = ir.shape_of(buffer)
    aligned = zip(shape, indices[len(indices) - len(shape) :], strict=True)
    return load(buffer, [0 if extent == 1 else at for extent, at in aligned])


def numbered(shape: Sequence[int], prefix: str = "i") -> dict[str, int]:
    return {f"{prefix}{position}": extent for position, extent in enumerate(shape)}


def compute(name: str, extents: Mapping[str, int], formula: Callable[..., Expr]) -> Stage:
    """`formula` gets one index for each of the named axes."""
    axes = [new_axis(axis, extent, INDEX) for axis, extent in extents.items()]
    return new_stage(name, axes, formula(*(axis.var for axis in axes)))


def reduce(
    name: str,
    extents: Mapping[str, int],
    over: Mapping[str, int],
    formula: Callable[..., Expr],
    reducer: Reducer = "sum",
) -> Stage:
    """`formula` gets the indices of `extents`, then those of `over`."""
    axes = [new_axis(axis, extent, INDEX) for axis, extent in extents.items()]
    axes += [new_axis(axis, extent, INDEX, reduces=True) for axis, extent in over.items()]
    value = formula(*(axis.var for axis in axes))
    return new_stage(name, axes, value, reducer, identity_of(reducer, ir.dtype_of(value)))


def follow(name: str, stage: Stage, formula: Callable[[Expr, Sequence[Expr]], Expr]) -> Stage:
    """A stage of the same shape. `formula` gets an element of `stage` and its indices."""
    extents = {axis.name: axis.extent for axis in stage.spatial_axes}
    return compute(name, extents, lambda *at: formula(load(stage.buffer, at), at))


def task_of(params: Sequence[Buffer], stages: Sequence[Stage], constants: Iterable[int]) -> Task:
    attrs = tvm.ir.make_node(
        "ir.DictAttrs", **{"global_symbol": "main", "s_tir": True, "tirx.noalias": True}
    )
    empty = tirx.PrimFunc(list(params), tirx.Evaluate(0), attrs=attrs)
    return Task.of(write_stages(empty, stages), constants)
