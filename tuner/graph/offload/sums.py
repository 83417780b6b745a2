"""Reads the node at which a layer starts as sums that a chip's array can make."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from search_spaces.accelerator.layers.layer import Layer, Slide
from search_spaces.accelerator.rows import RowChip
from search_spaces.ir import Buffer
from search_spaces.sizes import is_ranged
from tuner.graph.integer.contractions import centred
from tuner.graph.integer.scales import Array
from tuner.graph.offload.rounding import StaysOnHost
from tuner.graph.operator_graph import OperatorGraph, OperatorNode
from tuner.graph.operators.movement import Pad
from tuner.graph.operators.products import Conv, MatMul, ZeroPoints
from tuner.graph.operators.quantization import Requantize
from tuner.graph.operators.reductions import Pooling, Reduce
from tuner.graph.shapes import Window

BYTES = ("int8", "uint8")
#: The channels that a layer without windows is given, in tiles: as many as one transfer may take.
_FLAT_TILES = (4, 2, 1)
#: Groups are filled up with zeros to one convolution, if that has no more weights than this.
_MOST_FILLED_WEIGHTS = 2**24


@dataclass(frozen=True, eq=False)
class LayerSums:
    """A node's integer sums, as those of `layer` on `source` with `weights`, plus `bias`."""

    layer: Layer
    source: Buffer
    weights: Array
    bias: Array


def flat_layer(chip: RowChip, shape: Sequence[int]) -> Layer:
    """A sum over single elements. An image that may stay on the chip keeps its shape."""
    size = math.prod(shape)
    if len(shape) == 4 and chip.move and shape[-1] >= chip.columns:
        batch, height, width, channels = shape
    else:
        widths = [tiles * chip.columns for tiles in _FLAT_TILES]
        channels = next((n for n in widths if size % n == 0), shape[-1] if shape else 1)
        batch, height, width = 1, 1, size // channels
    return Layer("sum", batch, Slide(height, height), Slide(width, width), channels, channels)


class SumsReader:
    """The reader of one graph's convolutions, products, window sums and requantizations."""

    def __init__(self, graph: OperatorGraph, chip: RowChip) -> None:
        self._graph, self._chip, self._producers = graph, chip, graph.producers()

    def offset(self, dtype: str) -> int:
        """What is added to a byte of this type to make it one of the chip's."""
        return int(np.iinfo(self._chip.product.dtypes["a"]).min) - int(np.iinfo(dtype).min)

    def is_fixed(self, node: OperatorNode) -> bool:
        shapes = [self._graph.types[value].shape for value in (*node.operands, *node.results)]
        return not any(is_ranged(*shape) or 0 in shape for shape in shapes)

    def read(self, node: OperatorNode) -> LayerSums | None:
        x, weights = node.operands[0], self._graph.constants.get(node.operands[-1])
        shape = self._graph.types[x].shape
        match node.operator:
            case Conv(windows=windows, zero_points=ZeroPoints() as zeros) if weights is not None:
                return self._convolution(x, zeros.input, centred(weights, zeros.weights), windows)
            case MatMul(zero_points=ZeroPoints() as zeros) if weights is not None:
                if math.prod(weights.shape[:-2]) > 1:
                    return None
                rows, matrix = math.prod(shape[:-1]), centred(weights, zeros.weights)
                filters = matrix.reshape(weights.shape[-2:]).T[:, :, None, None]
                layer = Layer("conv", 1, Slide(1, 1), Slide(rows, rows), shape[-1], len(filters))
                return self._products(layer, x, zeros.input, filters)
            case Pooling(kind="sum" | "mean" as kind, windows=windows, zero_point=zero_point):
                layer = self.windowed("sum", x, windows)
                if kind == "mean" and (layer.y.is_padded or layer.x.is_padded):
                    raise StaysOnHost("an average with padding divides by several counts")
                return self._plain(layer, x, zero_point * (kind == "sum"))
            case Reduce(reducer="sum", axes=axes, zero_point=int() as zero_point) if axes:
                first, *_, last = sorted(axis % len(shape) for axis in (*axes, *axes))
                parts = shape[:first], shape[first : last + 1], shape[last + 1 :]
                batch, count, channels = map(math.prod, parts)
                if channels == 1 or len({axis % len(shape) for axis in axes}) <= last - first:
                    raise StaysOnHost("the chip sums only over neighbouring axes before the last")
                layer = Layer(
                    "sum", 1, Slide(batch, batch), Slide(count, 1, count), channels, channels
                )
                return self._plain(layer, x, zero_point)
            case Requantize(output=output) if output.dtype in BYTES:
                return self._plain(flat_layer(self._chip, shape), x, 0)
        return None

    def windowed(
        self, kind: Literal["conv", "sum", "max_pool"], x: Buffer, windows: Sequence[Window]
    ) -> Layer:
        batch, *image, channels = self._graph.types[x].shape
        if len(windows) > 2:
            raise StaysOnHost("the chip's windows slide along at most two axes")
        slides = [
            Slide(extent, w.positions(extent), w.taps, w.stride, w.dilation, w.before)
            for w, extent in zip(windows, image, strict=True)
        ]
        rows, columns = [Slide(1, 1), *slides][-2:]
        return Layer(kind, batch, rows, columns, channels, channels)

    def _convolution(
        self, x: Buffer, zero_point: int, weights: Array, windows: Sequence[Window]
    ) -> LayerSums:
        padding = self._producers.get(x)
        pad = padding.operator if padding and isinstance(padding.operator, Pad) else None
        if (
            padding
            and pad
            and pad.fill == zero_point
            and not any((*pad.amounts[0], *pad.amounts[-1]))
        ):
            x, pairs = padding.operands[0], zip(windows, pad.amounts[1:-1], strict=True)
            windows = [replace(w, before=w.before + a, after=w.after + b) for w, (a, b) in pairs]
        layer = replace(self.windowed("conv", x, windows), filters=len(weights))
        weights = weights.reshape(*weights.shape[:2], layer.y.taps, layer.x.taps)
        groups = layer.channels // weights.shape[1]
        if groups == layer.channels == layer.filters > 1 and self._chip.channel_width:
            layer = replace(layer, kind="depthwise")
        elif groups > 1:
            if weights.size * groups > _MOST_FILLED_WEIGHTS:
                raise StaysOnHost(f"its {groups} groups are too many to fill up with zeros")
            group = np.arange(layer.filters) // (layer.filters // groups)
            is_own = (group[:, None] == np.arange(groups))[:, :, None, None, None]
            weights = (weights[:, None] * is_own).reshape(layer.filters, -1, *weights.shape[2:])
        return self._products(layer, x, zero_point, weights)

    def _products(self, layer: Layer, x: Buffer, zero_point: int, weights: Array) -> LayerSums:
        """Weights that are wider than a byte are cut into parts that add up to them."""
        passes = max(-(-int(weights.max()) // 127), -(int(weights.min()) // 128), 1)
        parts = np.stack([(weights + number) // passes for number in range(passes)])
        fill = zero_point + self.offset(self._graph.types[x].dtype)
        bias = -fill * weights.sum(axis=(1, 2, 3), dtype=np.int64)
        layer = replace(layer, passes=passes, fill=fill * (layer.y.is_padded or layer.x.is_padded))
        return LayerSums(layer, x, parts.astype(np.int8), bias)

    def _plain(self, layer: Layer, x: Buffer, zero_point: int) -> LayerSums:
        ones = np.ones((1, 1, layer.y.taps, layer.x.taps), np.int16)
        return replace(self._products(layer, x, zero_point, ones), weights=np.ones(1, np.int8))
