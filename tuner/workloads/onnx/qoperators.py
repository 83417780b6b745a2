"""Spells each QOperator node out as DequantizeLinear, a float operator and QuantizeLinear.

ONNX defines them so, and one reader then serves both forms of a quantized model.
"""

from collections.abc import Iterator
from typing import Any

from onnx import helper

from tuner.graph.errors import require

# The float operator, where each operand's (tensor, scale, zero point) start, where the result's
# scale and zero point are, and where the int32 bias is.
_LAYOUTS: dict[str, tuple[str, tuple[int, ...], int, int | None]] = {
    "QLinearConv": ("Conv", (0, 3), 6, 8),
    "QGemm": ("Gemm", (0, 3), 7, 6),
    **{f"QLinear{name}": (name, (0, 3), 6, None) for name in ("MatMul", "Add", "Mul")},
    **{
        f"QLinear{name}": (name, (0,), 3, None)
        for name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
    },
    "QLinearConcat": ("Concat", (), 0, None),
}
QOPERATORS = frozenset(_LAYOUTS)


def spelled_out(node: Any) -> Iterator[Any]:
    """The parts are called after the node and its operator, so that a refusal names that."""
    for part in _parts(node):
        if part is not node:
            part.name = f"{node.name or node.output[0]}/{node.op_type}"
        yield part


def _parts(node: Any) -> Iterator[Any]:
    """The bias of a product stays int32, and is in the unit of its sums."""
    if node.op_type not in _LAYOUTS:
        yield node
        return
    name, starts, result, bias = _LAYOUTS[node.op_type]
    starts, prefix = starts or tuple(range(2, len(node.input), 3)), node.output[0]
    inputs = [*node.input, *[""] * 9]
    require(all(inputs[i] and inputs[i + 1] for i in starts), f"a {node.op_type} lacks an input")
    is_transposed = any(each.name == "transB" and each.i for each in node.attribute)
    axis = 0 if name == "Conv" or is_transposed else -1
    operands = [f"{prefix}/operand{start}" for start in starts]
    for start, operand in zip(starts, operands, strict=True):
        yield helper.make_node("DequantizeLinear", inputs[start : start + 3], [operand], axis=axis)
    operands += [inputs[bias]] if bias and inputs[bias] else []
    is_quantized = bool(inputs[result])
    inner = helper.make_node(name, operands, [f"{prefix}/real" if is_quantized else prefix])
    inner.attribute.extend(node.attribute)
    yield inner
    if is_quantized:
        # Without a zero point, the result has the type of the first operand.
        like = None if inputs[result + 1] else inputs[starts[0]]
        scaling = inputs[result : result + 2]
        yield helper.make_node("QuantizeLinear", [inner.output[0], *scaling], [prefix], like=like)
