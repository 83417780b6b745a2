"""The sizes that the user gives with `--dim`: numbers, ranges, and formulas of other sizes."""

import ast
import numbers
import operator
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from search_spaces.sizes import NeedsOneSize, SizeRange, bounds_of, is_ranged, ranges_in
from tuner.errors import InputError
from tuner.workloads.specs import LARGEST_SIZE, suggestion

#: A size, a range `(low, high)`, or text such as `1..512` or `past+seq`, for each name.
Dims: TypeAlias = Mapping[str, int | Sequence[int] | str]

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


class OpenSizes(InputError):
    """The error for symbolic sizes that were given no value. `names` are theirs."""

    names: Sequence[str] = ()


def sizes_of(dims: Dims) -> dict[str, int]:
    """Each value as a number or a ranged size. Raises InputError for one that is neither."""
    plain = {name: _size(name, value) for name, value in dims.items()}
    known = {name: size for name, size in plain.items() if size is not None}
    sizes = {}
    for name, value in dims.items():
        size = known[name] if name in known else size_of_formula(str(value), known)
        if size is None or not 0 <= bounds_of(size)[0] <= bounds_of(size)[1] <= LARGEST_SIZE:
            raise InputError(
                f"--dim {name}={value} is not a size; use a whole number from 0 to {LARGEST_SIZE}, "
                "a range such as 1..512, or a sum of other sizes such as past+seq"
            )
        sizes[name] = size
    return sizes


def spelled(name: str, size: int) -> str:
    """What follows `--dim`, in the one spelling that keys and messages use."""
    is_own = isinstance(size, SizeRange) and size.name == name
    return f"{name}={'..'.join(map(str, bounds_of(size))) if is_own else size}"


def size_of_formula(text: str, sizes: Mapping[str, int]) -> int | None:
    """The value of text such as `past + 2*seq`. None unless it is arithmetic on these sizes."""

    def value(node: Any) -> int:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        return node.value if type(getattr(node, "value", None)) is int else sizes[node.id]

    if text.strip() in sizes:
        return sizes[text.strip()]
    try:
        return value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, LookupError, AttributeError, ArithmeticError, NeedsOneSize):
        return None


def check_dims_match(where: str, symbols: Iterable[str], dims: Mapping[str, int]) -> None:
    """Checks the sizes that the user gave against the symbolic sizes that a workload has."""
    names = list(dict.fromkeys(symbols))
    # A size may also be given only for another's formula, as in height=32*tiles.
    parts = [size.name for size in ranges_in(dims[name] for name in names if name in dims)]
    for name in dims:
        if name not in (*names, *parts, *re.findall(r"[^\s()+*/-]+", " ".join(names))):
            fix = suggestion(name, names) if names else "its sizes are all fixed, so drop --dim"
            raise InputError(f"{where} has no symbolic size called {name!r}; {fix}")
    if unset := [name for name in names if name not in dims]:
        options = " ".join(f"--dim {shlex.quote(f'{name}=N')}" for name in unset)
        error = OpenSizes(f"{where} leaves the size of {' and '.join(unset)} open; add {options}")
        error.names = unset
        raise error


def _size(name: str, value: Any) -> int | None:
    if is_ranged(value):
        return value
    if isinstance(value, str):
        found = re.fullmatch(r"\s*([0-9]{1,30})\s*(?:\.\.\s*([0-9]{1,30})\s*)?", value)
        ends = [int(end) for end in found.groups() if end] if found else []
    else:
        ends = list(value) if isinstance(value, tuple | list) and len(value) == 2 else [value]
    if not ends or any(isinstance(n, bool) or not isinstance(n, numbers.Integral) for n in ends):
        return None
    low, high = int(ends[0]), int(ends[-1])
    if low > high:
        raise InputError(f"--dim {name}={low}..{high} is empty; write {name}={high}..{low}")
    return low if low == high else SizeRange(name, low, high)
