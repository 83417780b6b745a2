"""Operators whose results are known once the sizes are. They return arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tuner.graph.errors import Unsupported, require
from tuner.graph.integer.scales import Array
from tuner.graph.memory import require_bytes
from tuner.workloads.onnx.node import OnnxNode, computable_dtype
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
def _shape(node: OnnxNode, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(node.shape()[start:end], "int64")


@converter("Size")
def _size(node: OnnxNode) -> Array:
    return np.array(math.prod(node.shape()), "int64")


@converter("ConstantOfShape")
def _constant_of_shape(node: OnnxNode, *, value: Array | None = None) -> Array:
    return filled(node.integers(0, "a shape"), np.zeros(1, "float32") if value is None else value)


@converter("Range")
def _range(node: OnnxNode, *, stash_type: int = 1) -> Array:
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
