"""The quantized layers that were found in an ONNX graph, and the converter of their nodes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from search_spaces.ir import Buffer
from tuner.graph.errors import Unsupported
from tuner.workloads.onnx.kernels import KERNELS
from tuner.workloads.onnx.layer import QuantizedLayer
from tuner.workloads.onnx.node import OnnxNode
from tuner.workloads.onnx.spelled import as_spelled
from tuner.workloads.onnx.upsampling import NODE_KERNELS
from tuner.workloads.onnx.weight_only import PackedLayer

#: The type of our nodes. Their attribute `layer` is a position in `Matches.layers`.
LAYER_NODE = "IntegerLayer"


@dataclass(frozen=True)
class Matches:
    """The layers that were found, and why a node is refused, by its first output.

    `in_float` counts the operators that have no integer kernel, and `widened` those whose quantized
    weights cannot stay packed.
    """

    layers: list[QuantizedLayer | PackedLayer] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    in_float: Counter[str] = field(default_factory=Counter)
    widened: Counter[str] = field(default_factory=Counter)

    def operator_of(self, node: Any) -> str:
        return self.layers[node.attribute[0].i].name

    def convert(self, node: OnnxNode, *, layer: int) -> Buffer:
        """The converter of our nodes."""
        if isinstance(found := self.layers[layer], PackedLayer):
            return found.convert(node)
        try:
            for position, quantization in enumerate(found.inputs[:2]):
                is_bytes = node.dtype(position) in ("int8", "uint8")
                if quantization and not is_bytes and found.name != "DequantizeLinear":
                    raise Unsupported(f"on {node.dtype(position)}")
            if found.name in NODE_KERNELS:
                return NODE_KERNELS[found.name](node, found)
            return KERNELS[found.name](node.builder, found, node.tensors())
        except Unsupported as form:
            if found.spelled is not None:
                self.in_float[f"{found.spelled.op_type} {form}"] += 1
            return as_spelled(node, found)

    def remarks(self) -> Iterator[str]:
        """What a user should know of the precision in which the model runs."""
        if self.in_float:
            yield (
                "these operators have no integer kernel, and run in float32 between the file's own "
                f"dequantization and quantization: {_listed(self.in_float)}"
            )
        if self.widened:
            names = _listed(self.widened)
            yield f"the quantized weights of these operators are stored as floats: {names}"


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name} ({count})" for name, count in sorted(counts.items()))
