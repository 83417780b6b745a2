"""Values with a bound on a correct kernel's error, and how each operator moves that bound.

Floats are computed in float64. Integers keep their own type, so that they wrap as the kernel's do.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tuner.graph.evaluator import LIBRARY_FUNCTIONS, NotEvaluable

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class BoundedValue:
    """A value with a bound on a correct kernel's distance from it. None means exactly equal."""

    value: Array
    error: Array | None = None


def is_float(dtype: object) -> bool:
    return "float" in str(dtype)


@functools.cache
def numpy_type(dtype: str) -> np.dtype[Any]:
    """Raises NotEvaluable for vectors, handles and types narrower than a byte."""
    if dtype == "bfloat16":
        return np.dtype(ml_dtypes.bfloat16)
    widths = (8, 16, 32, 64)
    known = [f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in widths]
    if dtype == "float8" or dtype not in ("bool", *known):
        raise NotEvaluable(f"the type {dtype}")
    return np.dtype(dtype)


def widened(values: Any, dtype: str) -> Array:
    """Values of a TIR type in the type that stands for it here."""
    stored = numpy_type(dtype)
    return np.asarray(values).astype(np.float64 if is_float(dtype) else stored, copy=False)


def epsilon(dtype: str) -> float:
    return float(_limits(dtype).eps)


def propagate(function: Callable[..., Any], operands: list[BoundedValue]) -> BoundedValue:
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
    return BoundedValue(result, error if error is not None and error.any() else None)


def rounded(estimate: BoundedValue, dtype: str, ulps: float) -> BoundedValue:
    """Adds the error of holding the result in `dtype`, in which it may also overflow."""
    if not ulps or not is_float(dtype):
        return estimate
    limits = _limits(dtype)
    value, size = estimate.value, np.abs(estimate.value)
    error = (size * float(limits.eps) + float(limits.smallest_subnormal)) * ulps
    if not size.max(initial=0) <= float(limits.max):
        value = np.where(size > float(limits.max), np.copysign(np.inf, value), value)
        error = np.where(np.isfinite(value), error, 0)
    return BoundedValue(value, add_errors(estimate.error, error))


def undefined_where(estimate: BoundedValue, mask: Array) -> BoundedValue:
    """Accepts any value where the language leaves the result open."""
    if not mask.any():
        return estimate
    return BoundedValue(estimate.value, add_errors(estimate.error, np.where(mask, np.inf, 0)))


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


#: How far an implementation may be from the true result on floats. Other functions are exact.
ULPS = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Mod", "FloorDiv", "FloorMod", "fma"), 1),
    **dict.fromkeys((*LIBRARY_FUNCTIONS, "pow", "sigmoid", "erf"), 8),
    "Div": 2,
    "rsqrt": 4,
    "exp10": 16,
}
#: TVM may build these from terms near 1, so that their error does not shrink with the result.
ABSOLUTE_ERROR = frozenset({"tanh", "erf", "sinh", "asin", "acos", "asinh", "acosh", "atanh"})
