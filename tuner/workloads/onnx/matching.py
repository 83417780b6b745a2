"""Finds the integer layers of a quantized ONNX graph, and puts a node of ours in place of each.

A layer is `DequantizeLinear -> operator -> [Relu or Clip] -> QuantizeLinear`. An operator that
the model does not wrap so is a float operator, and stays one.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from search_spaces import ir
from search_spaces.ir import Buffer
from tuner.graph.errors import Unsupported, require
from tuner.graph.integer.scales import Array
from tuner.workloads.onnx.kernels import KERNELS
from tuner.workloads.onnx.layer import Quantization, QuantizedLayer
from tuner.workloads.onnx.model_file import names_read
from tuner.workloads.onnx.node import OnnxNode
from tuner.workloads.onnx.qoperators import QOPERATORS, spelled_out

#: The type of our nodes. Their attribute `layer` is a position in `Matches.layers`.
LAYER_NODE = "IntegerLayer"
QUANTIZING_OPERATORS = QOPERATORS | {"QuantizeLinear", "DequantizeLinear"}
PRODUCTS = ("Conv", "Gemm", "MatMul")
# Each element of their result is one of their first input, so they can run on its integers.
MOVERS = {
    *("DepthToSpace", "Expand", "Flatten", "Gather", "GlobalMaxPool", "MaxPool", "ReduceMax"),
    *("ReduceMin", "Reshape", "Resize", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze"),
}


@dataclass(frozen=True)
class Matches:
    """The integer layers that were found, and why a node is refused, by its first output."""

    layers: list[QuantizedLayer]
    refused: dict[str, str]

    def operator_of(self, node: Any) -> str:
        return self.layers[_attributes(node)["layer"]].name

    def convert(self, node: OnnxNode, *, layer: int) -> Buffer:
        """The converter of our nodes."""
        found, tensors = self.layers[layer], node.tensors()
        try:
            for tensor, quantization in zip(tensors[:2], found.inputs, strict=False):
                is_bytes = ir.dtype_of(tensor) in ("int8", "uint8")
                if quantization and not is_bytes and found.name != "DequantizeLinear":
                    raise Unsupported(f"on {ir.dtype_of(tensor)}")
            return KERNELS[found.name](node.builder, found, tensors)
        except Unsupported as form:
            raise Unsupported(f"quantized, {form}") from None


def match_layers(graph: Any, opset: int) -> Matches:
    """Changes the graph. Raises Malformed for quantization data that is not valid."""
    if not any(node.op_type in QUANTIZING_OPERATORS for node in graph.node):
        return Matches([], {})
    matcher = _Matcher(graph, opset)
    nodes = matcher.rewritten()
    del graph.node[:]
    graph.node.extend(nodes)
    return matcher.matches


@dataclass(frozen=True)
class _Stored:
    """A float value that is these integers."""

    name: str
    quantization: Quantization


class _Matcher:
    """One walk over a graph's nodes that replaces its integer layers."""

    def __init__(self, graph: Any, opset: int) -> None:
        self.matches, self._opset = Matches([], {}), opset
        self._outputs = {output.name for output in graph.output}
        self._nodes = [part for node in graph.node for part in spelled_out(node)]
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._readers: dict[str, list[Any]] = defaultdict(list)
        self._stored: dict[str, _Stored] = {}
        self._absorbed: set[str] = set()
        for node in self._nodes:
            for name in node.input:
                self._readers[name].append(node)
            if node.op_type == "Constant" and "value" in _attributes(node):
                self._tensors[node.output[0]] = _attributes(node)["value"]
            elif node.op_type == "Identity" and node.input[0] in self._tensors:
                self._tensors[node.output[0]] = self._tensors[node.input[0]]
        self._fixed = set(self._tensors)

    def rewritten(self) -> list[Any]:
        nodes = []
        for node in self._nodes:
            if self._fixed.issuperset(filter(None, node.input)):
                self._fixed.update(node.output)
            try:
                nodes += [] if self._absorbed.intersection(node.output) else self._replacing(node)
            except Unsupported as form:
                self.matches.refused[node.output[0]] = str(form)
                nodes.append(node)
        needed, kept = set(self._outputs), []
        for node in reversed(nodes):
            if needed.intersection(node.output) or node.op_type != LAYER_NODE:
                needed.update(names_read(node))
                kept.append(node)
        return [type(node).FromString(node.SerializeToString()) for node in reversed(kept)]

    def _replacing(self, node: Any) -> list[Any]:
        name, inputs = node.op_type, list(filter(None, node.input))
        stored = [self._stored.get(value) for value in inputs]
        if name == "DequantizeLinear":
            source = self._stored[node.output[0]] = _Stored(inputs[0], self._quantization(node))
            return [
                self._node(QuantizedLayer(name, {}, (source.quantization,), None), inputs[:1], node)
            ]
        if name == "QuantizeLinear":
            before = stored[0].quantization if stored[0] else None
            layer = QuantizedLayer(
                "Identity" if before else name, {}, (before,), self._quantization(node)
            )
            return [self._node(layer, [stored[0].name if stored[0] else inputs[0]], node)]
        if not any(stored):
            return [node]
        if name == "Shape" and stored[0]:
            return [_reading(node, stored[0].name, node.output)]
        is_smooth = _attributes(node).get("mode", b"nearest") in (b"linear", b"cubic")
        if (
            name in MOVERS
            and stored[0]
            and stored[0].quantization.scales.size == 1
            and not is_smooth
        ):
            return self._moving(node, stored[0])
        return self._computing(node, inputs, stored)

    def _moving(self, node: Any, source: _Stored) -> list[Any]:
        results = list(node.output[:1] if node.op_type == "MaxPool" else node.output)
        moved = [f"{name}/integers" for name in results]
        nodes = [_reading(node, source.name, [*moved, *node.output[len(moved) :]])]
        for name, integers in zip(results, moved, strict=True):
            self._stored[name] = _Stored(integers, source.quantization)
            layer = QuantizedLayer("DequantizeLinear", {}, (source.quantization,), None)
            nodes.append(self._node(layer, [integers], helper.make_node("", [], [name])))
        return nodes

    def _computing(self, node: Any, inputs: list[str], stored: list[_Stored | None]) -> list[Any]:
        name, (tail, bounds) = node.op_type, self._tail(node)
        is_product = name in (*PRODUCTS, "ConvTranspose", "Einsum")
        varying = [s for value, s in zip(inputs, stored, strict=True) if value not in self._fixed]
        if is_product and not all(stored[:2]):
            if any(
                value in self._fixed and s for value, s in zip(inputs[:2], stored, strict=False)
            ):
                raise Unsupported("with quantized weights and float inputs")
            return [node]
        has_float_operand = name in ("Add", "Concat", "Mul", "Sub") and not all(stored)
        if not is_product and (not tail or not all(varying) or has_float_operand):
            return [node]
        kernel = "Identity" if name in ("Relu", "Clip") else name
        if kernel not in KERNELS:
            raise Unsupported("quantized")
        result = self._quantization(tail[-1]) if tail else None
        self._absorbed.update(later.output[0] for later in tail)
        attributes = {"opset": self._opset} | _attributes(node)
        quantizations = tuple(s.quantization if s else None for s in stored)
        layer = QuantizedLayer(kernel, attributes, quantizations, result, bounds)
        sources = [s.name if s else value for value, s in zip(inputs, stored, strict=True)]
        return [self._node(layer, sources, tail[-1] if tail else node)]

    def _tail(self, node: Any) -> tuple[list[Any], tuple[float, float]]:
        """The activations and the QuantizeLinear that alone read a result, and the bounds."""
        tail, bounds = [], self._bounds(node) or (-math.inf, math.inf)
        while len(readers := self._readers[node.output[0]]) == 1:
            if node.output[0] in self._outputs:
                break
            tail.append(node := readers[0])
            if node.op_type == "QuantizeLinear":
                return tail, bounds
            if (narrower := self._bounds(node)) is None:
                break
            low, high = np.clip(bounds, *narrower)
            bounds = float(low), float(high)
        return [], (-math.inf, math.inf)

    def _bounds(self, node: Any) -> tuple[float, float] | None:
        if node.op_type == "Relu":
            return 0, math.inf
        if node.op_type != "Clip":
            return None
        names, attributes = [*node.input[1:], "", ""], _attributes(node)
        low, high = (
            self._constant(name, "bounds").item() if name else attributes.get(end, default)
            for name, end, default in zip(
                names, ("min", "max"), (-math.inf, math.inf), strict=False
            )
        )
        return low, high

    def _quantization(self, node: Any) -> Quantization:
        attributes, where = _attributes(node), f"the {node.op_type} of {node.input[0]}"
        require(len(node.input) > 1 and node.input[1], f"{where} has no scale")
        scales = self._constant(node.input[1], "a scale")
        if attributes.get("block_size") or scales.dtype != np.float32:
            raise Unsupported("with blocks, or scales other than float32")
        is_positive = (np.isfinite(scales) & (scales > 0)).all() and scales.size
        require(is_positive, f"{where} has a scale that is not a positive number")
        is_open = node.op_type == "DequantizeLinear" or attributes.get("like")
        default = helper.tensor_dtype_to_np_dtype(
            attributes.get("output_dtype") or TensorProto.UINT8
        )
        found = Quantization(
            scales.astype(np.float64),
            np.zeros(scales.shape, np.int64),
            attributes.get("axis", 1),
            None if is_open else str(default),
        )
        if len(node.input) > 2 and node.input[2]:
            zeros = self._constant(node.input[2], "a zero point")
            fault = f"{where} has {scales.size} scales and {zeros.size} zero points"
            require(zeros.size in (1, scales.size), fault)
            spread = np.broadcast_to(zeros.ravel().astype(np.int64), scales.size)
            found = replace(found, zero_points=spread, dtype=str(zeros.dtype))
        allowed = (None, "int8", "uint8", *["int32"] * (node.op_type == "DequantizeLinear"))
        if found.dtype not in allowed:
            raise Unsupported(f"on {found.dtype}")
        return found

    def _constant(self, name: str, what: str) -> Array:
        if name not in self._tensors:
            raise Unsupported(f"with {what} that the model computes")
        return numpy_helper.to_array(self._tensors[name])

    def _node(self, layer: QuantizedLayer, inputs: Sequence[str], like: Any) -> Any:
        self.matches.layers.append(layer)
        position = len(self.matches.layers) - 1
        return helper.make_node(LAYER_NODE, inputs, like.output[:1], like.name, layer=position)


def _reading(node: Any, first: str, outputs: Sequence[str]) -> Any:
    copy = helper.make_node(node.op_type, [first, *node.input[1:]], outputs, node.name)
    copy.attribute.extend(node.attribute)
    return copy


def _attributes(node: Any) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}
