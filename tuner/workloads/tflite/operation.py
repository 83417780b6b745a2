"""One operator of a TFLite model while it is being read: its operands, options and windows."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import tflite

from search_spaces import ir
from search_spaces.ir import Buffer
from tuner.graph.builder import GraphBuilder
from tuner.graph.errors import Malformed, Unsupported, require
from tuner.graph.integer.scales import Array
from tuner.graph.operators.products import Conv, ZeroPoints
from tuner.graph.operators.transposed import ConvTranspose
from tuner.graph.shapes import Window, axes_within, check_product
from tuner.workloads.tflite.model import OperatorInfo, TensorInfo, names_in

ACTIVATION_BOUNDS = {
    "NONE": (-math.inf, math.inf),
    "RELU": (0.0, math.inf),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "RELU_0_TO_1": (0.0, 1.0),
}


@dataclass(frozen=True, eq=False)
class TfliteOperation:
    """One operator of the file, with the values that its tensors have in the graph."""

    builder: GraphBuilder
    info: OperatorInfo
    values: Mapping[TensorInfo, Buffer]

    @property
    def result(self) -> TensorInfo:
        return self.info.outputs[0]

    def has(self, position: int) -> bool:
        return position < len(self.info.inputs) and self.info.inputs[position] is not None

    def operand(self, position: int) -> TensorInfo:
        if position >= len(self.info.inputs) or (tensor := self.info.inputs[position]) is None:
            raise Malformed(f"its input {position} is missing")
        return tensor

    def tensor(self, position: int) -> Buffer:
        return self.values[self.operand(position)]

    def shape(self, position: int) -> tuple[int, ...]:
        return ir.shape_of(self.tensor(position))

    def constant(self, position: int, what: str) -> Array:
        if (data := self.builder.data_of(self.tensor(position))) is None:
            self.builder.require_no_ranges(self.tensor(position))
            raise Unsupported(f"with {what} computed from an input")
        return data

    def integers(self, position: int, what: str) -> list[int]:
        sizes = self.builder.sizes_of(self.tensor(position))
        data = self.constant(position, what) if sizes is None else sizes
        require(data.dtype.kind in "iuO", f"it has {what} of {data.dtype}")
        return data.ravel().tolist()

    def option(self, name: str, default: Any = None) -> Any:
        value = self.info.options.get(name, default)
        require(value is not None, f"its option {name} is missing")
        return value

    @property
    def activation(self) -> str:
        code = self.option("FusedActivationFunction", 0)
        return names_in(tflite.ActivationFunctionType).get(code, "an unknown activation")

    @property
    def bounds(self) -> tuple[float, float]:
        """Those of the fused activation, or of the operator if it is one."""
        name = self.info.name if self.info.name in ACTIVATION_BOUNDS else self.activation
        if name not in ACTIVATION_BOUNDS:
            raise Unsupported(f"fused with {name}")
        return ACTIVATION_BOUNDS[name]

    def windows(self, taps: Sequence[int] = ()) -> tuple[Window, Window]:
        """Over the first input. A pooling has its `taps` among its options."""
        taps = taps or (self.option("FilterHeight"), self.option("FilterWidth"))
        require(len(self.shape(0)) == 4, f"its input {self.shape(0)} is not an image")
        return self._windows(taps, self.shape(0)[1:3])

    def convolution(self, zero_points: ZeroPoints | None = None) -> Buffer:
        """The sums of a convolution of any kind, without its bias."""
        x, w = self.tensor(0), self.filters()
        taps = ir.shape_of(w)[2:]
        if self.info.name != "TRANSPOSE_CONV":
            return self.builder.add(Conv(self.windows(taps), zero_points), x, w)
        shape = self.integers(3, "a shape")
        is_image = len(shape) == len(self.shape(0)) == 4 and min(shape[1:]) > 0
        require(is_image, "its input or its result is not an image")
        # The padding is that of the convolution which leads back from the result.
        windows = [
            replace(each, after=(extent - 1) * each.stride + each.taps - each.before - size)
            for each, extent, size in zip(
                self._windows(taps, shape[1:3]), self.shape(0)[1:3], shape[1:3], strict=True
            )
        ]
        return self.builder.add(ConvTranspose(tuple(windows), zero_points), x, w)

    def _windows(self, taps: Sequence[int], extents: Sequence[int]) -> tuple[Window, Window]:
        def window(axis: int, letter: str) -> Window:
            stride, extent = self.option(f"Stride{letter}"), extents[axis]
            dilation = self.option(f"Dilation{letter}Factor", 1)
            require(stride > 0, "its stride is not positive")
            reach = (extent - 1) // stride * stride + (taps[axis] - 1) * dilation + 1
            total = max(reach - extent, 0) * (self.option("Padding") == tflite.Padding.SAME)
            return Window(taps[axis], stride, dilation, total // 2, total - total // 2)

        return window(0, "H"), window(1, "W")

    def filters(self) -> Buffer:
        """A convolution's weights as OIHW."""
        weights = self.constant(1, "weights")
        require(weights.ndim == 4, f"its weights {weights.shape} do not have 4 axes")
        order = (3, 0, 1, 2) if self.info.name == "DEPTHWISE_CONV_2D" else (0, 3, 1, 2)
        return self.builder.constant(weights.transpose(order))

    def rows(self) -> Buffer:
        """The input of a fully connected layer, with as many columns as its weights have."""
        require(len(self.shape(1)) == 2, f"its weights {self.shape(1)} are not a matrix")
        if self.option("WeightsFormat", 0):
            raise Unsupported("with shuffled weights")
        leading = self.shape(0)[:-1] if self.option("KeepNumDims", False) else ()
        return self.builder.reshape(self.tensor(0), [*(leading or [-1]), self.shape(1)[1]])

    def matrices(self) -> list[Buffer]:
        """The factors of a batched product, transposed where the options say so."""
        factors = []
        for position, option in enumerate(("AdjX", "AdjY")):
            axes = list(range(len(self.shape(position))))
            axes[-2:] = axes[-2:][:: -1 if self.option(option, False) else 1]
            factors.append(self.builder.transpose(self.tensor(position), axes))
        check_product(*map(ir.shape_of, factors))
        return factors

    def reduced_axes(self) -> tuple[int, ...]:
        return tuple(axes_within(self.integers(1, "axes"), len(self.shape(0))))

    def without_reduced_axes(self, reduced: Buffer) -> Buffer:
        dropped = () if self.option("KeepDims", False) else self.reduced_axes()
        kept = [n for axis, n in enumerate(ir.shape_of(reduced)) if axis not in dropped]
        return self.builder.reshape(reduced, kept)


Converter: TypeAlias = Callable[[TfliteOperation], Buffer | list[Buffer]]
