"""A block that an instruction might compute, as plain numbers: its axes and its three arrays."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from search_spaces import ir
from search_spaces.errors import NotApplicable
from search_spaces.ir import Buffer, Expr
from search_spaces.linear import Linear
from search_spaces.stages import Axis, Stage
from search_spaces.task import Task
from search_spaces.variants.v1.factors import bare_factors
from search_spaces.variants.v1.inlining import FrozenFlow

OPERATIONS: dict[str, Any] = {
    "add": tirx.Add,
    "subtract": tirx.Sub,
    "multiply": tirx.Mul,
    "max": tirx.Max,
    "min": tirx.Min,
}


@dataclass(frozen=True, eq=False)
class TileLoop:
    """A loop over axes of the block that are fused. With none, it stands for a missing axis."""

    axes: tuple[Axis, ...]
    reduces: bool = False

    @property
    def extent(self) -> int:
        return math.prod(axis.extent for axis in self.axes)


@dataclass(frozen=True, eq=False)
class Index:
    """An affine index, `offset + sum(step * loop)`, into the array's dimensions `dims`.

    Positions outside `valid` are padding.
    """

    dims: tuple[int, ...]
    steps: Mapping[TileLoop, int]
    offset: int
    valid: range

    def is_whole(self, loop: TileLoop) -> bool:
        return (self.steps, self.offset, self.valid) == ({loop: 1}, 0, range(loop.extent))


@dataclass(frozen=True, eq=False)
class Access:
    """An array that the block reads or writes, with its indices. Padding reads as `fill`."""

    buffer: Buffer
    indices: tuple[Index, ...]
    constant: bool
    fill: float = 0

    def index_of(self, loop: TileLoop) -> Index | None:
        return next((index for index in self.indices if loop in index.steps), None)

    def is_alone(self, loop: TileLoop) -> bool:
        """Whether the loop has a dimension to itself."""
        return any(list(index.steps) == [loop] for index in self.indices)


@dataclass(frozen=True, eq=False)
class TileProblem:
    """A block that an instruction might compute: `out = a op b`, or the sum of `a * b`.

    `op` is None for the sum. `anchor` is the block, and `flow` has the whole task.
    """

    flow: FrozenFlow
    anchor: Stage
    op: str | None
    loops: tuple[TileLoop, ...]
    arrays: Mapping[str, Access]

    def with_loop(self, users: Sequence[str]) -> tuple["TileProblem", TileLoop]:
        """Adds a loop of one step, so that a vector can be treated as a matrix."""
        loop = TileLoop((), reduces="out" not in users)
        arrays = dict(self.arrays)
        for name in users:
            indices = *arrays[name].indices, Index((), {loop: 1}, 0, range(1))
            arrays[name] = replace(arrays[name], indices=indices)
        return replace(self, loops=(*self.loops, loop), arrays=arrays), loop

    def used_by(self, *users: str) -> list[TileLoop]:
        """The loops that index these arrays and no other."""
        return [
            loop
            for loop in self.loops
            if {name for name, each in self.arrays.items() if each.index_of(loop)} == set(users)
        ]


def contraction_of(task: Task) -> TileProblem:
    """The task's largest sum of products.

    `b` is the factor that no window slides over. If neither has a window, it is the constant one.
    """
    flow = FrozenFlow.of(task.func, task.constants, task.stages)
    found = [s for s in flow.stages if bare_factors(s) and s.buffer not in flow.constants]
    if not found:
        raise NotApplicable("no block is a sum of products of two arrays")
    largest = max(found, key=lambda stage: stage.work)
    loads = bare_factors(largest)
    flow = flow.without(flow.worth_inlining(keep=[load.source for load in loads]))
    anchor = next(stage for stage in flow.stages if stage.name == largest.name)
    if not _is_of_widened(anchor, tirx.Mul, loads):
        raise NotApplicable(f"its products are not taken in {ir.dtype_of(anchor.buffer)}")
    if not (isinstance(anchor.init, tirx.IntImm | tirx.FloatImm) and anchor.init.value == 0):
        raise NotApplicable("its sums do not start at 0")
    problem = _problem(flow, anchor, None, loads)
    last = [loop for loop in problem.loops if not loop.reduces][-1:]

    def suits_b(access: Access) -> tuple[bool, ...]:
        is_plain = all(len(index.steps) <= 1 for index in access.indices) and access.fill == 0
        return is_plain, access.constant, any(map(access.index_of, last))

    b, a = sorted((problem.arrays["b"], problem.arrays["a"]), key=suits_b, reverse=True)
    if not suits_b(b)[0]:
        raise NotApplicable("both factors have a sliding window or padding, so neither is a weight")
    return _merged(replace(problem, arrays={**problem.arrays, "a": a, "b": b}), keep=0)


def elementwise_of(task: Task) -> TileProblem:
    """The largest block that combines two arrays, as rows and columns."""
    flow = FrozenFlow.of(task.func, task.constants, task.stages)
    found = [
        (stage, op)
        for stage in flow.stages
        for op, node in OPERATIONS.items()
        if stage.reducer is None and stage.buffer not in flow.constants
        if _is_of_widened(stage, node, _terms(stage))
    ]
    if not found:
        raise NotApplicable(f"no block is one of {', '.join(OPERATIONS)} on two arrays")
    anchor, op = max(found, key=lambda each: each[0].size)
    problem = _problem(flow, anchor, op, _terms(anchor))
    for access in problem.arrays.values():
        if not all(map(access.is_alone, problem.loops)):
            shapes = (list(ir.shape_of(each)) for each in (access.buffer, anchor.buffer))
            raise NotApplicable("it broadcasts dimensions {} to {}".format(*shapes))
    return _merged(problem, keep=1)


def _terms(stage: Stage) -> list[Expr]:
    sides = [getattr(stage.value, side, None) for side in "ab"]
    sides = [side.value if isinstance(side, tirx.Cast) else side for side in sides]
    return [side for side in sides if isinstance(side, tvm.ir.TensorLoad)]


def _is_of_widened(stage: Stage, node: Any, loads: Sequence[Expr]) -> bool:
    if len(loads) != 2 or not isinstance(stage.value, node):
        return False
    dtype = ir.dtype_of(stage.buffer)
    return all(
        tvm_ffi.structural_equal(side, load)
        or tvm_ffi.structural_equal(side, tirx.Cast(dtype, load))
        for side, load in zip((stage.value.a, stage.value.b), loads, strict=True)
    )


def _problem(flow: FrozenFlow, anchor: Stage, op: str | None, loads: Sequence[Expr]) -> TileProblem:
    loops = {axis: TileLoop((axis,), axis.reduces) for axis in anchor.axes if axis.extent > 1}
    result = tirx.BufferLoad(anchor.buffer, [axis.var for axis in anchor.spatial_axes])
    arrays = {
        name: _access(load, anchor, loops, flow)
        for name, load in zip(("out", "a", "b"), (result, *loads), strict=True)
    }
    if op is None:
        arrays |= {name: _through_padding(arrays[name], flow) for name in "ab"}
    return TileProblem(flow, anchor, op, tuple(loops.values()), arrays)


def _access(load: Expr, anchor: Stage, loops: Mapping[Axis, TileLoop], flow: FrozenFlow) -> Access:
    units = {a.var: tirx.const(0, ir.dtype_of(a.var)) for a in anchor.axes if a.extent == 1}
    by_var = {axis.var: loop for axis, loop in loops.items()}
    simplify, shape = tvm.sym.Analyzer().simplify, ir.shape_of(load.source)
    indices: list[Index] = []
    for dim, expr in enumerate(load.indices):
        form = Linear.of(simplify(ir.substitute(expr, units)))
        steps = {by_var[term]: step for term, step in form.terms if term in by_var and step > 0}
        if len(steps) < len(form.terms) or any(steps.keys() & i.steps.keys() for i in indices):
            raise NotApplicable(
                f"dimension {dim} of an operand of shape {list(shape)} has no constant stride of "
                "its own, as in a grouped convolution"
            )
        indices.append(Index((dim,), steps, form.constant, range(shape[dim])))
    return Access(load.source, tuple(indices), load.source in flow.constants)


def _through_padding(access: Access, flow: FrozenFlow) -> Access:
    """Reads the array that a padding stage copies, so that the DMA does the padding."""
    stage = flow.producer(access.buffer)
    if stage is None or stage.reducer or access.constant:
        return access
    tests: list[Linear] | None = []
    load, fill = stage.value, tirx.const(0)
    if ir.call_name(stage.value) == "if_then_else":
        condition, load, fill = stage.value.args
        tests = bounds_in(condition)
    is_copy = isinstance(load, tvm.ir.TensorLoad) and len(load.indices) == len(stage.axes)
    is_number = isinstance(fill, tirx.IntImm | tirx.FloatImm) and math.isfinite(fill.value)
    if tests is None or not (is_copy and is_number) or any(len(t.terms) != 1 for t in tests):
        return access
    indices, used = [], 0
    for index, axis, expr in zip(access.indices, stage.axes, load.indices, strict=True):
        form = Linear.of(expr)
        if not form.has_terms_of(Linear.of(axis.var)) and (form.terms or axis.extent > 1):
            return access
        lows = [-test.constant for test in tests if test.coefficient(axis.var) == 1]
        highs = [test.constant + 1 for test in tests if test.coefficient(axis.var) == -1]
        used += len(lows) + len(highs)
        valid = range(max([0, *lows]) + form.constant, min([axis.extent, *highs]) + form.constant)
        indices.append(replace(index, offset=index.offset + form.constant, valid=valid))
    if used < len(tests):
        return access
    return Access(load.source, tuple(indices), False, fill.value)


def bounds_in(condition: Expr) -> list[Linear] | None:
    """Forms that are all 0 or more just when it holds, if it is a conjunction of comparisons."""
    if isinstance(condition, tirx.IntImm):
        return [] if condition.value else [Linear(constant=-1)]
    if isinstance(condition, tirx.And):
        left, right = bounds_in(condition.a), bounds_in(condition.b)
        return None if left is None or right is None else left + right
    for node, sign, gap in ((tirx.LT, 1, 1), (tirx.LE, 1, 0), (tirx.GT, -1, 1), (tirx.GE, -1, 0)):
        if isinstance(condition, node):
            difference = Linear.of(condition.b) + Linear.of(condition.a) * -1
            return [difference * sign + Linear(constant=-gap)]
    return None


def _merged(problem: TileProblem, keep: int) -> TileProblem:
    """Joins result axes that are neighbours in every array, but for the last `keep`."""
    spatial = [loop for loop in problem.loops if not loop.reduces]
    for outer, inner in itertools.pairwise(spatial[: len(spatial) - keep]):
        loop = TileLoop(outer.axes + inner.axes)
        arrays = {name: _joined(each, outer, inner, loop) for name, each in problem.arrays.items()}
        if joined := {name: each for name, each in arrays.items() if all(arrays.values()) and each}:
            loops = [loop if each is outer else each for each in problem.loops if each is not inner]
            return _merged(replace(problem, loops=tuple(loops), arrays=joined), keep)
    return problem


def _joined(access: Access, outer: TileLoop, inner: TileLoop, loop: TileLoop) -> Access | None:
    first, second = access.index_of(outer), access.index_of(inner)
    if first is None or second is None:
        return access if first is second else None
    shape, dims = ir.shape_of(access.buffer), first.dims + second.dims
    fills_them = math.prod(shape[dims[0] : dims[-1] + 1]) == loop.extent and dims[0] < dims[-1]
    if not (first.is_whole(outer) and second.is_whole(inner) and fills_them):
        return None
    if list(dims) != sorted(dims):
        return None
    index = Index(dims, {loop: 1}, 0, range(loop.extent))
    indices = [index if each is first else each for each in access.indices if each is not second]
    return replace(access, indices=tuple(indices))
