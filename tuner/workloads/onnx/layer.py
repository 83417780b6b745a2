"""One operator of a quantized ONNX model, together with the quantization around it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from search_spaces import ir
from search_spaces.ir import Buffer
from tuner.graph.errors import Unsupported, require
from tuner.graph.integer.scales import Array, OutputQuantization
from tuner.graph.shapes import Window


@dataclass(frozen=True, eq=False)
class Quantization:
    """The scales and zero points of a tensor. `dtype` is None where the tensor decides it."""

    scales: Array
    zero_points: Array
    axis: int
    dtype: str | None

    @property
    def scale(self) -> float:
        if self.scales.size > 1:
            raise Unsupported("with a scale for each channel")
        return float(self.scales.item())

    @property
    def zero_point(self) -> int:
        if self.zero_points.size > 1:
            raise Unsupported("with a scale for each channel")
        return int(self.zero_points.item())

    def spread(self, shape: Sequence[int]) -> tuple[Array, Array]:
        """The scales and the zero points, to broadcast against a tensor."""
        if self.scales.size == 1:
            return self.scales.reshape(()), self.zero_points.reshape(())
        fits = -len(shape) <= self.axis < len(shape) and shape[self.axis] == self.scales.size
        require(fits, f"it has {self.scales.size} scales for axis {self.axis} of {tuple(shape)}")
        aligned = [-1, *[1] * (len(shape) - 1 - self.axis % len(shape))]
        return self.scales.reshape(aligned), self.zero_points.reshape(aligned)


@dataclass(frozen=True, eq=False)
class QuantizedLayer:
    """An operator with the quantization of its inputs and its result, or None for floats.

    `bounds` are those of a fused activation. `spelled` is the operator's own node, unless the layer
    only converts.
    """

    name: str
    attributes: Mapping[str, Any]
    inputs: tuple[Quantization | None, ...]
    result: Quantization | None
    bounds: tuple[float, float] = (-math.inf, math.inf)
    spelled: Any = None

    def operand(self, position: int) -> Quantization:
        if position >= len(self.inputs) or (found := self.inputs[position]) is None:
            raise Unsupported("on both quantized and float inputs")
        return found

    @property
    def target(self) -> Quantization:
        if self.result is None:
            raise Unsupported("with a float result")
        return self.result

    def output(self, like: Buffer) -> OutputQuantization:
        whole = OutputQuantization.of(
            self.target.dtype or ir.dtype_of(like), self.target.zero_point
        )
        return whole.within(*np.rint(np.divide(self.bounds, self.target.scale)) + whole.zero_point)

    def windows(self, image: Sequence[int], taps: Sequence[int]) -> list[Window]:
        """Always two: a signal is an image of one row."""
        count, mode = len(image), self.attributes.get("auto_pad", b"NOTSET")
        if count not in (1, 2):
            raise Unsupported(f"over {count} axes")
        strides, dilations = (self.attributes.get(n, [1] * count) for n in ("strides", "dilations"))
        pads = list(self.attributes.get("pads", [0] * 2 * count))
        is_valid = len(taps) == len(strides) == len(dilations) == count == len(pads) / 2
        require(is_valid and min(strides) > 0, "its window does not suit its input")
        windows = [Window(1)] * (2 - count)
        for i, extent in enumerate(image):
            before, after, reach = pads[i], pads[count + i], (taps[i] - 1) * dilations[i] + 1
            if mode.startswith(b"SAME"):
                total = max((extent - 1) // strides[i] * strides[i] + reach - extent, 0)
                before = (total + (mode == b"SAME_LOWER")) // 2
                after = total - before
            elif (
                self.attributes.get("ceil_mode") and (before + extent + after - reach) % strides[i]
            ):
                raise Unsupported("with ceil_mode")
            windows.append(Window(taps[i], strides[i], dilations[i], before, after))
        return windows
