"""Transposed convolutions, which are computed without inserting zeros between the pixels."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from tuner.graph.errors import require
from tuner.graph.formulas import compute, literal, load, numbered
from tuner.graph.operators.base import Lowering, Operator
from tuner.graph.operators.products import Conv, ZeroPoints
from tuner.graph.shapes import ValueType, Window, fixed, sum_dtype


@dataclass(frozen=True, eq=False)
class ConvTranspose(Operator):
    """A transposed convolution of an image (batch, *spatial, channels), of any spatial rank.

    The weights are (out, in, *taps), as for `Conv`, and are not flipped: along each axis, pixel
    `i` times tap `t` is added to position `i * stride + t * dilation - before`. A window's
    `before` and `after` are cut off the result. A negative amount, such as an output padding,
    adds zeros. With `zero_points`, the weights are constant.
    """

    windows: tuple[Window, ...]
    zero_points: ZeroPoints | None = None

    def infer(self, operands: Sequence[ValueType]) -> ValueType:
        x, w = operands
        require(len(x.shape) == len(self.windows) + 2, f"its input {x.shape} is not an image")
        is_valid = all(min(each.taps, each.stride, each.dilation) > 0 for each in self.windows)
        taps = tuple(window.taps for window in self.windows)
        require(is_valid and w.shape[2:] == taps, "its window is not valid")
        channels, filters, depth = fixed([x.shape[-1], *w.shape[:2]])
        groups, left = divmod(channels, depth)
        fault = f"its weights do not suit the {channels} channels of its input"
        require(groups and not left and filters % groups == 0, fault)
        sizes = self._sizes(fixed(x.shape[1:-1]))
        require(min(sizes) > 0, "its padding leaves no result")
        return ValueType((x.shape[0], *sizes, filters), sum_dtype(x.dtype))

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> Buffer:
        """Multiplies each pixel by every tap, and then adds up the products that overlap."""
        network, (x, w), zeros = lowering.network, operands, self.zero_points
        (batch, *image, channels), (filters, depth, *taps) = ir.shape_of(x), ir.shape_of(w)
        groups, count = channels // depth, math.prod(taps)
        if zeros is not None and (data := network.data_of(w)) is not None:
            w = network.constant(np.subtract(data, zeros.weights, dtype=np.int16))
            zeros = ZeroPoints(zeros.input)
        w = network.reshape(w, [groups, filters // groups, depth, count])
        w = network.reshape(network.transpose(w, [0, 3, 1, 2]), [count * filters, depth, 1, 1])
        x = network.reshape(x, [1, 1, batch * math.prod(image), channels])
        products = Conv((Window(1), Window(1)), zeros).lower(lowering, [x, w])
        products = network.reshape(products, [batch, *image, groups, *taps, filters // groups])

        def element(n: Expr, *at: Expr) -> Expr:
            *positions, group, channel = at
            terms = []
            for ranks in np.ndindex(*(_overlap(window) for window in self.windows)):
                found = map(_source, self.windows, image, positions, ranks)
                pixel, tap, inside = zip(*found, strict=True)
                product = load(products, [n, *pixel, group, *tap, channel])
                zero = literal(0, ir.dtype_of(product))
                terms.append(tirx.if_then_else(functools.reduce(tirx.And, inside), product, zero))
            return functools.reduce(tirx.Add, terms)

        sizes = self._sizes(image)
        extents = numbered([batch, *sizes, groups, filters // groups])
        result = network.add(compute("overlap_add", extents, element), keep_order=True)
        return network.reshape(result, [batch, *sizes, filters])

    def _sizes(self, image: Sequence[int]) -> list[int]:
        return [
            (n - 1) * w.stride + (w.taps - 1) * w.dilation + 1 - w.before - w.after
            for n, w in zip(image, self.windows, strict=True)
        ]


def _overlap(window: Window) -> int:
    """The most taps that add to one position."""
    return -(-window.taps // (window.stride // math.gcd(window.stride, window.dilation)))


def _source(window: Window, extent: int, position: Expr, rank: int) -> tuple[Expr, Expr, Expr]:
    """The pixel and the tap of a position's `rank`th product, and whether there is one."""
    common, uncut = math.gcd(window.stride, window.dilation), position + window.before
    period = window.stride // common
    tap = uncut // common * pow(window.dilation // common, -1, period) % period + rank * period
    pixel = (uncut - tap * window.dilation) // window.stride
    inside = tirx.all(uncut % common == 0, tap < window.taps, pixel >= 0, pixel < extent)
    return pixel, tap, inside
