"""Which loops an instruction takes, and how each array must lie for it to do so.

For a gemm on a convolution, with `c` and `k` cut into tiles if the instruction has no strides:

    a[n, y, phase, x, c]    b[k / 16, c / 16, r, s, c % 16, k % 16]    out[n, y, x, k]

With a stride, `phase` is the remainder of the pixel's column, so that a tile's rows are neighbours.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from search_spaces import ir
from search_spaces.errors import NotApplicable
from search_spaces.variants.v1.tile_problem import Index, TileLoop, TileProblem


@dataclass(frozen=True)
class InstructionForm:
    """The facts of an instruction that decide a layout.

    The operands in `dense` are laid out tile by tile.
    """

    kind: str
    shape: Sequence[int]
    transposed_b: bool
    dense: Sequence[str]


@dataclass(frozen=True, eq=False)
class BufferDim:
    """A dimension of a buffer: all of an index, or one of two parts into which `size` cuts it."""

    index: Index
    part: Literal["whole", "outer", "inner", "phase", "along"] = "whole"
    size: int = 1

    @cached_property
    def unit(self) -> int:
        """The elements of the array in one step, since those that no loop reaches are left out."""
        return math.gcd(*self.index.steps.values()) or 1

    @property
    def step(self) -> int:
        """How far one step moves along the array's own dimension."""
        return self.unit * (self.size if self.part in ("outer", "along") else 1)

    def extent(self, extents: Mapping[TileLoop, int]) -> int:
        last = sum(step * (extents[loop] - 1) for loop, step in self.index.steps.items())
        last //= self.unit
        if self.part in ("outer", "along"):
            return last // self.size + 1
        return last + 1 if self.part == "whole" else self.size


@dataclass(frozen=True, eq=False)
class TileLayout:
    """The layout of a problem's three arrays for one instruction.

    `taken` are the loops that the instruction runs, in the order of its shape.
    """

    problem: TileProblem
    taken: tuple[TileLoop, ...]
    tiles: Mapping[TileLoop, int]
    dims: Mapping[str, Sequence[BufferDim]]

    def shape(self, array: str, extents: Mapping[TileLoop, int]) -> list[int]:
        return [dim.extent(extents) for dim in self.dims[array]]

    @cached_property
    def unsplit(self) -> set[TileLoop]:
        """The window that a phase depends on, which no block may cut."""
        phases = [dim for dim in self.dims["a"] if dim.part == "phase"]
        return {loop for dim in phases for loop in dim.index.steps} - set(self.taken)

    @cached_property
    def strides(self) -> Mapping[str, list[int]]:
        """For each dimension of each buffer, the elements that a step skips in the array."""
        found = {}
        for name, access in self.problem.arrays.items():
            shape = ir.shape_of(access.buffer)
            found[name] = [
                dim.step * math.prod(shape[dim.index.dims[-1] + 1 :]) if dim.index.dims else 1
                for dim in self.dims[name]
            ]
        return found


def lay_out(problem: TileProblem, form: InstructionForm) -> TileLayout:
    """The layout that the instruction needs.

    Raises NotApplicable, naming the dimension or stride that the instruction cannot take.
    """
    problem, taken = _taken_loops(problem, form)
    tiles = dict.fromkeys(problem.loops, 1) | dict(zip(taken, form.shape, strict=True))
    trailing = {"out": taken, "a": taken, "b": taken}
    if form.kind == "gemm":
        rows, columns, depth = taken
        b = (columns, depth) if form.transposed_b else (depth, columns)
        trailing = {"out": (rows, columns), "a": (rows, depth), "b": b}
    elif form.kind == "dot":
        trailing["out"] = ()
    dims = {}
    for name, access in problem.arrays.items():
        last = [index for loop in trailing[name] if (index := access.index_of(loop))]
        others = [BufferDim(index) for index in access.indices if index.steps and index not in last]
        if form.kind == "dot":
            dims[name] = [*others, *map(BufferDim, last)]
        else:
            dims[name] = _matrix_dims(others, last, trailing[name], tiles, name in form.dense)
    return TileLayout(problem, taken, tiles, dims)


def _matrix_dims(
    others: list[BufferDim],
    last: list[Index],
    loops: Sequence[TileLoop],
    tiles: Mapping[TileLoop, int],
    dense: bool,
) -> list[BufferDim]:
    (rows, columns), (height, width) = last, (tiles[loop] for loop in loops)
    row_dims = [BufferDim(rows)]
    stride = rows.steps[loops[0]] // row_dims[0].unit
    if stride > 1 and height > 1:
        row_dims = [BufferDim(rows, "phase", stride), BufferDim(rows, "along", stride)]
    if not dense:
        return [*others, *row_dims, BufferDim(columns)]
    return [
        BufferDim(columns, "outer", width),
        *others,
        *row_dims,
        BufferDim(columns, "inner", width),
    ]


def _taken_loops(
    problem: TileProblem, form: InstructionForm
) -> tuple[TileProblem, tuple[TileLoop, ...]]:
    if form.kind == "elementwise":
        while len(problem.loops) < 2:
            problem, _ = problem.with_loop(("out", "a", "b"))
        first, second = problem.loops[-2:]
        return problem, (first, second) if second.axes else (second, first)
    a = problem.arrays["a"]
    sums = problem.used_by("a", "b")
    if len(sums) < sum(loop.reduces for loop in problem.loops):
        raise NotApplicable("it sums over a dimension that only one factor has")
    depths = [loop for loop in sums if a.is_alone(loop)]
    if form.kind == "dot":
        return _dot_loops(problem, form, sums, depths)
    rows, columns = problem.used_by("out", "a"), problem.used_by("out", "b")
    if not depths and not columns and sums:
        raise NotApplicable(
            "it has no dimension of channels to sum over or to share an input between, "
            "as in a depthwise convolution"
        )
    taken = []
    for found, users in (
        (rows[-1:], ("out", "a")),
        (columns, ("out", "b")),
        (depths, ("a", "b")),
    ):
        if not found:
            problem, loop = problem.with_loop(users)
        taken.append(max(found, key=lambda each: each.extent) if found else loop)
    return problem, tuple(taken)


def _dot_loops(
    problem: TileProblem, form: InstructionForm, sums: list[TileLoop], depths: list[TileLoop]
) -> tuple[TileProblem, tuple[TileLoop, ...]]:
    wanted = [size for size in form.shape[1:] if size > 1]
    if depths:
        depth = max(depths, key=lambda loop: loop.extent)
    else:
        problem, depth = problem.with_loop(("a", "b"))
    window = [loop for loop in sums if loop is not depth] if wanted else []
    if (extents := [loop.extent for loop in window]) != wanted:
        found, right = ("x".join(map(str, each)) or "1" for each in (extents, wanted))
        raise NotApplicable(f"the dimensions of its window are {found}, not {right}")
    indices = [index for loop in window if (index := problem.arrays["a"].index_of(loop))]
    for loop, index in zip(window, indices, strict=True):
        if (stride := index.steps[loop] // BufferDim(index).unit) > 1 or indices.count(index) > 1:
            raise NotApplicable(f"its window's taps lie at a stride of {stride}, not side by side")
    taken = [depth]
    for size in form.shape[1:]:
        if size == 1:
            problem, loop = problem.with_loop(("a", "b"))
        taken.append(window.pop(0) if size > 1 else loop)
    if not any(not loop.reduces for loop in problem.loops):
        problem, _ = problem.with_loop(("out", "a"))
    return problem, tuple(taken)
