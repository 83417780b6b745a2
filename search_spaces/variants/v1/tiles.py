"""Rewrites a block as whole tiles between copies, in the layout that an instruction needs.

a, b = the operands, padded and regrouped      (through a copy by the host, if repacked)
out[tile] = a[tile] op b[tile]
result = out, without the padding              (likewise)
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr, PrimFunc, element_region, whole_region
from search_spaces.stages import Axis, Stage, new_axis, new_stage, write_stages
from search_spaces.task import Task
from search_spaces.variants.v1.inlining import FrozenFlow
from search_spaces.variants.v1.tile_layout import BufferDim, InstructionForm, TileLayout, lay_out
from search_spaces.variants.v1.tile_problem import (
    OPERATIONS,
    TileLoop,
    contraction_of,
    elementwise_of,
)

COMPUTE = "compute"
#: The block that moves each array.
COPIES = {"a": "load_a", "b": "load_b", "out": "store"}


def rewrite(
    task: Task,
    *,
    form: Mapping[str, Any],
    extents: Sequence[int],
    repacked: Sequence[str],
    on_chip: bool,
) -> PrimFunc:
    """The task in whole tiles. `extents` are those of the layout's loops after padding."""
    problem = elementwise_of(task) if form["kind"] == "elementwise" else contraction_of(task)
    layout = lay_out(problem, InstructionForm(**form))
    padded = dict(zip(layout.problem.loops, extents, strict=True))
    return _Rewriter(layout, padded, repacked, on_chip).function(task)


def lies_as_needed(layout: TileLayout, name: str, extents: Mapping[TileLoop, int]) -> bool:
    """Whether an instruction that works in main memory can use the array where it is."""
    access, dims = layout.problem.arrays[name], layout.dims[name]
    return ir.shape_of(access.buffer) == tuple(layout.shape(name, extents)) and all(
        (dim.part, dim.unit, dim.index.dims, dim.index.offset) == ("whole", 1, (position,), 0)
        and len(dim.index.valid) == dim.extent(extents)
        for position, dim in enumerate(dims)
    )


class _Rewriter:
    """The builder of one task's tiled function."""

    def __init__(
        self,
        layout: TileLayout,
        extents: Mapping[TileLoop, int],
        repacked: Sequence[str],
        on_chip: bool,
    ) -> None:
        self._layout, self._extents = layout, extents
        self._repacked, self._on_chip = repacked, on_chip
        self._problem = layout.problem
        self._outer = {
            loop: new_axis(f"o{i}", extent // layout.tiles[loop], "int32", reduces=loop.reduces)
            for i, (loop, extent) in enumerate(extents.items())
        }
        self._inner = {
            loop: new_axis(f"t{i}", layout.tiles[loop], "int32", reduces=loop.reduces)
            for i, loop in enumerate(layout.taken)
            if layout.tiles[loop] > 1
        }

    def function(self, task: Task) -> PrimFunc:
        anchor, flow = self._problem.anchor, self._problem.flow
        (a_stages, a), (b_stages, b) = self._operand("a"), self._operand("b")
        # The host's stages come first, so that the accelerator's are not interrupted.
        stages = sorted([*a_stages, *b_stages], key=lambda stage: stage.name in COPIES.values())
        out = anchor.buffer
        if self._on_chip or "out" in self._repacked:
            out = self._stage(COMPUTE, "out", lambda _: self._zero("out")).buffer
        # A stand-in that has the buffers of the real block, which no Stage can express.
        axes = self._axes("out")
        zeros = (tirx.BufferLoad(each, [0] * len(each.shape)) for each in (a, b))
        stages.append(Stage(COMPUTE, out, tuple(axes), self._combined(*zeros)))
        blocks = {COMPUTE: self._compute(out, a, b)}
        if self._on_chip:
            stages.append(self._stage(COPIES["out"], "out", lambda at: tirx.BufferLoad(out, at)))
        if "out" in self._repacked:
            stages.append(self._unpacked(stages[-1].buffer))
        elif self._on_chip:
            stages[-1] = Stage(COPIES["out"], anchor.buffer, anchor.spatial_axes, stages[-1].value)
            blocks[COPIES["out"]] = self._store(out)
        position = flow.stages.index(anchor)
        whole = [*flow.stages[:position], *stages, *flow.stages[position + 1 :]]
        return _with_nests(write_stages(task.func, _tidied(whole, task)), blocks)

    def _operand(self, name: str) -> tuple[list[Stage], Buffer]:
        access = self._problem.arrays[name]

        def element(at: Sequence[Expr]) -> Expr:
            indices, inside = self._source(name, at)
            load = tirx.BufferLoad(access.buffer, indices)
            fill = tirx.const(access.fill, ir.dtype_of(load))
            return tirx.if_then_else(tirx.all(*inside), load, fill) if inside else load

        stages = [self._stage(f"packed_{name}", name, element)] if name in self._repacked else []
        if self._on_chip:
            copy = functools.partial(tirx.BufferLoad, stages[0].buffer) if stages else element
            stages.append(self._stage(COPIES[name], name, copy))
        return stages, stages[-1].buffer if stages else access.buffer

    def _compute(self, out: Buffer, a: Buffer, b: Buffer) -> Any:
        result, left, right = (
            tirx.BufferLoad(buffer, [self._position(dim) for dim in self._layout.dims[name]])
            for name, buffer in (("out", out), ("a", a), ("b", b))
        )
        value, init = self._combined(left, right), None
        if self._problem.op is None:
            value, init = result + value, tirx.BufferStore(out, self._zero("out"), result.indices)
        axes = [*self._outer.values(), *self._inner.values()]
        body = tirx.BufferStore(out, value, result.indices)
        return _nest(
            COMPUTE,
            axes,
            body,
            [element_region(left), element_region(right)],
            element_region(result),
            init,
        )

    def _store(self, out: Buffer) -> Any:
        axes, result = self._axes("out"), self._problem.anchor.buffer
        load = tirx.BufferLoad(out, [axis.var for axis in axes])
        indices, inside = self._source("out", load.indices)
        body = tirx.BufferStore(result, load, indices)
        body = tirx.IfThenElse(tirx.all(*inside), body, None) if inside else body
        return _nest(COPIES["out"], axes, body, [element_region(load)], whole_region(result))

    def _unpacked(self, packed: Buffer) -> Stage:
        anchor, indices = self._problem.anchor, []
        for dim in self._layout.dims["out"]:
            (loop,) = dim.index.steps
            at = tirx.const(0, "int32")
            for axis in loop.axes:
                at = at * axis.extent + axis.var.astype("int32")
            indices.append({"whole": at, "outer": at // dim.size, "inner": at % dim.size}[dim.part])
        value = tirx.BufferLoad(packed, indices)
        return Stage("unpacked", anchor.buffer, anchor.spatial_axes, value)

    def _combined(self, left: Expr, right: Expr) -> Expr:
        dtype = ir.dtype_of(self._problem.anchor.buffer)
        return OPERATIONS[self._problem.op or "multiply"](left.astype(dtype), right.astype(dtype))

    def _position(self, dim: BufferDim) -> Expr:
        """Where the compute block is along a dimension of a buffer."""
        steps = {loop: step // dim.unit for loop, step in dim.index.steps.items()}
        tiled = next((loop for loop in steps if loop in self._inner), next(iter(steps)))
        inner = self._inner[tiled].var if tiled in self._inner else tirx.const(0, "int32")
        outer = self._outer[tiled].var
        at = outer * self._layout.tiles[tiled] + inner
        rest = tirx.const(0, "int32")
        for loop in [loop for loop in steps if loop is not tiled]:
            rest += self._outer[loop].var * steps[loop]
        return {
            "whole": at * steps[tiled] + rest,
            "outer": outer,
            "inner": inner,
            "phase": rest % dim.size,
            "along": at + rest // dim.size,
        }[dim.part]

    def _source(self, name: str, at: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
        """The array's indices for a position in its buffer, and the tests that they exist."""
        access, dims = self._problem.arrays[name], self._layout.dims[name]
        shape = ir.shape_of(access.buffer)
        indices, inside = [tirx.const(0, "int32")] * len(shape), []
        for index in access.indices:
            position, last = tirx.const(index.offset, "int32"), index.offset
            for dim, var in zip(dims, at, strict=True):
                if dim.index is index:
                    position += var * dim.step
                    last += (dim.extent(self._extents) - 1) * dim.step
            inside += [position >= index.valid.start] * (index.offset < index.valid.start)
            inside += [position < index.valid.stop] * (last >= index.valid.stop)
            for dim_number in reversed(index.dims[1:]):
                indices[dim_number] = tirx.FloorMod(position, tirx.const(shape[dim_number]))
                position = tirx.FloorDiv(position, tirx.const(shape[dim_number]))
            for dim_number in index.dims[:1]:
                indices[dim_number] = position
        return indices, inside

    def _axes(self, name: str) -> list[Axis]:
        shape = self._layout.shape(name, self._extents)
        return [new_axis(f"d{i}", extent, "int32") for i, extent in enumerate(shape)]

    def _stage(self, block: str, name: str, element: Any) -> Stage:
        axes = self._axes(name)
        return new_stage(block, axes, element([axis.var for axis in axes]))

    def _zero(self, name: str) -> Expr:
        return tirx.const(0, ir.dtype_of(self._problem.arrays[name].buffer))


def _tidied(stages: Sequence[Stage], task: Task) -> list[Stage]:
    """Drops what nothing reads any more, and lets an epilogue do the unpacking."""
    needed = {task.func.params[i] for i in task.outputs}
    kept: list[Stage] = []
    for stage in reversed(stages):
        if stage.buffer in needed:
            needed.update(stage.sources)
            kept.insert(0, stage)
    flow = FrozenFlow.of(task.func, task.constants, kept)
    ours = [stage for stage in kept if stage.name in (COMPUTE, *COPIES.values())]
    keep = [buffer for stage in ours for buffer in (stage.buffer, *stage.sources)]
    return list(flow.without(flow.worth_inlining(keep)).stages)


def _nest(
    name: str, axes: Sequence[Axis], body: Any, reads: list[Any], writes: Any, init: Any = None
) -> Any:
    kinds = {False: tirx.IterVar.DataPar, True: tirx.IterVar.CommReduce}
    iterators = [
        tirx.IterVar(tvm.ir.Range.from_min_extent(0, a.extent), a.var, kinds[a.reduces])
        for a in axes
    ]
    loop_vars = [tirx.Var(axis.name, "int32") for axis in axes]
    block = s_tir.SBlock(iterators, reads, [writes], name, body, init)
    nest = s_tir.SBlockRealize(loop_vars, True, block)
    for axis, var in reversed(list(zip(axes, loop_vars, strict=True))):
        nest = tirx.For(var, 0, axis.extent, tirx.ForKind.SERIAL, nest)
    return nest


def _with_nests(func: PrimFunc, nests: Mapping[str, Any]) -> PrimFunc:
    root = func.body.block
    statements = [
        nests.get(ir.collect(nest, s_tir.SBlock)[0].name_hint, nest)
        for nest in ir.statements_of(root.body)
    ]
    root = ir.replace_block(root, body=ir.sequence(statements))
    return func.with_body(s_tir.SBlockRealize([], True, root))
