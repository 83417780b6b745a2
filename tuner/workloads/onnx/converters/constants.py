"""Operators whose results are known once the sizes are. They return arrays.

With ranges, a shape is a tensor of sizes, and what is as long as a range is a formula.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from search_spaces.sizes import is_ranged
from tuner.graph.errors import Unsupported, require
from tuner.graph.formulas import index, literal
from tuner.graph.integer.scales import Array
from tuner.graph.memory import require_bytes
from tuner.graph.shapes import Span
from tuner.workloads.onnx.node import OnnxNode, Value, computable_dtype
from tuner.workloads.onnx.table import converter

_ATTRIBUTE_TYPES = {"value_float": "float32", "value_int": "int64", "value_string": "object"}


def filled(shape: Sequence[int], value: Array) -> Array:
    require(all(extent >= 0 for extent in shape), f"{tuple(shape)} is not a shape")
    require_bytes("a constant", math.prod(shape) * value.itemsize, "for its elements")
    return np.full(shape, value.reshape(()), value.dtype)


@converter("Constant")
def _constant(node: OnnxNode, **attributes: Any) -> Array:
    require(len(attributes) == 1, "it must have one value")
    ((name, value),) = attributes.items()
    return np.asarray(value, _ATTRIBUTE_TYPES.get(name.removesuffix("s")))


@converter("Shape")
def _shape(node: OnnxNode, *, start: int = 0, end: int | None = None) -> Value:
    return _extents(node, node.shape()[start:end])


@converter("Size")
def _size(node: OnnxNode) -> Value:
    return _extents(node, math.prod(node.shape()))


def _extents(node: OnnxNode, values: Any) -> Value:
    is_fixed = not is_ranged(*np.array(values, object).flat)
    return np.array(values, "int64") if is_fixed else node.builder.sizes(values)


@converter("ConstantOfShape")
def _constant_of_shape(node: OnnxNode, *, value: Array | None = None) -> Value:
    shape, fill = node.integers(0, "a shape"), np.zeros(1, "float32") if value is None else value
    if is_ranged(*shape):
        return node.builder.compute("full", shape, lambda *at: literal(fill, str(fill.dtype)))
    return filled(shape, fill)


@converter("Range")
def _range(node: OnnxNode, *, stash_type: int = 1) -> Value:
    if "int" in node.dtype() and is_ranged(*(ends := [node.integer(i, "bounds") for i in (0, 1)])):
        span = Span.between(ends[0], ends[1], int(node.array(2, "a step").item()))
        return node.builder.compute(
            "range",
            [span.count],
            lambda i: (i * span.step + index(span.start)).astype(node.dtype()),
        )
    start, limit, delta = (node.array(i, "bounds").item() for i in range(3))
    require(delta != 0, "its step is zero")
    count = max(-int((start - limit) // delta), 0) if "int" in node.dtype() else 0
    if "float" in node.dtype():
        count = max(math.ceil((limit - start) / delta), 0)
    require_bytes("a Range", 8 * count, "for its elements")
    return (np.arange(count) * delta + start).astype(node.dtype())


@converter("EyeLike")
def _eye_like(node: OnnxNode, *, dtype: int | None = None, k: int = 0) -> Array:
    require(len(node.shape()) == 2, "its input is not a matrix")
    rows, columns = node.shape()
    return np.eye(rows, columns, k, node.dtype() if dtype is None else computable_dtype(dtype))


@converter("NonZero")
def _non_zero(node: OnnxNode) -> Array:
    if (data := node.known(0)) is None:
        raise Unsupported("whose shape depends on the values of an input")
    return np.argwhere(np.atleast_1d(data)).T.astype("int64", order="C")
