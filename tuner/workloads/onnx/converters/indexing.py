"""Operators that take their indices from a tensor. One that is out of range is clamped."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from search_spaces.sizes import is_ranged
from search_spaces.stages import Reducer
from tuner.graph.builder import GraphBuilder
from tuner.graph.errors import Unsupported, require
from tuner.graph.formulas import INDEX, index, load
from tuner.graph.operators.selection import Scatter, TopK
from tuner.graph.shapes import Span, axes_within
from tuner.workloads.onnx.converters.activations import choice
from tuner.workloads.onnx.converters.constants import filled
from tuner.workloads.onnx.converters.movement import sliced
from tuner.workloads.onnx.node import OnnxNode
from tuner.workloads.onnx.table import converter

_REDUCTIONS: dict[str, Reducer | None] = {
    "none": None,
    "add": "sum",
    "mean": "sum",
    "mul": "product",
    "max": "max",
    "min": "min",
}


def _from_the_front(at: Expr, extent: int) -> Expr:
    """A negative index counts from the end."""
    at = at.astype(INDEX)
    return choice(at < index(0), at + index(extent), at)


def _inside(at: Expr, extent: int) -> Expr:
    return tirx.Min(tirx.Max(_from_the_front(at, extent), index(0)), index(extent - 1))


def _indices(node: OnnxNode, position: int = 1) -> Buffer:
    require("int" in node.dtype(position), f"its indices are {node.dtype(position)}")
    return node.tensor(position)


def at_step(builder: GraphBuilder, x: Buffer, axis: int, step: int) -> Buffer:
    """One slice without its axis. The step is a parameter, so that all steps share their tasks."""
    shape, position = builder.shape(x), load(builder.parameter(np.array([step], INDEX)), [0])

    def element(*at: Expr) -> Expr:
        return load(x, [*at[:axis], position, *at[axis:]])

    return builder.compute("step", [*shape[:axis], *shape[axis + 1 :]], element)


@converter("Gather")
def _gather(node: OnnxNode, *, axis: int = 0) -> Buffer:
    builder, x, indices, axis = node.builder, node.tensor(), _indices(node), node.axis(axis)
    before, extent, after = node.shape()[:axis], node.shape()[axis], node.shape()[axis + 1 :]
    shape, end = (*before, *node.shape(1), *after), axis + len(node.shape(1))
    known = node.known(1)
    if is_ranged(extent) and known is not None:
        if known.size == 1:
            first = known.item() + extent * (known.item() < 0)
            return builder.reshape(sliced(builder, x, {axis: Span(first, 1)}), shape)
        known = None  # where a negative index leads depends on the size
    if known is not None and known.size:
        is_inside = -extent <= known.min() and known.max() < extent
        require(is_inside, f"its indices lie outside an axis of {extent}")
        known = np.where(known < 0, known.astype(INDEX) + extent, known)
        first = int(known.flat[0])
        if known.size == 1 and node.is_repeated and not builder.is_constant(x):
            return builder.reshape(at_step(builder, x, axis, first), shape)
        if (np.diff(known.ravel()) == 1).all():
            return builder.reshape(
                sliced(builder, x, {axis: range(first, first + known.size)}), shape
            )
        indices = builder.constant(known)

    def element(*at: Expr) -> Expr:
        chosen = load(indices, at[axis:end])
        chosen = chosen if known is not None else _from_the_front(chosen, extent)
        return load(x, [*at[:axis], chosen, *at[end:]])

    return builder.compute("gather", shape, element)


@converter("GatherElements")
def _gather_elements(node: OnnxNode, *, axis: int = 0) -> Buffer:
    x, indices, axis = node.tensor(), _indices(node), node.axis(axis)
    _check_elements(node, axis)

    def element(*at: Expr) -> Expr:
        chosen = _from_the_front(load(indices, at), node.shape()[axis])
        return load(x, [*at[:axis], chosen, *at[axis + 1 :]])

    return node.builder.compute("gather", node.shape(1), element)


def _check_elements(node: OnnxNode, axis: int) -> None:
    data, indices = node.shape(), node.shape(1)
    fits = len(data) == len(indices)
    fits = fits and all(indices[i] <= data[i] for i in range(len(data)) if i != axis)
    require(fits, f"indices of the shape {indices} do not suit data of {data}")


@converter("GatherND")
def _gather_nd(node: OnnxNode, *, batch_dims: int = 0) -> Buffer:
    x, indices, (*outer, depth) = node.tensor(), _indices(node), node.shape(1)
    indexed = node.shape()[batch_dims : batch_dims + depth]
    is_valid = len(indexed) == depth and node.shape()[:batch_dims] == tuple(outer[:batch_dims])
    require(is_valid, f"indices of the shape {node.shape(1)} do not suit data of {node.shape()}")

    def element(*at: Expr) -> Expr:
        row = at[: len(outer)]
        chosen = [_from_the_front(load(indices, [*row, i]), n) for i, n in enumerate(indexed)]
        return load(x, [*at[:batch_dims], *chosen, *at[len(outer) :]])

    return node.builder.compute("gather", (*outer, *node.shape()[batch_dims + depth :]), element)


@converter("Compress")
def _compress(node: OnnxNode, *, axis: int | None = None) -> Buffer:
    x = node.tensor() if axis is not None else node.builder.reshape(node.tensor(), [-1])
    return node.apply("Gather", x, np.flatnonzero(node.array(1, "a condition")), axis=axis or 0)


@converter("ScatterElements", "Scatter")
def _scatter_elements(node: OnnxNode, *, axis: int = 0, reduction: str = "none") -> Buffer:
    indices, shape, axis = _indices(node), node.shape(), node.axis(axis)
    _check_elements(node, axis)
    require(node.shape(1) == node.shape(2), "its indices and its updates differ in shape")

    def position(*at: Expr) -> Expr:
        return _flat([*at[:axis], _inside(load(indices, at), shape[axis]), *at[axis + 1 :]], shape)

    return _scattered(node, len(shape), node.shape(1), position, reduction)


@converter("ScatterND")
def _scatter_nd(node: OnnxNode, *, reduction: str = "none") -> Buffer:
    indices, shape, (*outer, depth) = _indices(node), node.shape(), node.shape(1)
    is_valid = depth <= len(shape) and node.shape(2) == (*outer, *shape[depth:])
    require(is_valid, f"updates of the shape {node.shape(2)} do not suit its indices and data")

    def position(*at: Expr) -> Expr:
        return _flat([_inside(load(indices, [*at, i]), shape[i]) for i in range(depth)], shape)

    return _scattered(node, depth, outer, position, reduction)


def _flat(at: Sequence[Expr], shape: Sequence[int]) -> Expr:
    pairs = zip(at, shape, strict=False)
    return functools.reduce(lambda flat, pair: flat * index(pair[1]) + pair[0], pairs, index(0))


def _scattered(
    node: OnnxNode, depth: int, outer: Sequence[int], position: Callable[..., Expr], reduction: str
) -> Buffer:
    """The first `depth` axes of the data are its rows, and `position` gives that of each update."""
    if reduction not in _REDUCTIONS:
        raise Unsupported(f"with the reduction {reduction}")
    builder, shape, count = node.builder, node.shape(), math.prod(outer)
    rows, width = math.prod(shape[:depth]), math.prod(shape[depth:])
    positions = builder.reshape(builder.compute("positions", outer, position), [count])
    read = node.wide if _REDUCTIONS[reduction] else node.tensor
    data, updates = (
        builder.reshape(read(0), (rows, width)),
        builder.reshape(read(2), (count, width)),
    )
    result = builder.add(Scatter(_REDUCTIONS[reduction]), data, positions, updates)
    if reduction == "mean":
        if "float" not in node.dtype():
            raise Unsupported(f"with the mean of {node.dtype()}")
        one = np.ones((), ir.dtype_of(result))
        start, ones = (builder.constant(filled((n, 1), one)) for n in (rows, count))
        result = node.apply("Div", result, builder.add(Scatter("sum"), start, positions, ones))
    return builder.reshape(node.narrow(result), shape)


@converter("TensorScatter")
def _tensor_scatter(node: OnnxNode, *, axis: int = -2, mode: str = "linear") -> Buffer:
    cache, update, starts, axis = node.tensor(), node.tensor(1), node.optional(2), node.axis(axis)
    require(mode in ("linear", "circular"), f"{mode!r} is not a mode")
    extent, count = index(node.shape()[axis]), index(node.shape(1)[axis])

    def element(*at: Expr) -> Expr:
        step = at[axis] if starts is None else at[axis] - load(starts, at[:1])
        step = step % extent if mode == "circular" else step
        new = load(update, [*at[:axis], tirx.Min(step, count - 1), *at[axis + 1 :]])
        return tirx.Select(tirx.And(index(0) <= step, step < count), new, load(cache, at))

    return node.builder.compute("scatter", node.shape(), element)


@converter("OneHot")
def _one_hot(node: OnnxNode, *, axis: int = -1) -> Buffer:
    indices, values, depth = node.tensor(), node.tensor(2), int(node.array(1, "a depth").item())
    (axis,), shape = axes_within([axis], len(node.shape()) + 1), node.shape()
    require(depth > 0 and node.shape(2) == (2,), "it needs a positive depth and two values")

    def element(*at: Expr) -> Expr:
        hot = _from_the_front(load(indices, [*at[:axis], *at[axis + 1 :]]), depth)
        return tirx.Select(tirx.EQ(hot, at[axis]), load(values, [1]), load(values, [0]))

    return node.builder.compute("one_hot", (*shape[:axis], depth, *shape[axis:]), element)


@converter("ReverseSequence")
def _reverse_sequence(node: OnnxNode, *, batch_axis: int = 1, time_axis: int = 0) -> Buffer:
    x, lengths = node.tensor(), _indices(node)
    require({batch_axis, time_axis} == {0, 1}, "its batch and time must be its first two axes")

    def element(*at: Expr) -> Expr:
        length, step = load(lengths, [at[batch_axis]]), at[time_axis]
        source = tirx.Select(step < length, length - step - 1, step)
        return load(x, [*at[:time_axis], source, *at[time_axis + 1 :]])

    return node.builder.compute("reverse", node.shape(), element)


@converter("TopK")
def _top_k(
    node: OnnxNode, *, axis: int = -1, largest: int = 1, sorted: int = 1, k: int | None = None
) -> tuple[Buffer, Buffer]:
    """The result is always sorted, which is one of the orders that an unsorted one may have."""
    operator = TopK(node.integer(1, "a count", k), axis, bool(largest))
    values, indices = node.builder.add_with_results(operator, node.wide())
    return node.narrow(values), indices
