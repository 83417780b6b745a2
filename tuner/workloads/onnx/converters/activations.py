"""Functions of one element. Each formula's keyword parameters are its operator's attributes.

A formula is a part of its task's identity, so the common ones keep their order of operations.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from tuner.graph.errors import Unsupported, require
from tuner.graph.formulas import literal
from tuner.workloads.onnx.node import OnnxNode
from tuner.workloads.onnx.table import converter


def like(number: float, x: Expr) -> Expr:
    return literal(number, ir.dtype_of(x))


def is_float(x: Expr | Buffer) -> bool:
    return "float" in ir.dtype_of(x)


def choice(condition: Expr, chosen: Expr, other: Expr) -> Expr:
    """A Select, in the form that stored tasks have it in. The cast compiles to nothing."""
    return tirx.Select(literal(0, "int64") < condition.astype("int64"), chosen, other)


def negated(x: Expr) -> Expr:
    return x * like(-1, x) if is_float(x) else like(0, x) - x


def _abs(x: Expr) -> Expr:
    return tirx.abs(x) if is_float(x) else tirx.Select(x < like(0, x), negated(x), x)


def _sign(x: Expr) -> Expr:
    below = x if "uint" in ir.dtype_of(x) else tirx.Select(x < like(0, x), like(-1, x), x)
    return tirx.Select(like(0, x) < x, like(1, x), below)


def _expm1(x: Expr) -> Expr:
    """Near zero, subtracting 1 from `exp` would lose the digits that this form keeps."""
    power, one = tirx.exp(x), like(1, x)
    return tirx.Select(tirx.abs(x) < one, tirx.tanh(x * like(0.5, x)) * (power + one), power - one)


def _is_inf(x: Expr, *, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    ends = [math.inf] * bool(detect_positive) + [-math.inf] * bool(detect_negative)
    tests = [tirx.EQ(x, like(end, x)) for end in ends]
    return functools.reduce(tirx.Or, tests) if tests else x < like(-math.inf, x)


def _relu(x: Expr) -> Expr:
    return tirx.Max(x, like(0, x))


def _leaky_relu(x: Expr, *, alpha: float = 0.01) -> Expr:
    return tirx.Select(like(0, x) < x, x, x * like(alpha, x))


def _thresholded_relu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return tirx.Select(like(alpha, x) < x, x, like(0, x))


def _elu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return _relu(like(1, x) - tirx.exp(x)) * like(-alpha, x) + _relu(x)


def _selu(x: Expr, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Expr:
    return _elu(x, alpha=alpha) * like(gamma, x)


def _celu(x: Expr, *, alpha: float = 1.0) -> Expr:
    below = (tirx.exp(x / like(alpha, x)) - like(1, x)) * like(alpha, x)
    return tirx.Select(x < like(0, x), below, x)


def _hard_sigmoid(x: Expr, *, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return _clipped(x * like(alpha, x) + like(beta, x), 1)


def _clipped(x: Expr, high: float) -> Expr:
    return tirx.Max(tirx.Min(x, like(high, x)), like(0, x))


def _softplus(x: Expr) -> Expr:
    return _relu(x) + tirx.log1p(tirx.exp(negated(tirx.abs(x))))


def _shrink(x: Expr, *, bias: float = 0.0, lambd: float = 0.5) -> Expr:
    real = x if is_float(x) else x.astype("float64")
    above = tirx.Select(like(lambd, real) < real, real - like(bias, real), like(0, real))
    shrunk = tirx.Select(real < like(-lambd, real), real + like(bias, real), above)
    return shrunk.astype(ir.dtype_of(x))


def gelu(x: Expr, *, approximate: str = "none") -> Expr:
    half, one = like(0.5, x), like(1, x)
    if approximate == "none":
        return x * (tirx.erf(x * like(0.5**0.5, x)) * half + half)
    require(approximate == "tanh", f"{approximate!r} is not an approximation")
    inner = x * like(math.sqrt(2 / math.pi), x) * (x * like(0.044715, x) * x + one)
    return x * half * (tirx.tanh(inner) + one)


def _swish(x: Expr, *, alpha: float = 1.0) -> Expr:
    return x * tirx.sigmoid(x * like(alpha, x))


def _of_floats(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    def formula(x: Expr) -> Expr:
        if not is_float(x):
            raise Unsupported(f"on {ir.dtype_of(x)}")
        return function(x)

    return formula


_LIBRARY = (
    "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Log1p Sigmoid Sin Sinh Sqrt Tan Tanh"
)
#: The formulas by operator. Recurrent layers name their activations the same way.
FORMULAS: dict[str, Callable[..., Expr]] = {
    **{name: _of_floats(getattr(tirx, name.lower())) for name in _LIBRARY.split()},
    "Abs": _abs,
    "BitwiseNot": lambda x: ~x,
    "Ceil": lambda x: tirx.ceil(x),
    "Celu": _celu,
    "Elu": _elu,
    "Expm1": _expm1,
    "Floor": lambda x: tirx.floor(x),
    "Gelu": gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * (_clipped(x + like(3, x), 6) / like(6, x)),
    "IsInf": _is_inf,
    "IsNaN": lambda x: tirx.isnan(x),
    "LeakyRelu": _leaky_relu,
    "Mish": lambda x: x * tirx.tanh(_softplus(x)),
    "Neg": negated,
    "Not": lambda x: tirx.Not(x),
    "Reciprocal": lambda x: like(1, x) / x,
    "Relu": _relu,
    "Round": lambda x: tirx.nearbyint(x),
    "Selu": _selu,
    "Shrink": _shrink,
    "Sign": _sign,
    "Softplus": _softplus,
    "Softsign": lambda x: x / (tirx.abs(x) + like(1, x)),
    "Swish": _swish,
    "ThresholdedRelu": _thresholded_relu,
}


def _enter(operator: str, formula: Callable[..., Expr]) -> None:
    @converter(operator)
    @functools.wraps(formula)  # for its signature, which names the attributes
    def convert(node: OnnxNode, **attributes: Any) -> Buffer:
        return node.map(operator.lower(), functools.partial(formula, **attributes), node.tensor())


for _operator, _formula in FORMULAS.items():
    _enter(_operator, _formula)


@converter("HardSigmoid")
def _hard_sigmoid_in_steps(node: OnnxNode, *, alpha: float = 0.2, beta: float = 0.5) -> Buffer:
    """As operators of their own, the scale and the shift fold into a convolution before them."""
    line = node.apply("Add", node.apply("Mul", node.wide(), alpha), beta)
    return node.narrow(node.map("clip", lambda x: _clipped(x, 1), line))


@converter("GeGLU")
def _geglu(node: OnnxNode, *, approximate: str = "none") -> Buffer:
    """ONNX asks for the digits of the gate's negative tail, which `1 + erf` loses in float32."""

    def formula(x: Expr, other: Expr) -> Expr:
        if approximate == "tanh":
            cubic = x * (x * x * like(0.044715, x) + like(1, x))
            return x * tirx.sigmoid(cubic * like(math.sqrt(8 / math.pi), x)) * other
        return gelu(x.astype("float64"), approximate=approximate).astype(ir.dtype_of(x)) * other

    return node.map("geglu", formula, node.tensor(), node.tensor(1))


@converter("PRelu")
def _prelu(node: OnnxNode) -> Buffer:
    def formula(x: Expr, slope: Expr) -> Expr:
        return tirx.Select(like(0, x) < x, x, x * slope)

    slope, rank = node.tensor(1), len(node.shape())
    if node.opset < 7 and len(node.shape(1)) == 1 and rank > 2:  # it had one for each channel
        slope = node.builder.reshape(slope, (-1, *[1] * (rank - 2)))
    return node.map("prelu", formula, node.tensor(), slope)


@converter("Clip")
def _clip(node: OnnxNode, *, min: float = -math.inf, max: float = math.inf) -> Buffer:
    """A bound that is NaN is no bound."""
    x = node.tensor()
    for position, end, choose in ((1, min, tirx.Max), (2, max, tirx.Min)):
        if node.has(position) or math.isfinite(end):
            bound = node.value(position) if node.has(position) else np.asarray(end, node.dtype())
            single = node.builder.reshape(node.reader.tensor_of(bound), ())
            known = node.builder.data_of(single)
            is_number = known is not None and not np.isnan(known)
            x = node.map(
                "clip", choose if is_number else functools.partial(_bounded, choose), x, single
            )
    return x


def _bounded(choose: Callable[[Expr, Expr], Expr], x: Expr, bound: Expr) -> Expr:
    return tirx.Select(tirx.isnan(bound), x, choose(x, bound)) if is_float(x) else choose(x, bound)
