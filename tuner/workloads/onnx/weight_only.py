"""Constants that a DequantizeLinear turns into the weights of float operators."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from search_spaces.ir import Buffer
from tuner.graph.errors import Unsupported, require
from tuner.graph.integer.packed import PackedMatrix
from tuner.graph.integer.scales import Array
from tuner.graph.operators.packed import PackedGather, PackedMatMul
from tuner.workloads.onnx.node import OnnxNode

_PACKABLE = ("int4", "uint4", "int8", "uint8")


@dataclass(frozen=True, eq=False)
class BlockScaling:
    """The scales and zero points of a constant, with an axis for each of its own.

    Along each axis, `blocks` neighbouring elements share a scale.
    """

    scales: Array
    zeros: Array
    blocks: tuple[int, ...]

    @classmethod
    def of(
        cls, shape: Sequence[int], scales: Array, zeros: Array, axis: int, block: int
    ) -> "BlockScaling":
        blocks = [max(extent, 1) for extent in shape]
        if scales.size > 1:
            require(-len(shape) <= axis < len(shape), f"the axis {axis} is outside {tuple(shape)}")
            blocks = [1] * len(shape) if block > 0 else blocks
            blocks[axis] = max(block, 1)
        counts = tuple(
            max(-(-extent // size), 1) for extent, size in zip(shape, blocks, strict=True)
        )
        fits = (
            scales.shape == counts if block and scales.size > 1 else scales.size == np.prod(counts)
        )
        require(fits, f"it has {scales.size} scales for axis {axis} of {tuple(shape)}")
        require(
            zeros.size in (1, scales.size), f"{scales.size} scales and {zeros.size} zero points"
        )
        spread = np.broadcast_to(zeros.ravel(), scales.size).reshape(counts)
        return cls(scales.reshape(counts), spread, tuple(blocks))

    def quantize(self, values: Array) -> Array:
        """As QuantizeLinear does, to the type of the zero points."""
        scales, zeros = self.scales, self.zeros.astype(np.float32)
        for axis, size in enumerate(self.blocks):
            if scales.shape[axis] > 1:
                at = np.arange(values.shape[axis]) // size
                scales, zeros = scales.take(at, axis), zeros.take(at, axis)
        limits = ml_dtypes.iinfo(self.zeros.dtype)  # type: ignore[no-untyped-call]
        with np.errstate(all="ignore"):
            whole = np.clip(np.rint(values / scales) + zeros, limits.min, limits.max)
            return np.asarray(whole.astype(np.int32).astype(self.zeros.dtype))


@dataclass(frozen=True, eq=False)
class QuantizedWeights:
    """A constant of integers, with the scaling that makes real numbers of them."""

    values: Array
    scaling: BlockScaling

    def transposed(self, order: Sequence[int]) -> "QuantizedWeights":
        old = self.scaling
        blocks = tuple(old.blocks[axis] for axis in order)
        scaling = BlockScaling(old.scales.transpose(order), old.zeros.transpose(order), blocks)
        return replace(self, values=self.values.transpose(order), scaling=scaling)

    def packed(self) -> PackedMatrix:
        """Raises Unsupported unless it is a matrix with a scale for each block of each row."""
        scaling = self.scaling
        if self.values.ndim != 2 or str(self.values.dtype) not in _PACKABLE or not self.values.size:
            raise Unsupported("that is no matrix of 4 or 8 bits")
        if len(scaling.scales) not in (1, len(self.values)):
            raise Unsupported("with blocks across its rows")
        return PackedMatrix.of(self.values, scaling.scales, scaling.zeros, scaling.blocks[1])


@dataclass(frozen=True, eq=False)
class PackedLayer:
    """A MatMul, Gemm or Gather on packed weights. Its node has the operator's other inputs."""

    name: str
    weights: PackedMatrix
    alpha: float = 1.0
    beta: float = 1.0
    transposes_input: bool = False

    def convert(self, node: OnnxNode) -> Buffer:
        builder, dtype = node.builder, str(self.weights.scales.dtype)
        if self.name == "Gather":
            return node.narrow(builder.add(PackedGather(self.weights), node.tensor()), dtype)
        x = builder.transpose(node.wide(), (1, 0)) if self.transposes_input else node.wide()
        result = builder.add(PackedMatMul(self.weights), x)
        result = result if self.alpha == 1 else node.apply("Mul", result, self.alpha)
        if node.has(1) and self.beta:
            bias = node.wide(1) if self.beta == 1 else node.apply("Mul", node.wide(1), self.beta)
            result = node.apply("Add", result, bias)
        return node.narrow(result)
