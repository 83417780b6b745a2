"""The normalizations, activations and products that onnxruntime's optimizer fuses."""

import numpy as np

from search_spaces.ir import Buffer
from tuner.graph.errors import Unsupported
from tuner.workloads.onnx.node import OnnxNode
from tuner.workloads.onnx.table import MICROSOFT, converter

_EPSILON = 1e-12


def _plus(node: OnnxNode, x: Buffer, *positions: int) -> Buffer:
    """`x` and those of the node's inputs that it has."""
    for position in filter(node.has, positions):
        x = node.apply("Add", x, node.tensor(position))
    return x


def _with_sum(node: OnnxNode, result: Buffer, total: Buffer) -> tuple[Buffer | None, ...]:
    if node.wants(1) or node.wants(2):
        raise Unsupported("with the statistics that training needs")
    return result, None, None, total


@converter("SkipLayerNormalization", domain=MICROSOFT)
def _skip_layer_norm(node: OnnxNode, *, epsilon: float = _EPSILON) -> tuple[Buffer | None, ...]:
    total = _plus(node, node.tensor(), 4, 1)
    result = node.apply(
        "LayerNormalization", total, node.tensor(2), node.optional(3), epsilon=epsilon
    )
    return _with_sum(node, result, total)


@converter("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def _skip_rms_norm(node: OnnxNode, *, epsilon: float = _EPSILON) -> tuple[Buffer | None, ...]:
    total = _plus(node, node.tensor(), 3, 1)
    result = node.apply("RMSNormalization", total, node.tensor(2), epsilon=epsilon)
    return _with_sum(node, result, total)


@converter("EmbedLayerNormalization", domain=MICROSOFT)
def _embed_layer_norm(
    node: OnnxNode, *, epsilon: float = _EPSILON, mask_index_type: int = 1
) -> tuple[Buffer, ...]:
    batch, length = node.shape()
    positions = node.optional(8)
    if positions is None:
        positions = node.builder.compute("positions", [length], lambda i: i)
    total = node.apply("Gather", node.tensor(2), node.tensor(0))
    total = node.apply("Add", total, node.apply("Gather", node.tensor(3), positions))
    if node.has(1):
        total = node.apply("Add", total, node.apply("Gather", node.tensor(4), node.tensor(1)))
    result = node.apply(
        "LayerNormalization", total, node.tensor(5), node.tensor(6), epsilon=epsilon
    )
    if node.has(7):
        seen = node.apply("Equal", node.tensor(7), np.asarray(1, node.dtype(7)))
        lengths = node.apply("ReduceSum", node.builder.cast(seen, "int32"), [1], keepdims=0)
    else:
        lengths = node.apply("Expand", np.asarray(0, "int32"), [batch])
    return result, lengths, total


@converter("Gelu", "BiasGelu", domain=MICROSOFT)
def _gelu(node: OnnxNode) -> Buffer:
    return node.apply("Gelu", _plus(node, node.tensor(), 1))


@converter("FastGelu", domain=MICROSOFT)
def _fast_gelu(node: OnnxNode) -> Buffer:
    return node.apply("Gelu", _plus(node, node.tensor(), 1), approximate="tanh")


@converter("QuickGelu", domain=MICROSOFT)
def _quick_gelu(node: OnnxNode, *, alpha: float = 1.702) -> Buffer:
    return node.apply("Swish", node.tensor(), alpha=alpha)


@converter("FusedMatMul", domain=MICROSOFT)
def _fused_matmul(
    node: OnnxNode,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Buffer:
    def operand(position: int, transposes: int, rows_first: int) -> Buffer:
        axes = list(range(len(node.shape(position))))
        if rows_first:
            axes = [*axes[1:-1], 0, axes[-1]]
        if transposes:
            axes[-2:] = axes[-2:][::-1]
        return node.builder.transpose(node.tensor(position), axes)

    product = node.apply("MatMul", operand(0, transA, transBatchA), operand(1, transB, transBatchB))
    return product if alpha == 1 else node.apply("Mul", product, alpha)
