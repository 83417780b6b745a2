"""The TFLite operators on float32 tensors."""

import math
from collections.abc import Callable
from typing import Literal

from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from tuner.graph.basics import clamped
from tuner.graph.errors import require
from tuner.graph.formulas import literal
from tuner.graph.operators.general import Clip
from tuner.graph.operators.products import BiasAdd, MatMul
from tuner.graph.operators.reductions import (
    Pooling,
    Reduce,
    Softmax,
)
from tuner.workloads.tflite.operation import ACTIVATION_BOUNDS, Converter, TfliteOperation


def _number(value: float) -> Expr:
    return literal(value, "float32")


def _activated(op: TfliteOperation, x: Buffer) -> Buffer:
    return op.builder.add(Clip(*op.bounds), x)


def with_bias(op: TfliteOperation, x: Buffer) -> Buffer:
    if op.has(2):
        require(op.shape(2) == ir.shape_of(x)[-1:], "its bias does not suit its weights")
        x = op.builder.add(BiasAdd(), x, op.tensor(2))
    return _activated(op, x)


def _convolution(op: TfliteOperation) -> Buffer:
    return with_bias(op, op.convolution())


def _fully_connected(op: TfliteOperation) -> Buffer:
    rows, weights = op.rows(), op.builder.transpose(op.tensor(1), (1, 0))
    return with_bias(op, op.builder.add(MatMul(), rows, weights))


def _pool(op: TfliteOperation) -> Buffer:
    kind: Literal["max", "mean"] = "max" if op.info.name == "MAX_POOL_2D" else "mean"
    return _activated(op, op.builder.add(Pooling(kind, op.windows()), op.tensor(0)))


def _sum_or_mean(op: TfliteOperation) -> Buffer:
    total = op.builder.add(Reduce("sum", op.reduced_axes()), op.tensor(0))
    if op.info.name == "MEAN":
        count = _number(math.prod(op.shape(0)) // math.prod(ir.shape_of(total)))
        total = op.builder.elementwise("mean", lambda value: value / count, total)
    return op.without_reduced_axes(total)


def _gelu(op: TfliteOperation, x: Expr) -> Expr:
    if op.option("Approximate", False):
        curve = tirx.tanh((x + x * x * x * _number(0.044715)) * _number(math.sqrt(2 / math.pi)))
    else:
        curve = tirx.erf(x * _number(math.sqrt(0.5)))
    return x * _number(0.5) * (curve + _number(1))


def _elementwise(formula: Callable[..., Expr], count: int) -> Converter:
    """`formula` gets the operation, and an element of each of `count` inputs."""

    def convert(op: TfliteOperation) -> Buffer:
        tensors, name = map(op.tensor, range(count)), op.info.name.lower()
        return _activated(op, op.builder.elementwise(name, lambda *x: formula(op, *x), *tensors))

    return convert


_UNARY: dict[str, Callable[[TfliteOperation, Expr], Expr]] = {
    "ABS": lambda op, x: tirx.abs(x),
    "CEIL": lambda op, x: tirx.ceil(x),
    "EXP": lambda op, x: tirx.exp(x),
    "FLOOR": lambda op, x: tirx.floor(x),
    "GELU": _gelu,
    "HARD_SWISH": lambda op, x: x * clamped(x + _number(3), 0, 6) * _number(1 / 6),
    "LEAKY_RELU": lambda op, x: tirx.Select(x > 0, x, x * _number(op.option("Alpha"))),
    "LOG": lambda op, x: tirx.log(x),
    "LOGISTIC": lambda op, x: tirx.sigmoid(x),
    "NEG": lambda op, x: -x,
    "RSQRT": lambda op, x: _number(1) / tirx.sqrt(x),
    "SQRT": lambda op, x: tirx.sqrt(x),
    "SQUARE": lambda op, x: x * x,
    "TANH": lambda op, x: tirx.tanh(x),
}
_BINARY: dict[str, Callable[[TfliteOperation, Expr, Expr], Expr]] = {
    "ADD": lambda op, a, b: a + b,
    "DIV": lambda op, a, b: a / b,
    "FLOOR_DIV": lambda op, a, b: tirx.floor(a / b),
    "MUL": lambda op, a, b: a * b,
    "PRELU": lambda op, x, slope: tirx.Max(x, _number(0)) + tirx.Min(x, _number(0)) * slope,
    "SQUARED_DIFFERENCE": lambda op, a, b: (a - b) * (a - b),
    "SUB": lambda op, a, b: a - b,
}
CONVERTERS: dict[str, Converter] = {
    "AVERAGE_POOL_2D": _pool,
    "BATCH_MATMUL": lambda op: op.builder.add(MatMul(), *op.matrices()),
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _convolution,
    "FULLY_CONNECTED": _fully_connected,
    "MAX_POOL_2D": _pool,
    "MEAN": _sum_or_mean,
    "SOFTMAX": lambda op: op.builder.add(Softmax(op.option("Beta")), op.tensor(0)),
    "SUM": _sum_or_mean,
    "TRANSPOSE_CONV": _convolution,
    **dict.fromkeys(ACTIVATION_BOUNDS.keys() - {"NONE"}, lambda op: _activated(op, op.tensor(0))),
    **{name: _elementwise(formula, 1) for name, formula in _UNARY.items()},
    **{name: _elementwise(formula, 2) for name, formula in _BINARY.items()},
}
