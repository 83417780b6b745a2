"""The operator that averages an image over boxes, with more samples for a larger box."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.script import tirx as T

from search_spaces import ir
from search_spaces.ir import Buffer, Expr, PrimFunc
from tuner.graph.formulas import INDEX, index, literal, load
from tuner.graph.operators.base import Lowering, Operator
from tuner.graph.shapes import ValueType


def within(x: Expr, low: float, high: float) -> Expr:
    """Clamps a float. NaN goes to `low`, so that the result can become an index."""
    least, most = (literal(float(bound), ir.dtype_of(x)) for bound in (low, high))
    return tirx.Select(least < x, tirx.Min(x, most), least)


@dataclass(frozen=True, eq=False)
class BoxMeans(Operator):
    """The mean of bilinear samples, at most a pixel apart, over each cell of a grid on each box.

    Its operands are the images (batch, channels, height, width), the image of each box, and for
    each box and axis its start and the size of a cell. A sample outside the image is zero.
    """

    cells: tuple[int, int]

    def infer(self, operands: Sequence[ValueType]) -> ValueType:
        x, images, _ = operands
        return ValueType((images.shape[0], x.shape[1], *self.cells), x.dtype)

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> Buffer:
        return lowering.network.call(self._function(*operands[:2]), operands)[0]

    def _function(self, image: Buffer, numbers: Buffer) -> PrimFunc:
        dtype, extents = ir.dtype_of(image), ir.shape_of(image)[2:]
        batch, channels, height, width = shape = list(map(index, ir.shape_of(image)))
        boxes, rows, columns = map(index, (ir.shape_of(numbers)[0], *self.cells))
        zero, half, one = (literal(number, dtype) for number in (0.0, 0.5, 1.0))

        @T.inline
        def plan(spans, line, steps, box, cell, axis):  # type: ignore[no-untyped-def]
            """Sets a line's start, its count of samples, their spacing and the first to take."""
            line[axis, 0] = spans[box, axis, 0] + T.Cast(dtype, cell) * spans[box, axis, 1]
            line[axis, 1] = T.ceil(spans[box, axis, 1])
            line[axis, 2] = spans[box, axis, 1] / T.max(line[axis, 1], one)
            line[axis, 3] = T.max(T.floor((-one - line[axis, 0]) / line[axis, 2]) - one, zero)
            # Samples are over half a pixel apart, so however large a box is, few meet the image.
            steps[axis] = T.Cast(
                INDEX, within(line[axis, 1] - line[axis, 3], 0, 2 * extents[axis] + 8)
            )

        def places(line: Buffer, at: Buffer) -> Iterator[Expr]:
            for axis in (0, 1):
                start, spacing, first = (load(line, [axis, field]) for field in (0, 2, 3))
                yield start + (first + load(at, [axis]).astype(dtype) + half) * spacing

        def sample(x: Buffer, n: Expr, c: Expr, point: Iterable[Expr]) -> Expr:
            taps, is_near = [], []
            for at, extent in zip(point, extents, strict=True):
                is_near += [-one <= at, at <= literal(float(extent), dtype)]
                low = tirx.floor(inside := within(at, 0, extent - 1))
                pixel, share = low.astype(INDEX), inside - low
                taps.append([(pixel, one - share), (tirx.Min(pixel + 1, index(extent - 1)), share)])
            terms = [a * b * load(x, [n, c, i, j]) for i, a in taps[0] for j, b in taps[1]]
            return tirx.Select(tirx.all(*is_near), sum(terms[1:], terms[0]), zero)

        @T.prim_func(s_tir=True)
        def main(  # type: ignore[no-untyped-def]
            x: T.Buffer(shape, dtype),  # type: ignore[valid-type]
            images: T.Buffer((boxes,), INDEX),  # type: ignore[valid-type]
            spans: T.Buffer((boxes, 2, 2), dtype),  # type: ignore[valid-type]
            out: T.Buffer((boxes, channels, rows, columns), dtype),  # type: ignore[valid-type]
        ):
            T.func_attr({"tirx.noalias": True})
            for box, channel, row, column in T.grid(boxes, channels, rows, columns):
                with T.sblock("box_means"):
                    b, c, i, j = T.axis.remap("SSSS", [box, channel, row, column])
                    T.reads(x[0:batch, c, 0:height, 0:width], images[b], spans[b, 0:2, 0:2])
                    T.writes(out[b, c, i, j])
                    line = T.alloc_buffer((2, 4), dtype, scope="local")
                    steps = T.alloc_buffer((2,), INDEX, scope="local")
                    plan(spans, line, steps, b, i, 0)
                    plan(spans, line, steps, b, j, 1)
                    n: T.let = T.min(T.max(images[b], 0), batch - 1)
                    out[b, c, i, j] = zero
                    # Schedules refuse a `for` whose length is data.
                    at = T.alloc_buffer((2,), INDEX, scope="local")
                    at[0] = 0
                    while at[0] < steps[0]:
                        at[1] = 0
                        while at[1] < steps[1]:
                            out[b, c, i, j] += sample(x, n, c, places(line, at))
                            at[1] += 1
                        at[0] += 1
                    out[b, c, i, j] /= T.max(line[0, 1] * line[1, 1], one)

        return main
