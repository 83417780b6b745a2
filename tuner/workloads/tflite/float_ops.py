"""The TFLite operators on float32 tensors."""

import math
import operator
from collections.abc import Callable

import numpy as np
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from tuner.graph import basics, layers
from tuner.graph.basics import clamped, pointwise, require
from tuner.graph.formulas import literal
from tuner.workloads.tflite.operation import ACTIVATION_BOUNDS, Converter, Operation


def _number(value: float) -> Expr:
    return literal(value, "float32")


def _activated(op: Operation, x: Buffer) -> Buffer:
    return basics.clamp(op.network, x, *op.bounds)


def _with_bias(op: Operation, x: Buffer) -> Buffer:
    if op.has(2):
        require(op.shape(2) == ir.shape_of(x)[-1:], "its bias does not suit its weights")
        x = pointwise(op.network, "bias", operator.add, x, op.tensor(2))
    return _activated(op, x)


def _convolution(op: Operation) -> Buffer:
    weights = op.filters(op.constant(1, "weights"))
    windows = op.windows(weights.shape[2:])
    groups = basics.check_convolution(op.tensor(0), weights.shape, windows)
    w = op.network.constant(weights)
    return _with_bias(op, layers.conv2d(op.network, op.tensor(0), w, windows, groups))


def _fully_connected(op: Operation) -> Buffer:
    rows, weights = op.rows(), op.network.transpose(op.tensor(1), (1, 0))
    return _with_bias(op, layers.matmul(op.network, rows, weights))


def _average_pool(op: Operation) -> Buffer:
    x, windows = op.tensor(0), op.windows()
    total = basics.pool(op.network, x, windows, "sum")
    counts = op.network.constant(basics.window_counts(x, windows).astype(np.float32))
    return _activated(op, pointwise(op.network, "mean", operator.truediv, total, counts))


def _sum_or_mean(op: Operation) -> Buffer:
    total = basics.reduce_axes(op.network, op.tensor(0), op.reduced_axes(), "sum")
    if op.info.name == "MEAN":
        count = _number(math.prod(op.shape(0)) // math.prod(ir.shape_of(total)))
        total = pointwise(op.network, "mean", lambda value: value / count, total)
    return op.without_reduced_axes(total)


def _softmax(op: Operation) -> Buffer:
    network, x, beta = op.network, op.tensor(0), _number(op.option("Beta"))
    top = basics.reduce_axes(network, x, [-1], "max")
    powers = pointwise(network, "exp", lambda v, m: tirx.exp((v - m) * beta), x, top)
    total = basics.reduce_axes(network, powers, [-1], "sum")
    return pointwise(network, "softmax", operator.truediv, powers, total)


def _gelu(op: Operation, x: Expr) -> Expr:
    if op.option("Approximate", False):
        curve = tirx.tanh((x + x * x * x * _number(0.044715)) * _number(math.sqrt(2 / math.pi)))
    else:
        curve = tirx.erf(x * _number(math.sqrt(0.5)))
    return x * _number(0.5) * (curve + _number(1))


def _elementwise(formula: Callable[..., Expr], count: int) -> Converter:
    """`formula` gets the operation, and an element of each of `count` inputs."""

    def convert(op: Operation) -> Buffer:
        tensors, name = map(op.tensor, range(count)), op.info.name.lower()
        return _activated(op, pointwise(op.network, name, lambda *x: formula(op, *x), *tensors))

    return convert


_UNARY: dict[str, Callable[[Operation, Expr], Expr]] = {
    "ABS": lambda op, x: tirx.abs(x),
    "EXP": lambda op, x: tirx.exp(x),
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
_BINARY: dict[str, Callable[[Operation, Expr, Expr], Expr]] = {
    "ADD": lambda op, a, b: a + b,
    "DIV": lambda op, a, b: a / b,
    "MUL": lambda op, a, b: a * b,
    "PRELU": lambda op, x, slope: tirx.Max(x, _number(0)) + tirx.Min(x, _number(0)) * slope,
    "SQUARED_DIFFERENCE": lambda op, a, b: (a - b) * (a - b),
    "SUB": lambda op, a, b: a - b,
}
CONVERTERS: dict[str, Converter] = {
    "AVERAGE_POOL_2D": _average_pool,
    "BATCH_MATMUL": lambda op: layers.matmul(op.network, *op.matrices()),
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _convolution,
    "FULLY_CONNECTED": _fully_connected,
    "MAX_POOL_2D": lambda op: _activated(
        op, basics.pool(op.network, op.tensor(0), op.windows(), "max")
    ),
    "MEAN": _sum_or_mean,
    "SOFTMAX": _softmax,
    "SUM": _sum_or_mean,
    **dict.fromkeys(ACTIVATION_BOUNDS.keys() - {"NONE"}, lambda op: _activated(op, op.tensor(0))),
    **{name: _elementwise(formula, 1) for name, formula in _UNARY.items()},
    **{name: _elementwise(formula, 2) for name, formula in _BINARY.items()},
}
