"""Refuses the ONNX operators that TVM's frontend lacks, or accepts and then computes wrongly."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import tvm

from search_spaces.workarounds import onnx_operators
from tuner.workloads.onnx.matching import LAYER_NODE
from tuner.workloads.refusals import unsupported_operators
from tuner.workloads.relax.operators import static_shape

STANDARD_DOMAINS = ("", "ai.onnx")
QUANTIZED = re.compile(r"[Qq]uant|^Q[A-Z]|Integer|NBits|Bnb4")
# Alone, these are refused later, and only if they do not fold into constants.
KNOWN_ONLY_BY_NAME = ("Compress", "NonMaxSuppression", "NonZero", "TopK", "Unique")
# Attributes that the frontend ignores or misreads, with the one value that it computes.
FIXED_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "BatchNormalization": {"training_mode": 0},
    "ConvTranspose": {"output_shape": None},
    "IsInf": {"detect_negative": 1, "detect_positive": 1},
    "Resize": {"antialias": 0, "keep_aspect_ratio_policy": b"stretch", "axes": None},
}


def check_operators(graph: Any, where: str, refused_layers: Sequence[str]) -> None:
    nodes = [node for node in _nodes_in(graph) if node.op_type != LAYER_NODE]
    known = {*onnx_operators(), "Constant", "If"}
    # The frontend would run these in float.
    known = {name for name in known if not QUANTIZED.search(name)}
    read = {name for node in nodes for name in node.input} | {out.name for out in graph.output}
    refused = list(refused_layers)
    for node in nodes:
        # onnxruntime's own fused operators are the only foreign ones that the frontend knows.
        has_known_domain = node.domain == "com.microsoft" or (
            node.domain in STANDARD_DOMAINS and node.op_type != "Attention"
        )
        if not has_known_domain or node.op_type not in known:
            refused.append(f"{node.domain}.{node.op_type}".removeprefix("."))
        elif misread := _misread_part(node, read - {""}):
            refused.append(f"{node.op_type} ({misread})")
    if refused:
        refused += [node.op_type for node in nodes if node.op_type in KNOWN_ONLY_BY_NAME]
        raise unsupported_operators(where, refused)


def check_operands(graph: Any, converted: Mapping[str, Any], where: str) -> None:
    """The cases that show only once sizes are known. `converted` has each value in Relax."""

    def constant(node: Any, position: int) -> Any:
        value = converted.get(node.input[position]) if position < len(node.input) else None
        return value.value.numpy() if isinstance(value, tvm.ir.GenericConst) else np.empty(0)

    refused = []
    for node in graph.node:
        if node.op_type == "Pad" and _attributes(node).get("mode", b"constant") != b"constant":
            if (constant(node, 1) < 0).any():
                refused.append("Pad (negative, in a mode other than constant)")
        elif node.op_type == "Resize":
            shape, scales = static_shape(converted[node.input[0]].ty), constant(node, 2)
            sizes = scales * shape if shape and scales.size == len(shape) else np.empty(0)
            if not np.allclose(sizes, np.round(sizes)):
                refused.append("Resize (by a scale that gives no whole size)")
    if refused:
        raise unsupported_operators(where, refused)


def _misread_part(node: Any, read: set[str]) -> str | None:
    attributes = _attributes(node)
    for name, usual in FIXED_ATTRIBUTES.get(node.op_type, {}).items():
        if attributes.get(name, usual) != usual:
            return f"with {name}"
    if node.op_type.endswith("LayerNormalization") and read.intersection(node.output[1:3]):
        return "with outputs of statistics"
    if node.op_type.endswith("Pool"):
        dilation, stride = (max(attributes.get(name) or [1]) for name in ("dilations", "strides"))
        padding = attributes.get("auto_pad", b"")
        counts_overhang = attributes.get("ceil_mode") and attributes.get("count_include_pad")
        if dilation > 1 and (counts_overhang or padding in (b"SAME_UPPER", b"SAME_LOWER")):
            return "with dilations and automatic padding"
        if stride > 1 and padding == b"SAME_LOWER":
            return "with strides and SAME_LOWER"
    return None


def _attributes(node: Any) -> dict[str, Any]:
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def _nodes_in(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nodes_in(attribute.g)
