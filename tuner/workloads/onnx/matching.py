"""Finds the integer layers of a quantized ONNX graph, and puts a node of ours in place of each.

A layer is `DequantizeLinear -> operator -> [Relu or Clip] -> QuantizeLinear`, or a product or a
Gather of quantized constants. An operator that the model does not wrap so is a float operator, and
stays one. So does one that has no integer kernel, which is then listed.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from tuner.graph.errors import Unsupported, require
from tuner.graph.integer.scales import Array
from tuner.workloads.onnx.kernels import KERNELS
from tuner.workloads.onnx.layer import Quantization, QuantizedLayer
from tuner.workloads.onnx.matches import LAYER_NODE, Matches
from tuner.workloads.onnx.model_file import array_in, names_read
from tuner.workloads.onnx.node import dtype_named
from tuner.workloads.onnx.qoperators import QOPERATORS, spelled_out
from tuner.workloads.onnx.upsampling import NODE_KERNELS
from tuner.workloads.onnx.weight_only import BlockScaling, PackedLayer, QuantizedWeights

QUANTIZING_OPERATORS = QOPERATORS | {"QuantizeLinear", "DequantizeLinear"}
PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_CONSTANT_TYPES = ("int4", "uint4", "int8", "uint8", "int16", "uint16")
# Each element of their result is one of their first input, so they can run on its integers.
MOVERS = {
    *("DepthToSpace", "Expand", "Flatten", "Gather", "GlobalMaxPool", "MaxPool", "ReduceMax"),
    *("ReduceMin", "Reshape", "Resize", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze"),
}


def match_layers(graph: Any, opset: int, constants: dict[str, Any]) -> Matches:
    """Changes the graph, and adds to `constants`. Raises Malformed for invalid quantization."""
    if not any(node.op_type in QUANTIZING_OPERATORS for node in graph.node):
        return Matches()
    matcher = _Matcher(graph, opset, constants)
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

    def __init__(self, graph: Any, opset: int, constants: dict[str, Any]) -> None:
        self.matches, self._opset, self._constants = Matches(), opset, constants
        self._outputs = {output.name for output in graph.output}
        self._nodes = [part for node in graph.node for part in spelled_out(node)]
        self._qoperators = {
            part.output[0]
            for node in graph.node
            if node.op_type in QOPERATORS
            for part in spelled_out(node)
        }
        self._readers: dict[str, list[Any]] = defaultdict(list)
        self._stored: dict[str, _Stored] = {}
        self._weights: dict[str, QuantizedWeights] = {}
        self._absorbed: set[str] = set()
        for node in self._nodes:
            for name in node.input:
                self._readers[name].append(node)
            if node.op_type == "Constant" and "value" in _attributes(node):
                constants[node.output[0]] = array_in(_attributes(node)["value"])
            elif node.op_type == "Identity" and node.input[0] in constants:
                constants[node.output[0]] = constants[node.input[0]]
        self._fixed = set(constants)

    def rewritten(self) -> list[Any]:
        nodes = []
        for node in self._nodes:
            if self._fixed.issuperset(filter(None, node.input)):
                self._fixed.update(node.output)
            try:
                nodes += [] if self._absorbed.intersection(node.output) else self._replacing(node)
            except Unsupported as form:
                # Any other node can be read as it stands.
                if node.output[0] in self._qoperators:
                    self.matches.refused[node.output[0]] = str(form)
                nodes.append(node)
        needed, kept = set(self._outputs), []
        for node in reversed(nodes):
            is_spare = node.op_type == LAYER_NODE or node.output[0] in self._weights
            if needed.intersection(node.output) or not is_spare:
                needed.update(names_read(node))
                kept.append(node)
        return [type(node).FromString(node.SerializeToString()) for node in reversed(kept)]

    def _replacing(self, node: Any) -> list[Any]:
        name, inputs = node.op_type, list(filter(None, node.input))
        stored = [self._stored.get(value) for value in inputs]
        if name in ("QuantizeLinear", "DequantizeLinear", "Cast") and self._folded(node):
            return []
        if name == "DequantizeLinear":
            return self._dequantizing(_Stored(inputs[0], self._quantization(node)), node)
        if name == "QuantizeLinear":
            before = stored[0].quantization if stored[0] else None
            layer = QuantizedLayer(
                "Identity" if before else name, {}, (before,), self._quantization(node)
            )
            return [self._node(layer, [stored[0].name if stored[0] else inputs[0]], node)]
        if name == "Transpose" and inputs[0] in self._weights:
            return self._transposing(node, stored[0])
        is_single = bool(stored and stored[0] and stored[0].quantization.scales.size == 1)
        if name == "Gather" and inputs[0] in self._weights and not is_single:
            return self._weight_only(node, 0)
        if name in PRODUCTS and inputs[1:2] and inputs[1] in self._weights and not all(stored[:2]):
            return self._weight_only(node, 1)
        if not any(stored):
            return [node]
        if name == "Shape" and stored[0]:
            return [_reading(node, stored[0].name, node.output)]
        is_smooth = _attributes(node).get("mode", b"nearest") in (b"linear", b"cubic")
        if name in MOVERS and stored[0] and is_single and not is_smooth:
            return self._moving(node, stored[0])
        return self._computing(node, inputs, stored)

    def _folded(self, node: Any) -> bool:
        """Quantizes a constant now, as training leaves it, and notes each quantized constant."""
        if not all(name in self._constants for name in filter(None, node.input)):
            return False
        values, attributes = self._constants[node.input[0]], _attributes(node)
        if node.op_type == "Cast":  # PyTorch casts the integers to the type that they have
            if is_same := dtype_named(attributes.get("to", 0)) == str(values.dtype):
                self._constants[node.output[0]] = values
            return is_same
        is_quantizing, (scales, zeros) = node.op_type == "QuantizeLinear", self._scaling(node)
        dtype = dtype_named(attributes.get("output_dtype") or TensorProto.UINT8)
        zeros = np.zeros((), dtype if is_quantizing else values.dtype) if zeros is None else zeros
        is_known = attributes.keys() <= {"axis", "block_size", "saturate"} or is_quantizing
        if not is_known or str(zeros.dtype) not in _CONSTANT_TYPES or "like" in attributes:
            return False
        axis, block = attributes.get("axis", 1), attributes.get("block_size", 0)
        scaling = BlockScaling.of(values.shape, scales, zeros, axis, block)
        if is_quantizing:
            self._constants[node.output[0]] = scaling.quantize(values)
        else:
            self._weights[node.output[0]] = QuantizedWeights(values, scaling)
        return is_quantizing

    def _dequantizing(self, source: _Stored, like: Any) -> list[Any]:
        self._stored[like.output[0]] = source
        layer = QuantizedLayer("DequantizeLinear", {}, (source.quantization,), None)
        return [self._node(layer, [source.name], like)]

    def _transposing(self, node: Any, source: _Stored | None) -> list[Any]:
        """The scales of a constant's channels go with their axis."""
        weights = self._weights[node.input[0]]
        axes = list(range(weights.values.ndim))
        order = _attributes(node).get("perm", axes[::-1])
        if sorted(order) != axes:
            return [node]
        self._weights[node.output[0]] = weights = weights.transposed(order)
        if source is None or not axes:
            return [node]
        self._constants[name := f"{node.output[0]}/integers"] = weights.values
        axis = order.index(source.quantization.axis % len(axes))
        return self._dequantizing(_Stored(name, replace(source.quantization, axis=axis)), node)

    def _weight_only(self, node: Any, position: int) -> list[Any]:
        name, attributes = node.op_type, _attributes(node)
        weights = self._weights[node.input[position]]
        try:
            if (
                "Conv" in name
                or weights.values.ndim != 2
                or attributes.get("axis", 0) not in (0, -2)
            ):
                raise Unsupported("")
            has_columns = name != "Gather" and not attributes.get("transB")
            matrix = (weights.transposed((1, 0)) if has_columns else weights).packed()
        except Unsupported:
            self.matches.widened[name] += 1
            return [node]
        factors = attributes.get("alpha", 1.0), attributes.get("beta", 1.0)
        layer = PackedLayer(name, matrix, *factors, bool(attributes.get("transA")))
        return [self._node(layer, [*node.input[:position], *node.input[position + 1 :]], node)]

    def _moving(self, node: Any, source: _Stored) -> list[Any]:
        results = list(node.output[:1] if node.op_type == "MaxPool" else node.output)
        moved = [f"{name}/integers" for name in results]
        nodes = [_reading(node, source.name, [*moved, *node.output[len(moved) :]])]
        for name, integers in zip(results, moved, strict=True):
            like = helper.make_node("", [], [name])
            nodes += self._dequantizing(_Stored(integers, source.quantization), like)
        return nodes

    def _computing(self, node: Any, inputs: list[str], stored: list[_Stored | None]) -> list[Any]:
        name, (tail, bounds) = node.op_type, self._tail(node)
        is_product = name in (*PRODUCTS, "Einsum")
        varying = [s for value, s in zip(inputs, stored, strict=True) if value not in self._fixed]
        if is_product and not all(stored[:2]):
            return [node]
        has_float_operand = name in ("Add", "Concat", "Mul", "Sub") and not all(stored)
        if not is_product and (not tail or not all(varying) or has_float_operand):
            return [node]
        kernel = "Identity" if name in ("Relu", "Clip") else name
        if kernel not in KERNELS and kernel not in NODE_KERNELS:
            self.matches.in_float[name] += 1
            return [node]
        result = self._quantization(tail[-1]) if tail else None
        self._absorbed.update(later.output[0] for later in tail)
        attributes = {"opset": self._opset} | _attributes(node)
        quantizations = tuple(s.quantization if s else None for s in stored)
        layer = QuantizedLayer(kernel, attributes, quantizations, result, bounds, node)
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
                return (tail, bounds) if self._is_plain(node) else ([], (-math.inf, math.inf))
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

    def _is_plain(self, node: Any) -> bool:
        try:
            return self._quantization(node).scales.size == 1
        except Unsupported:
            return False

    def _scaling(self, node: Any) -> tuple[Array, Array | None]:
        """The scales, and the zero points if it has any."""
        where = f"the {node.op_type} of {node.input[0]}"
        require(len(node.input) > 1 and node.input[1], f"{where} has no scale")
        scales = self._constant(node.input[1], "a scale")
        # A block's scale is negative where its largest weight is positive, and 0 if all are 0.
        is_valid = np.isfinite(scales) & ((scales > 0) | bool(_attributes(node).get("block_size")))
        require(
            is_valid.all() and scales.size, f"{where} has a scale that is not a positive number"
        )
        if len(node.input) < 3 or not node.input[2]:
            return scales, None
        zeros = self._constant(node.input[2], "a zero point")
        fault = f"{where} has {scales.size} scales and {zeros.size} zero points"
        require(zeros.size in (1, scales.size), fault)
        return scales, zeros

    def _quantization(self, node: Any) -> Quantization:
        """Raises Unsupported for one that no integer layer takes."""
        attributes, (scales, zeros) = _attributes(node), self._scaling(node)
        known = {"axis", "like", "saturate", *["output_dtype"] * (node.op_type == "QuantizeLinear")}
        if (
            any(attributes[name] for name in attributes.keys() - known)
            or scales.dtype != np.float32
        ):
            raise Unsupported("with blocks, or scales other than float32")
        if (values := self._constants.get(node.input[0])) is not None and zeros is None:
            zeros = np.zeros((), values.dtype) if node.op_type == "DequantizeLinear" else None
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
        if zeros is not None:
            spread = np.broadcast_to(zeros.ravel().astype(np.int64), scales.size)
            found = replace(found, zero_points=spread, dtype=str(zeros.dtype))
        allowed = (None, "int8", "uint8", *["int32"] * (node.op_type == "DequantizeLinear"))
        if found.dtype not in allowed:
            raise Unsupported(f"on {found.dtype}")
        return found

    def _constant(self, name: str, what: str) -> Array:
        if name not in self._constants:
            raise Unsupported(f"with {what} that the model computes")
        return np.asarray(self._constants[name])

    def _node(self, layer: QuantizedLayer | PackedLayer, inputs: Sequence[str], like: Any) -> Any:
        self.matches.layers.append(layer)
        position = len(self.matches.layers) - 1
        return helper.make_node(LAYER_NODE, inputs, like.output[:1], like.name, layer=position)


def _reading(node: Any, first: str, outputs: Sequence[str]) -> Any:
    copy = helper.make_node(node.op_type, [first, *node.input[1:]], outputs, node.name)
    copy.attribute.extend(node.attribute)
    return copy


def _attributes(node: Any) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}
