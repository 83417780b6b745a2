"""The types of an operator graph's values, and the rules that shapes must follow."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from search_spaces.ir import Expr
from search_spaces.sizes import bounds_of, is_ranged, larger, smaller
from tuner.graph.errors import Malformed, require

#: A number, or a `search_spaces.sizes.RangedSize`, which computes like one.
Extent: TypeAlias = int
Shape: TypeAlias = tuple[Extent, ...]
HALF_FLOATS = ("float16", "bfloat16")


@dataclass(frozen=True)
class ValueType:
    """The shape and the element type of a value."""

    shape: Shape
    dtype: str


@dataclass(frozen=True)
class Span:
    """Evenly spaced indices along an axis: a `range` whose start and length may be ranged sizes."""

    start: Extent
    count: Extent
    step: int = 1

    @classmethod
    def between(cls, start: Extent, stop: Extent, step: int = 1) -> "Span":
        return cls(start, larger(-((start - stop) // step), 0), step)

    @classmethod
    def of(cls, indices: "range | Span") -> "Span":
        return (
            indices if isinstance(indices, Span) else cls(indices.start, len(indices), indices.step)
        )

    @classmethod
    def sliced(cls, extent: Extent, start: int | None, stop: int | None, step: int = 1) -> "Span":
        """The indices that Python's `[start:stop:step]` takes from an axis."""
        first, last = (0, extent) if step > 0 else (extent - 1, -1)
        least, most = (first, last) if step > 0 else (last, first)

        def within(bound: int | None, default: int) -> int:
            if bound is None:
                return default
            return smaller(larger(bound + extent if bound < 0 else bound, least), most)

        return cls.between(within(start, first), within(stop, last), step)

    def lies_in(self, extent: Extent) -> bool:
        last = self.start + (self.count - 1) * self.step
        first, last = (self.start, last) if self.step > 0 else (last, self.start)
        return self.count != 0 and first >= 0 and last < extent


def fixed(extents: Iterable[Extent]) -> tuple[int, ...]:
    """The extents as numbers, for an operator that cannot take a range. Raises Unsupported."""
    return tuple(map(int, extents))


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's rule. A range matches only itself and 1."""
    result: list[Extent] = []
    for extents in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = set(extents) - {1} or {1}
        if others:
            raise Malformed(f"the shapes {' and '.join(map(str, shapes))} do not match")
        result.insert(0, first)
    return tuple(result)


def sum_dtype(dtype: str) -> str:
    """Sums of narrower integers are int32, and those of halves are float32."""
    if dtype in HALF_FLOATS:
        return "float32"
    return "int32" if dtype in ("int8", "uint8", "int16") else dtype


def axes_within(axes: Sequence[int], rank: int) -> list[int]:
    require(all(-rank <= axis < rank for axis in axes), f"axes {list(axes)} exceed the rank {rank}")
    return [int(axis) % rank for axis in axes]


def check_product(left: Sequence[Extent], right: Sequence[Extent]) -> None:
    batches = zip(left[-3::-1], right[-3::-1], strict=False)
    fits = min(len(left), len(right)) > 1 and left[-1] == right[-2]
    fits = fits and all(m == n or 1 in (m, n) for m, n in batches)
    require(fits, f"the shapes {tuple(left)} and {tuple(right)} cannot be multiplied")


@dataclass(frozen=True)
class Window:
    """A window that slides along one axis, with the padding `before` and `after` that axis."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    def positions(self, extent: int) -> int:
        reach = (self.taps - 1) * self.dilation + 1
        return (self.before + extent + self.after - reach) // self.stride + 1

    def at(self, position: Expr, tap: Expr) -> Expr:
        """An index into the padded input."""
        return position * self.stride + tap * self.dilation


def window_positions(shape: Shape, windows: Sequence[Window]) -> list[int]:
    """The spatial extents of what the windows make of an image whose channels come last."""
    require(len(shape) == len(windows) + 2, f"its input {shape} is not an image")
    for window in windows:
        is_valid = min(window.taps, window.stride, window.dilation) > 0
        require(is_valid and min(window.before, window.after) >= 0, "its window is not valid")
    sizes = [window.positions(n) for window, n in zip(windows, shape[1:-1], strict=True)]
    is_filled = all(bounds_of(size)[0] > 0 for size in sizes)
    require(is_filled, f"its input {shape} is smaller than its window")
    return sizes


def window_counts(shape: Shape, windows: Sequence[Window]) -> NDArray[np.int64]:
    """How many pixels of an image each window holds: one number, if all hold the same."""
    counts, sizes = [], window_positions(shape, windows)
    if is_ranged(*shape[1:-1]) and not any(w.before or w.after for w in windows):
        return np.array([math.prod(w.taps for w in windows)])
    for w, extent, size in zip(windows, fixed(shape[1:-1]), sizes, strict=True):
        start = np.arange(size) * w.stride - w.before
        first, stop = -(start // w.dilation), -((start - extent) // w.dilation)
        counts.append(np.minimum(stop, w.taps) - np.maximum(first, 0))
    require(min(map(min, counts)) > 0, "a window holds nothing but padding")
    table = functools.reduce(np.multiply.outer, counts)[..., None]
    first = table[(0,) * len(windows)]
    return first if (table == first).all() else table
