"""Reads any matmul or convolution as a layer, whatever the order of its axes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import tvm
import tvm_ffi
from tvm import tirx

from search_spaces import ir
from search_spaces.accelerator.layers.layer import Layer, Slide
from search_spaces.errors import NotApplicable
from search_spaces.ir import Buffer, Expr
from search_spaces.stages import Stage
from search_spaces.task import Task
from search_spaces.variants.v1.tile_problem import Access, Index, TileLoop, contraction_of

#: One axis of the image: its index into the input, its loop of positions and its loop of taps.
_Sliding = tuple[Index | None, list[TileLoop], list[TileLoop]]


class RecognisedLayer:
    """A task's largest sum of products as a layer, and the way to each of its arrays' elements.

    `before` and `after` are the stages around it. `result` is the buffer that the layer fills.
    """

    def __init__(self, task: Task, *, takes_bias: bool) -> None:
        problem = self._problem = contraction_of(task)
        a, anchor = problem.arrays["a"], problem.anchor
        shared, self._filters = problem.used_by("out", "a", "b"), problem.used_by("out", "b")
        rows, summed = problem.used_by("out", "a"), problem.used_by("a", "b")
        if len(shared + self._filters + rows + summed) < len(problem.loops):
            raise NotApplicable("one of its loops runs over a single array")
        sliding = [i for i in a.indices if i.steps and not i.is_whole(next(iter(i.steps)))]
        axes = [self._sliding(index, rows, summed) for index in sliding]
        rows = [loop for loop in rows if not any(loop in each[1] for each in axes)]
        while len(axes) < 2:
            axes.insert(0, (a.index_of(rows[-1]), [rows.pop()], []) if rows else (None, [], []))
        if len(axes) > 2:
            raise NotApplicable("its window slides along more than two axes")
        self._y, self._x = sorted(axes, key=lambda each: each[0].dims if each[0] else ())
        self._depth = [loop for loop in summed if loop not in self._y[2] + self._x[2]]
        is_depthwise = len(shared) == 1 and not self._depth and not self._filters
        if is_depthwise:
            self._depth, self._filters, shared = shared, shared, []
        self._images = [*shared, *rows]
        self.bias, self.result = None, anchor.buffer
        position = problem.flow.stages.index(anchor)
        self.before, self.after = (
            problem.flow.stages[:position],
            problem.flow.stages[position + 1 :],
        )
        if takes_bias:
            self._take_bias()
        self.layer = Layer(
            "depthwise" if is_depthwise else "conv",
            _size(self._images),
            _slide(*self._y),
            _slide(*self._x),
            _size(self._depth),
            _size(self._filters),
            fill=a.fill,
            has_bias=self.bias is not None,
            weights_by_image=bool(shared),
        )

    @property
    def source(self) -> Buffer:
        return self._problem.arrays["a"].buffer

    @property
    def weight_dtype(self) -> str:
        return ir.dtype_of(self._problem.arrays["b"].buffer)

    @property
    def reads_in_place(self) -> bool:
        a = self._problem.arrays["a"]
        order = [*map(a.index_of, self._images), self._y[0], self._x[0]]
        return _lies_in_order(a, [*order, *map(a.index_of, self._depth)])

    @property
    def writes_in_place(self) -> bool:
        out = self._problem.arrays["out"]
        loops = [*self._images, *self._y[1], *self._x[1], *self._filters]
        return _lies_in_order(out, list(map(out.index_of, loops)))

    def require_dtypes(self, wanted: Mapping[str, str]) -> None:
        found = {name: ir.dtype_of(each.buffer) for name, each in self._problem.arrays.items()}
        if found != wanted:
            ours, its = ("{a} and {b} to {out}".format(**each) for each in (found, wanted))
            raise NotApplicable(f"its dtypes are {ours}, not {its}")

    def pixel(self, image: Expr, y: Expr, x: Expr, channel: Expr) -> Expr:
        at = _unravelled(image, self._images) | _unravelled(channel, self._depth)
        places = {
            axis[0]: axis[0].valid.start + i for axis, i in ((self._y, y), (self._x, x)) if axis[0]
        }
        return _element(self._problem.arrays["a"], at, places)

    def weight(self, image: Expr, _: Expr, column: Expr, channel: Expr, r: Expr, s: Expr) -> Expr:
        at = _unravelled(image, self._images) | _unravelled(channel, self._depth)
        at |= _unravelled(column, self._filters)
        at |= _unravelled(r, self._y[2]) | _unravelled(s, self._x[2])
        return _element(self._problem.arrays["b"], at, {})

    def result_stage(self) -> tuple[Stage, list[Expr]]:
        """A stage that would fill the result, and its image, line, pixel and column."""
        anchor, places = self._problem.anchor, []
        for loops in (self._images, self._y[1], self._x[1], self._filters):
            at = tirx.const(0, "int32")
            for axis in (axis for loop in loops for axis in loop.axes):
                at = at * axis.extent + axis.var.astype("int32")
            places.append(at)
        return Stage("unpacked", self.result, anchor.spatial_axes, tirx.const(0)), places

    def _sliding(self, index: Index, rows: list[TileLoop], summed: list[TileLoop]) -> _Sliding:
        positions, taps = ([each for each in index.steps if each in of] for of in (rows, summed))
        if max(len(positions), len(taps)) > 1 or len(positions + taps) < len(index.steps):
            raise NotApplicable("an index of its input is no position plus a tap of a window")
        return index, positions, taps

    def _take_bias(self) -> None:
        """Takes over the addition of a vector along the columns, if the next stage starts so."""
        flow, anchor = self._problem.flow, self._problem.anchor
        readers, columns = flow.readers(anchor.buffer), [a for f in self._filters for a in f.axes]
        if (
            len(readers) != 1
            or readers[0].reducer
            or len(columns) != 1
            or self.result in flow.params
        ):
            return
        stage = readers[0]
        sums = [load for load in stage.loads if load.source.same_as(anchor.buffer)]
        along = sums[0].indices[anchor.spatial_axes.index(columns[0])]
        for add in ir.collect(stage.value, tirx.Add) if len(sums) == 1 else ():
            bias = add.b if add.a.same_as(sums[0]) else add.a if add.b.same_as(sums[0]) else None
            is_vector = isinstance(bias, tvm.ir.TensorLoad) and bias.source in flow.params
            if (
                is_vector
                and bias is not None
                and tvm_ffi.structural_equal(list(bias.indices), [along])
            ):
                rest = replace(stage, value=ir.replace_node(stage.value, add, sums[0]))
                axes = [
                    axis.var if axis.extent > 1 else i
                    for axis, i in zip(stage.axes, sums[0].indices, strict=False)
                ]
                is_copy = add.same_as(stage.value) and ir.shape_of(stage.buffer) == ir.shape_of(
                    self.result
                )
                is_copy = is_copy and tvm_ffi.structural_equal(list(sums[0].indices), axes)
                self.bias, self.result = bias.source, stage.buffer if is_copy else self.result
                self.after = tuple(
                    rest if s is stage else s for s in self.after if s is not stage or not is_copy
                )
                return


def _size(loops: Sequence[TileLoop]) -> int:
    return math.prod(loop.extent for loop in loops)


def _slide(index: Index | None, positions: list[TileLoop], taps: list[TileLoop]) -> Slide:
    if index is None:
        return Slide(1, 1)
    stride, dilation = (index.steps[each[0]] if each else 1 for each in (positions, taps))
    before = index.valid.start - index.offset
    return Slide(len(index.valid), _size(positions), _size(taps), stride, dilation, before)


def _lies_in_order(access: Access, indices: Sequence[Index | None]) -> bool:
    """Whether these indices, outermost first, run through the whole array in row-major order."""
    given = [index for index in indices if index and index.dims]
    dims = [dim for index in given for dim in index.dims]
    size = math.prod(len(index.valid) for index in given)
    return dims == sorted(dims) and size == math.prod(ir.shape_of(access.buffer))


def _unravelled(position: Expr, loops: Sequence[TileLoop]) -> dict[TileLoop, Expr]:
    values = {}
    for loop in reversed(loops[1:]):
        values[loop], position = position % loop.extent, position // loop.extent
    return values | dict.fromkeys(loops[:1], position)


def _element(access: Access, at: Mapping[TileLoop, Expr], places: Mapping[Index, Expr]) -> Expr:
    shape = ir.shape_of(access.buffer)
    indices = [tirx.const(0, "int32")] * len(shape)
    for index in access.indices:
        if not index.steps and index.offset not in index.valid:
            return tirx.const(access.fill, ir.dtype_of(access.buffer))
        position = places.get(index)
        if position is None:
            start = tirx.const(index.offset, "int32")
            position = sum((at[loop] * step for loop, step in index.steps.items()), start)
        for dim in reversed(index.dims[1:]):
            indices[dim], position = position % shape[dim], position // shape[dim]
        for dim in index.dims[:1]:
            indices[dim] = position
    return tirx.BufferLoad(access.buffer, indices)
