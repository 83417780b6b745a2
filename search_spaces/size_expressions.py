"""Between sizes and TVM's expressions, in which each range is a variable."""

import functools
import operator
import re
from collections.abc import Callable
from typing import Any

from tvm import tirx

from search_spaces.sizes import RangedSize, SizeRange, larger, smaller

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: smaller,
    tirx.Max: larger,
}


def size_of(expr: Any) -> int:
    """The size that an expression of numbers and ranges stands for. TypeError for any other."""
    if isinstance(expr, tirx.IntImm | int):
        return int(expr)
    if isinstance(expr, RangedSize):
        return expr
    if isinstance(expr, tirx.Cast):
        return size_of(expr.value)
    if type(expr) in _OPERATORS:
        return _OPERATORS[type(expr)](size_of(expr.a), size_of(expr.b))
    size = range_of(expr) if isinstance(expr, tirx.Var) else None
    return int(expr) if size is None else size


def size_expression(size: int, dtype: str = "int64") -> Any:
    if isinstance(size, RangedSize):
        return size.evaluated(lambda each: _variable(each).astype(dtype))
    return tirx.IntImm(dtype, size)


def range_of(var: Any) -> SizeRange | None:
    """The range that a variable stands for, if any."""
    found = re.fullmatch(r"(.+)\[(\d+)\.\.(\d+)\]", str(var.name), re.DOTALL)
    return SizeRange(found[1], int(found[2]), int(found[3])) if found else None


@functools.cache
def _variable(size: SizeRange) -> Any:
    # The bounds are in the name, so that a function carries them wherever it is sent.
    return tirx.Var(f"{size.name}[{size.low}..{size.high}]", "int64")
