"""Joins the schedules of a ranged task's buckets into one program.

    def kernel(x, packed_weights, out, sizes):
        if sizes[0] <= 16: ...the nest that was tuned at 16, guarded...
        else: ...the nest that was tuned at 512, guarded...

Its parameters have the largest sizes, so that it is called like any other kernel. It touches only
as much of them as an array of the call's sizes has.
"""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from search_spaces import ir
from search_spaces.candidate import Candidate
from search_spaces.errors import NotApplicable, ReplayError
from search_spaces.ir import Buffer, Expr, PrimFunc
from search_spaces.program import Program, split_program
from search_spaces.ranges.bounds import guard_statements
from search_spaces.ranges.buckets import Bucket
from search_spaces.ranges.tasks import Sizes, ranged_extents, size_variables, task_up_to
from search_spaces.size_expressions import size_expression
from search_spaces.sizes import NeedsOneSize, SizeRange, is_ranged, largest, ranges_in, size_at
from search_spaces.target import Target
from search_spaces.task import Task

#: The attribute of a kernel whose last parameter has the sizes: the names of their variables.
SIZES = "tuner.sizes"


def ranged_program(
    task: Task,
    schedules: Sequence[tuple[Bucket, Candidate]],
    target: Target,
    ranges: Sequence[SizeRange],
) -> tuple[Program, list[Bucket]]:
    """The program, and the buckets that are in it. Raises ReplayError if the last cannot be.

    After its outputs, the kernel takes an array with the size of each of `ranges`. Weights are
    prepared once, as the last bucket wants them. A bucket that wants them otherwise is left out,
    and the next one takes its calls.
    """
    *smaller, (last_bucket, last) = schedules
    top = _program_up_to(task, last_bucket, last, target)
    signature = _Signature(task, top, ranges)
    body, kept = signature.body_of(top, last_bucket, last), [last_bucket]
    for bucket, candidate in reversed(smaller):
        with contextlib.suppress(ReplayError):
            program = _program_up_to(task, bucket, candidate, target)
            if _prepares_alike(program, top):
                own = signature.body_of(program, bucket, candidate)
                body = tirx.IfThenElse(_fits(task, bucket.limit), own, body)
                kept.insert(0, bucket)
    return replace(top, kernel=signature.function(body)), kept


def program_as_written(task: Task, ranges: Sequence[SizeRange]) -> Program:
    """For a task that is no list of stages. Its own loops already end at the sizes."""
    func = task.func
    blocks = ir.collect(func.body, s_tir.SBlock)
    allocated = [b for block in blocks for b in block.alloc_buffers if is_ranged(*ir.shape_of(b))]
    body = ir.substitute(func.body, {b: _declared(b, ir.shape_of(b)) for b in allocated})
    params = [func.params[i] for i in (*task.inputs, *task.outputs)]
    program = Program(tirx.PrimFunc(params, body, attrs=func.attrs), task.inputs, task.outputs)
    signature = _Signature(task, program, ranges)
    return replace(program, kernel=signature.function(signature.addressed(program, body)))


def bind_sizes(func: PrimFunc) -> PrimFunc:
    """Reads each size once, into its variable. It runs after buffers have been compacted.

    Until then a size is a load, of which TVM assumes nothing, so that every buffer stays static.
    """
    if SIZES not in (func.attrs or {}):
        return func
    array, variables = func.params[-1], [tirx.Var(name, "int64") for name in func.attrs[SIZES]]

    def variable(load: Expr) -> Expr:
        return variables[int(load.indices[0])] if load.source.same_as(array) else load

    body = tvm_ffi.structural_map(func.body, (tvm.ir.TensorLoad, variable))
    bindings = [tirx.Bind(var, tirx.BufferLoad(array, [i])) for i, var in enumerate(variables)]
    return func.with_body(ir.sequence([*bindings, body]))


class _Signature:
    """The parameters that the nests of all buckets share."""

    def __init__(self, task: Task, like: Program, ranges: Sequence[SizeRange]) -> None:
        self._task, self._like, self._ranges = task, like, list(ranges)
        shapes = list(map(ir.shape_of, task.func.params))
        self._shapes = [
            *(shapes[i] for i in like.kernel_inputs),
            *map(ir.shape_of, like.prepared),
            *(shapes[i] for i in like.outputs),
        ]
        self._params = [
            _declared(param, [math.prod(shape)] if _has_ranged_stride(shape) else shape)
            for param, shape in zip(like.kernel.params, self._shapes, strict=True)
        ]

    def body_of(self, program: Program, bucket: Bucket, candidate: Candidate) -> Any:
        if candidate.variant.takes_ranges:
            return self.addressed(program, program.kernel.body)
        shapes = dict(zip(program.kernel.params, self._shapes, strict=True))
        most = functools.partial(_largest_within, ranged_extents(self._task), bucket.limit)
        return self.addressed(program, guard_statements(program.kernel.body, shapes, most))

    def addressed(self, program: Program, body: Any) -> Any:
        """`body` on the shared parameters, whose rows are as long as the call's sizes say."""
        pairs = list(zip(program.kernel.params, self._params, self._shapes, strict=True))
        flat = {old: (new, shape) for old, new, shape in pairs if _has_ranged_stride(shape)}

        def place(buffer: Buffer, indices: Any) -> tuple[Buffer, list[Expr]]:
            new, shape = flat[buffer]
            offset = tirx.const(0, dtype := ir.dtype_of(new.shape[0]))
            for index, extent in zip(indices, shape, strict=True):
                offset = offset * size_expression(extent, dtype) + index.astype(dtype)
            return new, [offset]

        def load(old: Expr) -> Expr:
            return tirx.BufferLoad(*place(old.source, old.indices)) if old.source in flat else old

        def store(old: Any) -> Any:
            if old.buffer not in flat:
                return old
            buffer, indices = place(old.buffer, old.indices)
            return tirx.BufferStore(buffer, old.value, indices)

        def block(old: Any) -> Any:
            reads, writes = (
                [ir.whole_region(flat[r.source][0]) if r.source in flat else r for r in regions]
                for regions in (old.reads, old.writes)
            )
            return ir.replace_block(old, reads=reads, writes=writes)

        rules = [(tvm.ir.TensorLoad, load), (tirx.BufferStore, store), (s_tir.SBlock, block)]
        body = tvm_ffi.structural_map(body, rules) if flat else body
        return ir.substitute(body, {old: new for old, new, _ in pairs})

    def function(self, body: Any) -> PrimFunc:
        like, count = self._like.kernel, len(self._ranges)
        array = tirx.decl_buffer([count], "int64", "sizes", data_alignment=8, layout=None)
        loads = {
            var: tirx.BufferLoad(array, [self._ranges.index(size)]).astype(ir.dtype_of(var))
            for var, size in size_variables(body).items()
        }
        root = s_tir.SBlock([], [], [], "root", ir.substitute(body, loads))
        func = tirx.PrimFunc(
            [*self._params, array], s_tir.SBlockRealize([], True, root), like.ret_type, like.attrs
        )
        names = [str(size_expression(size).name) for size in self._ranges]
        return func.with_attr(SIZES, names)


def _program_up_to(task: Task, bucket: Bucket, candidate: Candidate, target: Target) -> Program:
    if candidate.variant.takes_ranges:
        try:
            return split_program(task, candidate.variant.apply(task))
        except (NeedsOneSize, NotApplicable) as fault:
            raise ReplayError(f"its variant does not apply: {fault}") from None
    program = candidate.program(task_up_to(task, bucket.limit), target)
    # The last input only defined the sizes while the trace was replayed.
    *inputs, _ = program.kernel_inputs
    kernel, params = program.kernel, list(program.kernel.params)
    del params[len(inputs)]
    kernel = tirx.PrimFunc(params, kernel.body, kernel.ret_type, kernel.attrs)
    return replace(program, kernel=kernel, kernel_inputs=tuple(inputs))


def _prepares_alike(one: Program, other: Program) -> bool:
    ours, theirs = ([p.kernel_inputs, p.prepare_inputs, p.prepare] for p in (one, other))
    return bool(tvm_ffi.structural_equal(ours, theirs))


def _declared(like: Buffer, shape: Sequence[int]) -> Buffer:
    dtype = ir.dtype_of(like.shape[0]) if like.shape else "int64"
    extents = [tirx.IntImm(dtype, largest(extent)) for extent in shape]
    return tirx.decl_buffer(extents, ir.dtype_of(like), like.name, layout=None)


def _has_ranged_stride(shape: Sequence[int]) -> bool:
    return is_ranged(*[extent for extent in shape if extent != 1][1:])


def _fits(task: Task, limit: Sizes) -> Expr:
    extents = [n for n in ranged_extents(task) if size_at(n, limit) < largest(n)]
    return tirx.all(*(size_expression(n) <= size_at(n, limit) for n in extents))


def _largest_within(extents: Sequence[int], limit: Mapping[str, int], size: int) -> int:
    """A bucket bounds the task's extents, and so what is a multiple of one plus a number."""
    zeros = dict.fromkeys((each.name for each in ranges_in([size, *extents])), 0)
    for extent in extents:
        with contextlib.suppress(NeedsOneSize):
            times = (size - size_at(size, zeros)) // (extent - size_at(extent, zeros))
            if not is_ranged(times) and times > 0:
                return size_at(size, limit)
    return largest(size)
