"""Inputs for a whole model: such as it is meant for, and with every index inside its table."""

from collections.abc import Mapping
from typing import Literal, TypeAlias

import numpy as np

from search_spaces import ir
from search_spaces.errors import NotApplicable
from search_spaces.ir import Buffer, Expr
from tuner.checking.error_bounds import Array, is_float, numpy_type
from tuner.checking.hard_inputs import smooth_wave
from tuner.graph.task_graph import Graph, Tensor

#: `plain` is the last resort, for a model whose integers mean something that cannot be seen.
InputStyle: TypeAlias = Literal["random", "smooth", "plain"]


def model_inputs(graph: Graph, style: InputStyle, seed: int) -> list[Array]:
    random, tables = np.random.default_rng(seed), _table_sizes(graph)
    return [
        np.asarray(_draw(random, tensor, style, tables.get(tensor)), numpy_type(tensor.dtype))
        for tensor in graph.inputs
    ]


def _draw(
    random: np.random.Generator, tensor: Tensor, style: InputStyle, table: int | None
) -> Array:
    shape, dtype = tensor.shape, numpy_type(tensor.dtype)
    is_smooth = style == "smooth"
    if is_float(dtype) and "mask" not in tensor.name.lower():
        return 0.1 + smooth_wave(shape, random) if is_smooth else random.standard_normal(shape)
    if style == "plain" and dtype.itemsize > 1:
        return np.ones(shape) if table != 1 else np.zeros(shape)
    if dtype.kind == "b" or "mask" in tensor.name.lower():
        # The first element of each row stays, since a row that hides everything has no meaning.
        mask = np.asarray(random.random(shape) < (2 if is_smooth else 0.75))
        mask[(..., slice(1))[: mask.ndim + 1]] = True
        return mask
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if table is not None:
        low, high = 0, min(table - 1, high)
    elif dtype.itemsize > 2:
        low, high = (1, 8) if is_smooth else (max(low, -100), 100)
    if is_smooth and table is None:
        return np.rint(low + (high - low) * smooth_wave(shape, random))
    return random.integers(low, high + 1, shape)


def _table_sizes(graph: Graph) -> Mapping[Tensor, int]:
    """For each wide integer input that reaches an index, the shortest axis that it indexes."""
    origins = {
        tensor: {tensor}
        for tensor in graph.inputs
        if not is_float(tensor.dtype) and numpy_type(tensor.dtype).itemsize > 1
    }
    sizes: dict[Tensor, int] = {}
    for step in graph.steps:
        params = list(step.task.func.params)
        storages = [tensor.storage for tensor in step.tensors]
        known = {p: origins[t] for p, t in zip(params, storages, strict=True) if t in origins}
        if not known:
            continue
        try:
            for stage in step.task.stages:
                if not is_float(ir.dtype_of(stage.buffer)):
                    known[stage.buffer] = _origins_of(stage.value, known)
        except NotApplicable:
            pass
        for load in ir.loads_in(step.task.func.body):
            for index, extent in zip(load.indices, ir.shape_of(load.source), strict=True):
                for tensor in _origins_of(index, known):
                    sizes[tensor] = min(sizes.get(tensor, extent), extent)
        origins |= {t: known[p] for p, t in zip(params, storages, strict=True) if known.get(p)}
    return sizes


def _origins_of(expr: Expr, known: Mapping[Buffer, set[Tensor]]) -> set[Tensor]:
    return {tensor for load in ir.loads_in(expr) for tensor in known.get(load.source, ())}
