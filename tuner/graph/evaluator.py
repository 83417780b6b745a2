"""Evaluates TIR expressions in NumPy. Constant folding and the checker's reference build on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr, Var

Value = TypeVar("Value")


class NotEvaluable(Exception):
    """The error for a function that uses something which has no NumPy form here."""


class Evaluator(ABC, Generic[Value]):
    """A walk over an expression. A subclass says what a value is, such as a plain array."""

    def visit(self, expr: Expr, names: Mapping[Var, Value]) -> Value:
        if isinstance(expr, tirx.Var) and expr in names:
            return names[expr]
        if isinstance(expr, tirx.Let):
            return self.visit(expr.body, {**names, expr.var: self.visit(expr.value, names)})
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return self.literal(expr.value, ir.dtype_of(expr))
        name = operator_name(expr)
        if name not in FUNCTIONS and name not in ("TensorLoad", "Cast"):
            raise NotEvaluable(name)
        operands = [self.visit(operand, names) for operand in _operands_of(expr)]
        if name == "TensorLoad":
            return self.load(expr.source, operands, ir.dtype_of(expr))
        if name == "Cast":
            return self.cast(operands[0], ir.dtype_of(expr.value), ir.dtype_of(expr))
        return self.apply(name, operands, ir.dtype_of(expr))

    @abstractmethod
    def literal(self, number: float, dtype: str) -> Value: ...

    @abstractmethod
    def load(self, buffer: Buffer, indices: list[Value], dtype: str) -> Value: ...

    @abstractmethod
    def cast(self, operand: Value, source: str, dtype: str) -> Value: ...

    @abstractmethod
    def apply(self, name: str, operands: list[Value], dtype: str) -> Value:
        """`name` is a key of FUNCTIONS."""


def take(array: NDArray[Any], at: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Both arms of a condition are evaluated, and the one not taken may be out of range."""
    array = array if array.size else np.zeros([n or 1 for n in array.shape], array.dtype)
    inside = zip(at, array.shape, strict=True)
    return array[tuple(np.clip(index.astype(np.intp), 0, n - 1) for index, n in inside)]


def operator_name(expr: Expr) -> str:
    return ir.call_name(expr) or type(expr).__name__


def _operands_of(expr: Expr) -> list[Expr]:
    if isinstance(expr, tvm.ir.TensorLoad):
        return list(expr.indices)
    if isinstance(expr, tvm.ir.Call):
        return list(expr.args)
    if isinstance(expr, tirx.Select):
        return [expr.condition, expr.true_value, expr.false_value]
    if isinstance(expr, tirx.Cast):
        return [expr.value]
    return [getattr(expr, field) for field in "ab" if hasattr(expr, field)]


def _divide(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    return a / b if "float" in str(a.dtype) else (a - np.fmod(a, b)) // b


def _erf(x: NDArray[Any]) -> NDArray[Any]:
    from scipy.special import erf  # slow to import, and most tasks never need it

    return erf(np.asarray(x, np.float64))


#: The functions of a maths library, which two libraries may round differently.
LIBRARY_FUNCTIONS = (  # noqa: SIM905
    "exp exp2 log log2 log10 log1p sqrt hypot sin cos tan sinh cosh tanh "
    "asin acos atan atan2 asinh acosh atanh"
).split()
_EXACT_FUNCTIONS = "fabs floor ceil trunc copysign fmod isnan isinf isfinite".split()  # noqa: SIM905
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Mod": np.fmod,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "Min": np.minimum,
    "Max": np.maximum,
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "BitwiseNot": np.invert,
    "LShift": np.left_shift,
    "RShift": np.right_shift,
    "Select": np.where,
    "if_then_else": np.where,
    "likely": np.asarray,
    "popcount": lambda x: np.bitwise_count(x.astype(f"u{x.itemsize}")),
    "nearbyint": np.rint,
    "round": np.rint,
    "fma": lambda a, b, c: a * b + c,
    # np.power takes a square root for 0.5, which differs from C's pow at minus infinity.
    "pow": lambda x, y: np.float_power(x, y).astype(np.result_type(x, y)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "exp10": lambda x: 10.0**x,
    "erf": _erf,
    **{name: getattr(np, name) for name in (*LIBRARY_FUNCTIONS, *_EXACT_FUNCTIONS)},
}
