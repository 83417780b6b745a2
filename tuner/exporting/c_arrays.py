"""A graph's inputs and outputs as exported C names, types and tests them, for any target."""

import keyword
import math
import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from search_spaces import ir
from search_spaces.accelerator.c_expressions import c_type
from search_spaces.accelerator.fields import why_not_c_name
from search_spaces.errors import Rejected
from search_spaces.sizes import SizeRange, ranges_in, size_at
from tuner.checking.error_bounds import Array, epsilon
from tuner.exporting.call_plan import size_of
from tuner.graph.task_graph import Graph, Tensor

DEFAULT_NAME = "kernel"
WARNINGS = ("-std=c99", "-Wall", "-Wextra", "-pedantic")
_OTHER_PARAMETERS = ("context", "packed", "threads")
#: A self-test allows floats this many rounding steps of the largest result, for other orders.
_FLOAT_STEPS = 1024
_LARGEST_TOLERANCE = 0.05
#: Words of C++, and macros of the C library, that a header's user may have in effect.
_OTHER_WORDS = """
alignas alignof and and_eq assert bitand bitor catch class co_await co_return co_yield compl complex
concept const_cast consteval constexpr constinit decltype delete dynamic_cast errno explicit export
friend imaginary mutable namespace new noexcept noreturn not not_eq nullptr operator or or_eq
private protected public reinterpret_cast requires static_assert static_cast template this
thread_local throw try typeid typename using virtual xor xor_eq
"""


@dataclass(frozen=True)
class CArray:
    """An array of the exported function. A `constant` goes to NAME_pack."""

    name: str
    type: str
    shape: tuple[int, ...]
    size: int
    dtype: str
    constant: bool = False

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def remark(self) -> str:
        """What its C type leaves unsaid."""
        is_bits = self.type.startswith("uint") and not self.dtype.startswith("uint")
        return ", ".join([*[self.dtype] * is_bits, *["constant"] * self.constant])


def c_arrays(graph: Graph, taken: Collection[str] = ()) -> tuple[list[CArray], list[CArray]]:
    """The inputs and the outputs. None gets a name that is `taken`."""
    names = {"packed", *taken}

    def array(tensor: Tensor) -> CArray:
        name = c_identifier(tensor.name, names)
        names.add(name)
        dtype, is_constant = tensor.dtype, tensor in graph.bindable
        return CArray(name, _element_type(dtype), tensor.shape, size_of(tensor), dtype, is_constant)

    return [array(each) for each in graph.inputs], [array(each) for each in graph.outputs]


def c_identifier(text: str, taken: Collection[str]) -> str:
    """A name like `text`, in lower case so that it is no macro's."""
    name = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")[:40]
    if why_not_name(name):
        name = f"array_{name}_"
    while name in taken:
        name += "_"
    return name


def size_name(size: SizeRange) -> str:
    """What a range is called in C, and as a keyword argument in Python."""
    return c_identifier(size.name, (*_OTHER_PARAMETERS, *keyword.kwlist))


def size_formula(size: int, pattern: str = "{}") -> str:
    """A size as text, with each range's name in C put into `pattern`."""
    names = {n.name: SizeRange(pattern.format(size_name(n)), *n.bounds) for n in ranges_in([size])}
    return str(size_at(size, names))


def why_not_name(name: str) -> str | None:
    """Why a header for C and C++ cannot declare this name, or None if it can."""
    if name in _OTHER_WORDS.split():
        return "is a name that C or C++ uses; choose another"
    return why_not_c_name(name)


def for_comment(text: str) -> str:
    """Only characters that can neither end a comment nor begin a trigraph."""
    return re.sub(r"[^A-Za-z0-9 .,:;=+>()\[\]_-]", " ", text)


def little_endian(array: Array) -> bytes:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).tobytes()


def tolerance(wanted: Array) -> float | None:
    """How far a self-test lets a result be from this one. None if it must be equal."""
    if "float" not in wanted.dtype.name:
        return None
    values = wanted.astype(np.float64)
    largest = float(np.abs(values[np.isfinite(values)]).max(initial=0))
    return largest * min(epsilon(str(wanted.dtype)) * _FLOAT_STEPS, _LARGEST_TOLERANCE)


def _element_type(dtype: str) -> str:
    """A type that C lacks, such as float16, is passed as its bits."""
    try:
        return c_type(dtype)
    except Rejected:
        return f"uint{8 * ir.bytes_per_element(dtype)}_t"
