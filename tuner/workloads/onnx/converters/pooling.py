"""Pooling over any number of axes, and the operators that undo a window."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from tuner.graph.errors import Unsupported
from tuner.graph.formulas import index, literal, load
from tuner.graph.operators.reductions import Pooling
from tuner.graph.operators.selection import is_same_number
from tuner.graph.shapes import Extent, Window, window_counts
from tuner.workloads.onnx.converters.constants import filled
from tuner.workloads.onnx.converters.windows import (
    channels_first,
    channels_last,
    reach,
    windows_of,
)
from tuner.workloads.onnx.node import OnnxNode
from tuner.workloads.onnx.table import converter


@converter("MaxPool", "AveragePool", "LpPool")
def _pool(
    node: OnnxNode,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    p: float = 2,
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
) -> tuple[Buffer, ...]:
    builder, image = node.builder, node.shape()[2:]
    given = windows_of(image, kernel_shape, strides, dilations, pads, auto_pad)
    windows = tuple(map(_with_overhang, given, image) if ceil_mode else given)
    x = channels_last(builder, node.wide())
    if node.op_type == "MaxPool":
        result = builder.add(Pooling("max", windows), x)
    elif node.op_type == "LpPool":
        result = _root(node, builder.add(Pooling("sum", windows), _power(node, x, p)), p)
    elif not count_include_pad or not any(w.before or w.after for w in windows):
        result = builder.add(Pooling("mean", windows), x)
    else:  # the padding counts, but not what hangs over it
        pairs = zip(windows, given, strict=True)
        if any(w.dilation > 1 and w != plain for w, plain in pairs):
            # ONNX's tests count the taps that hang over, and its text does not.
            raise Unsupported("with dilations, ceil_mode and count_include_pad together")
        padded = [w.before + extent + w.after for w, extent in zip(given, image, strict=True)]
        beyond = zip(windows, given, strict=True)
        overhangs = [replace(w, before=0, after=w.after - plain.after) for w, plain in beyond]
        counts = window_counts((1, *padded, 1), overhangs).astype(ir.dtype_of(x))
        result = node.apply("Div", builder.add(Pooling("sum", windows), x), np.asarray(counts))
    found = [node.narrow(result)]
    found += [_positions_of(node, x, result, windows, storage_order)] if node.wants(1) else []
    return tuple(channels_first(builder, each) for each in found)


def _with_overhang(window: Window, extent: Extent) -> Window:
    """Pads for one more position, unless that one would start in the padding after the axis."""
    count = window.positions(extent)
    start, length = count * window.stride, window.before + extent + window.after
    if start - window.stride + reach(window) == length or start >= window.before + extent:
        return window
    return replace(window, after=window.after + start + reach(window) - length)


def _power(node: OnnxNode, x: Buffer, p: float) -> Buffer:
    return node.apply("Pow", node.apply("Abs", x), float(p)) if p != 1 else node.apply("Abs", x)


def _root(node: OnnxNode, x: Buffer, p: float) -> Buffer:
    return x if p == 1 else node.apply("Sqrt", x) if p == 2 else node.apply("Pow", x, 1 / p)


def _positions_of(
    node: OnnxNode, x: Buffer, maxima: Buffer, windows: Sequence[Window], storage_order: int
) -> Buffer:
    """Where the first maximum of each window lies in the whole input. Channels come last."""
    builder, (_, channels, *image), rank = node.builder, node.shape(), len(windows)
    size, shape = math.prod(image), builder.shape(maxima)

    def place(*indices: Expr) -> Expr:
        (n, *out, c), taps = indices[: rank + 2], indices[rank + 2 :]
        at = [w.at(i, tap) - w.before for w, i, tap in zip(windows, out, taps, strict=True)]
        inside = [
            tirx.Min(tirx.Max(i, index(0)), index(m - 1)) for i, m in zip(at, image, strict=True)
        ]
        tests = [tirx.EQ(i, j) for i, j in zip(at, inside, strict=True)]
        tests.append(is_same_number(load(x, [n, *inside, c]), load(maxima, [n, *out, c])))
        flat = sum(i * math.prod(image[axis + 1 :]) for axis, i in enumerate(at))
        return tirx.Select(functools.reduce(tirx.And, tests), flat, index(size - 1))

    first = builder.reduce("argmax", shape, [w.taps for w in windows], place, "min")

    def position(*at: Expr) -> Expr:
        flat = load(first, at)
        if storage_order:
            flat = sum(
                flat // math.prod(image[axis + 1 :]) % extent * math.prod(image[:axis])
                for axis, extent in enumerate(image)
            )
        return (at[0] * channels + at[-1]) * size + flat

    return builder.compute("positions", shape, position)


@converter("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pool(node: OnnxNode, *, p: float = 2) -> Buffer:
    axes = list(range(2, len(node.shape())))
    if node.op_type != "GlobalLpPool":
        reduction = "ReduceMax" if node.op_type == "GlobalMaxPool" else "ReduceMean"
        return node.apply(reduction, node.tensor(), axes, noop_with_empty_axes=1)
    total = node.apply("ReduceSum", _power(node, node.wide(), p), axes, noop_with_empty_axes=1)
    return node.narrow(_root(node, total, p))


@converter("MaxUnpool")
def _max_unpool(
    node: OnnxNode,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Buffer:
    builder, image = node.builder, node.shape()[2:]
    pairs = zip(windows_of(image, kernel_shape, strides, (), pads), image, strict=True)
    inferred = [
        *node.shape()[:2],
        *((n - 1) * w.stride + w.taps - w.before - w.after for w, n in pairs),
    ]
    shape = node.integers(2, "a shape", inferred)
    zeros = filled([math.prod(shape)], np.zeros((), node.dtype()))
    values, indices = (builder.reshape(node.tensor(position), [-1]) for position in (0, 1))
    return builder.reshape(node.apply("ScatterElements", zeros, indices, values), shape)


@converter("Col2Im")
def _columns_to_image(
    node: OnnxNode,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Buffer:
    """Each pixel sums the elements of the blocks that cover it."""
    builder, image, taps = node.builder, node.integers(1, "a shape"), node.integers(2, "a shape")
    windows, rank = windows_of(image, taps, strides, dilations, pads), len(image)
    counts = [window.positions(extent) for window, extent in zip(windows, image, strict=True)]
    blocks = builder.reshape(node.wide(), (node.shape()[0], -1, *taps, *counts))

    def term(n: Expr, c: Expr, *indices: Expr) -> Expr:
        at, tap, places, tests = indices[:rank], indices[rank:], [], []
        for w, i, j, count in zip(windows, at, tap, counts, strict=True):
            start = i + w.before - j * w.dilation
            places.append(tirx.Min(tirx.Max(start // w.stride, index(0)), index(count - 1)))
            tests.append(tirx.EQ(places[-1] * w.stride, start))
        covers, zero = functools.reduce(tirx.And, tests), literal(0, ir.dtype_of(blocks))
        return tirx.Select(covers, load(blocks, [n, c, *tap, *places]), zero)

    return node.narrow(builder.reduce("col2im", (*builder.shape(blocks)[:2], *image), taps, term))
