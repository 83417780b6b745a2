"""Elementwise operators of several tensors, which broadcast, and conversions between types."""

import functools
from collections.abc import Callable

import numpy as np
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from tuner.graph.errors import Unsupported, require
from tuner.workloads.onnx.converters.activations import choice, is_float, like, negated
from tuner.workloads.onnx.node import OnnxNode, computable_dtype, dtype_named
from tuner.workloads.onnx.table import converter


def _is_minus_one(b: Expr) -> Expr:
    return tirx.const(False) if "uint" in ir.dtype_of(b) else tirx.EQ(b, like(-1, b))


def _harmless(b: Expr) -> Expr:
    """A divisor that cannot trap, as 0 does, and -1 under the least integer."""
    return tirx.Select(tirx.any(tirx.EQ(b, like(0, b)), _is_minus_one(b)), like(1, b), b)


def _divide(a: Expr, b: Expr) -> Expr:
    """Integers round towards zero, and a division of one by zero gives zero."""
    if is_float(a):
        return tirx.Div(a, b)
    quotient = tirx.Select(_is_minus_one(b), negated(a), tirx.Div(a, _harmless(b)))
    return tirx.Select(tirx.EQ(b, like(0, b)), like(0, a), quotient)


# The names are those of the stages, and so of the tasks' labels.
_BINARY: dict[str, tuple[str, Callable[[Expr, Expr], Expr]]] = {
    "Add": ("add", tirx.Add),
    "Sub": ("subtract", tirx.Sub),
    "Mul": ("multiply", tirx.Mul),
    "Div": ("divide", _divide),
    "And": ("and", tirx.And),
    "Or": ("or", tirx.Or),
    "Xor": ("xor", tirx.NE),
    "BitwiseAnd": ("and", tirx.bitwise_and),
    "BitwiseOr": ("or", tirx.bitwise_or),
    "BitwiseXor": ("xor", tirx.bitwise_xor),
    "Equal": ("equal", tirx.EQ),
    "Less": ("less", tirx.LT),
    "LessOrEqual": ("less_equal", tirx.LE),
    "Greater": ("greater", lambda a, b: tirx.LT(b, a)),
    "GreaterOrEqual": ("greater_equal", lambda a, b: tirx.LE(b, a)),
}
_VARIADIC = {
    "Sum": ("add", tirx.Add),
    "Mean": ("add", tirx.Add),
    "Max": ("maximum", tirx.Max),
    "Min": ("minimum", tirx.Min),
}


def _alike(tensors: list[Buffer]) -> list[Buffer]:
    dtypes = sorted({ir.dtype_of(tensor) for tensor in tensors})
    require(len(dtypes) == 1, f"its inputs are {' and '.join(dtypes) or 'missing'}")
    return tensors


@converter(*_BINARY)
def _binary(node: OnnxNode, *, broadcast: int = 0, axis: int | None = None) -> Buffer:
    """Before opset 7, `axis` says where the second operand's axes start."""
    a, b = _alike([node.tensor(0), node.tensor(1)])
    if broadcast and axis is not None:
        trailing = len(node.shape()) - node.axis(axis) - len(node.shape(1))
        b = node.builder.reshape(b, (*node.shape(1), *[1] * trailing))
    return node.map(*_BINARY[node.op_type], a, b)


@converter(*_VARIADIC)
def _variadic(node: OnnxNode) -> Buffer:
    _alike(node.tensors())
    if len(node.inputs) == 1:
        return node.tensor()
    combine = functools.partial(node.map, *_VARIADIC[node.op_type])
    total = functools.reduce(combine, map(node.wide, range(len(node.inputs))))
    if node.op_type == "Mean":
        total = node.apply("Div", total, float(len(node.inputs)))
    return node.narrow(total)


@converter("Mod")
def _mod(node: OnnxNode, *, fmod: int = 0) -> Buffer:
    """The result has the sign of the dividend with `fmod`, and otherwise that of the divisor."""

    def formula(a: Expr, b: Expr) -> Expr:
        if not is_float(a):
            return (tirx.Mod if fmod or "uint" in ir.dtype_of(a) else tirx.FloorMod)(
                a, _harmless(b)
            )
        rest, zero = tirx.fmod(a, b), like(0, a)
        moved = tirx.Select(tirx.NE(rest < zero, b < zero), rest + b, rest)
        return rest if fmod else tirx.Select(tirx.EQ(rest, zero), tirx.copysign(zero, b), moved)

    return node.map("mod", formula, *_alike(node.tensors()))


@converter("BitShift")
def _bit_shift(node: OnnxNode, *, direction: str) -> Buffer:
    """A shift by a negative amount, or by the whole width, leaves only copies of the sign."""
    require(direction in ("LEFT", "RIGHT"), f"{direction!r} is not a direction")

    def formula(x: Expr, amount: Expr) -> Expr:
        last = like(8 * ir.bytes_per_element(ir.dtype_of(x)) - 1, x)
        within = amount & last
        is_signed_right = direction == "RIGHT" and "uint" not in ir.dtype_of(x)
        shifted = x << within if direction == "LEFT" else x >> within
        beyond = x >> last if is_signed_right else like(0, x)
        return tirx.Select(tirx.EQ(within, amount), shifted, beyond)

    return node.map("shift", formula, *_alike(node.tensors()))


@converter("Pow")
def _pow(node: OnnxNode) -> Buffer:
    """The result has the type of the base, whatever that of the exponent is."""

    def formula(base: Expr, exponent: Expr) -> Expr:
        real = base if is_float(base) else base.astype("float64")
        return tirx.power(real, exponent.astype(ir.dtype_of(real))).astype(ir.dtype_of(base))

    exponent = node.tensor(1)
    if (known := node.known(1)) is not None:  # as a bare literal, a square needs no call
        wide = "float64" if node.dtype() == "float64" or "int" in node.dtype() else "float32"
        exponent = node.builder.constant(known.astype(wide))
    return node.map("power", formula, node.tensor(), exponent)


@converter("Where")
def _where(node: OnnxNode) -> Buffer:
    require(node.dtype() == "bool", f"its condition is {node.dtype()}")
    return node.builder.elementwise(
        "where", choice, node.tensor(), *_alike(node.tensors()[1:]), as_relax=True
    )


@converter("Cast")
def _cast(node: OnnxNode, *, to: int, saturate: int = 1, round_mode: str = "up") -> Buffer:
    """The other attributes concern only the 8-bit floats, which no result may have."""
    return _converted(node, computable_dtype(to))


@converter("CastLike")
def _cast_like(node: OnnxNode, *, saturate: int = 1, round_mode: str = "up") -> Buffer:
    return _converted(node, ir.dtype_of(node.tensor(1)))


def _converted(node: OnnxNode, dtype: str) -> Buffer:
    value = node.value()
    if isinstance(value, np.ndarray) and value.dtype.kind == "V":  # one of the narrow types
        return node.builder.constant(value.astype(dtype))
    return node.builder.cast(node.tensor(), dtype)


@converter("BitCast")
def _bit_cast(node: OnnxNode, *, to: int) -> Buffer:
    source, dtype = node.dtype(), computable_dtype(to)
    is_same_width = np.dtype(source).itemsize == np.dtype(dtype).itemsize
    require(is_same_width, f"{source} and {dtype_named(to)} differ in width")
    if dtype == "bool":
        raise Unsupported("to bool")
    if "float" not in source + dtype:
        return node.builder.cast(node.tensor(), dtype)
    return node.builder.elementwise("bitcast", lambda x: tirx.reinterpret(dtype, x), node.tensor())
