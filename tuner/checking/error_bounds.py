"""TIR's operators on NumPy arrays, each result with a bound on a correct kernel's error.

Floats are computed in float64. Integers keep their own type, so that they wrap as the kernel's do.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


class Unsupported(Exception):
    """The function uses something that has no NumPy form here."""


@dataclass(frozen=True)
class Estimate:
    """A correct kernel's value is within `error` of `value`. None means exactly equal."""

    value: Array
    error: Array | None = None


@dataclass(frozen=True)
class Operator:
    """`ulps` is how far an implementation may be from the true result on floats."""

    function: Callable[..., Any]
    ulps: float = 0


def is_float(dtype: object) -> bool:
    return "float" in str(dtype)


def numpy_type(dtype: str) -> np.dtype[Any]:
    """Raises Unsupported for vectors, handles and types narrower than a byte."""
    if dtype == "bfloat16":
        return np.dtype(ml_dtypes.bfloat16)
    widths = (8, 16, 32, 64)
    known = [f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in widths]
    if dtype == "float8" or dtype not in ("bool", *known):
        raise Unsupported(f"the type {dtype}")
    return np.dtype(dtype)


def widened(values: Any, dtype: str) -> Array:
    """Values of a TIR type in the type that stands for it here."""
    return np.asarray(values).astype(np.float64 if is_float(dtype) else dtype, copy=False)


def epsilon(dtype: str) -> float:
    return float(_limits(dtype).eps)


def propagate(function: Callable[..., Any], operands: list[Estimate]) -> Estimate:
    """Moves each inexact operand to both ends of its range, to see how far the result moves.

    That also covers steps: a comparison or a rounding whose operand is within its error of the
    threshold may go either way, and no other may.
    """
    values = [operand.value for operand in operands]
    result = np.asarray(function(*values))
    error = None
    for i, operand in enumerate(operands):
        if operand.error is not None:
            low, high = (
                distance(function(*values[:i], end, *values[i + 1 :]), result)
                for end in _ends(operand.value, operand.error)
            )
            moved = np.maximum(low, high)
            if operand.error.max() == np.inf:
                moved = np.where(np.isinf(operand.error), np.inf, moved)
            error = add_errors(error, moved)
    return Estimate(result, error if error is not None and error.any() else None)


def rounded(estimate: Estimate, dtype: str, ulps: float) -> Estimate:
    """Adds the error of holding the result in `dtype`, in which it may also overflow."""
    if not ulps or not is_float(dtype):
        return estimate
    limits = _limits(dtype)
    value, size = estimate.value, np.abs(estimate.value)
    error = (size * float(limits.eps) + float(limits.smallest_subnormal)) * ulps
    if not size.max(initial=0) <= float(limits.max):
        value = np.where(size > float(limits.max), np.copysign(np.inf, value), value)
        error = np.where(np.isfinite(value), error, 0)
    return Estimate(value, add_errors(estimate.error, error))


def undefined_where(estimate: Estimate, mask: Array) -> Estimate:
    """Accepts any value where the language leaves the result open."""
    if not mask.any():
        return estimate
    return Estimate(estimate.value, add_errors(estimate.error, np.where(mask, np.inf, 0)))


def add_errors(known: Array | None, more: Array) -> Array:
    return more if known is None else known + more


def distance(a: Array, b: Array) -> Array:
    """0 between two NaNs or like infinities, and infinite from either of those to a number."""
    gap = np.abs(np.subtract(a, b, dtype=np.float64))
    if np.isnan(gap).any():
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        return np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))
    return gap


def _limits(dtype: str) -> Any:
    return ml_dtypes.finfo(numpy_type(dtype))  # type: ignore[no-untyped-call]


def _ends(value: Array, error: Array) -> list[Array]:
    if value.dtype == bool:
        return [value & (error == 0), value | (error > 0)]
    if is_float(value.dtype):
        return [value - error, value + error]
    steps = np.ceil(error).astype(value.dtype)
    return [value - steps, value + steps]


def _divide(a: Array, b: Array) -> Array:
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


OPERATORS: dict[str, Operator] = {
    "Add": Operator(np.add, 1),
    "Sub": Operator(np.subtract, 1),
    "Mul": Operator(np.multiply, 1),
    "Div": Operator(_divide, 2),
    "Mod": Operator(np.fmod, 1),
    "FloorDiv": Operator(np.floor_divide, 1),
    "FloorMod": Operator(np.mod, 1),
    "Min": Operator(np.minimum),
    "Max": Operator(np.maximum),
    "EQ": Operator(np.equal),
    "NE": Operator(np.not_equal),
    "LT": Operator(np.less),
    "LE": Operator(np.less_equal),
    "GT": Operator(np.greater),
    "GE": Operator(np.greater_equal),
    "And": Operator(np.logical_and),
    "Or": Operator(np.logical_or),
    "Not": Operator(np.logical_not),
    "BitwiseAnd": Operator(np.bitwise_and),
    "BitwiseOr": Operator(np.bitwise_or),
    "BitwiseXor": Operator(np.bitwise_xor),
    "BitwiseNot": Operator(np.invert),
    "LShift": Operator(np.left_shift),
    "RShift": Operator(np.right_shift),
    "Select": Operator(np.where),
    "if_then_else": Operator(np.where),
    "likely": Operator(np.asarray),
    "popcount": Operator(lambda x: np.bitwise_count(x.astype(f"u{x.itemsize}"))),
    "nearbyint": Operator(np.rint),
    "round": Operator(np.rint),
    "fma": Operator(lambda a, b, c: a * b + c, 1),
    "pow": Operator(np.power, 8),
    "rsqrt": Operator(lambda x: 1 / np.sqrt(x), 4),
    "sigmoid": Operator(lambda x: 1 / (1 + np.exp(-x)), 8),
    "exp10": Operator(lambda x: 10.0**x, 16),
    "erf": Operator(np.vectorize(math.erf, otypes=[np.float64]), 8),
}
OPERATORS |= {
    name: Operator(getattr(np, name))
    for name in "fabs floor ceil trunc copysign fmod isnan isinf isfinite".split()  # noqa: SIM905
}
OPERATORS |= {
    name: Operator(getattr(np, name), 8)
    for name in (  # noqa: SIM905
        "exp exp2 log log2 log10 log1p sqrt hypot sin cos tan sinh cosh tanh "
        "asin acos atan atan2 asinh acosh atanh"
    ).split()
}
#: TVM may build these from terms near 1, so that their error does not shrink with the result.
ABSOLUTE_ERROR = frozenset({"tanh", "erf", "sinh", "asin", "acos", "asinh", "acosh", "atanh"})
