"""ONNX's Attention, spelled in products and a softmax. Halves are computed in float32."""

import functools
import math
from collections.abc import Callable

import numpy as np
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from tuner.graph.errors import require
from tuner.graph.formulas import broadcast_load, index, literal, load
from tuner.graph.operators.products import MatMul
from tuner.graph.operators.reductions import Softmax
from tuner.graph.shapes import broadcast
from tuner.workloads.onnx.node import OnnxNode
from tuner.workloads.onnx.table import converter


@converter("Attention")
def _attention(
    node: OnnxNode,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> tuple[Buffer, ...]:
    builder = node.builder
    q, k, v = (_in_heads(node, i, n) for i, n in enumerate((q_num_heads, *[kv_num_heads] * 2)))
    require(node.has(4) == node.has(5), "it has only one half of a cache")
    if node.has(4):
        k, v = (node.apply("Concat", node.tensor(i), x, axis=2) for i, x in ((4, k), (5, v)))
    (batch, heads, rows, depth), (_, groups, columns, _) = builder.shape(q), builder.shape(k)
    fits = builder.shape(k)[:3] == builder.shape(v)[:3] == (batch, groups, columns)
    require(fits and groups and heads % groups == 0, "its keys and values do not suit its queries")
    # The heads of a group share their keys by broadcasting. Axes of 1 are left out.
    whole = (batch, groups, heads // groups)

    def grouped(x: Buffer) -> Buffer:
        *leading, last_but_one, last = (1, 1, 1, 1, *builder.shape(x))[-4:]
        own = (leading[0], *(whole[1:] if leading[1] == heads else (leading[1], 1)))
        kept = [extent for extent, full in zip(own, whole, strict=True) if full != 1]
        return builder.reshape(x, (*kept, last_but_one, last))

    scores = builder.add(MatMul(), grouped(q), grouped(builder.transpose(k, (0, 1, 3, 2))))
    stages = [node.apply("Mul", scores, 1 / math.sqrt(depth) if scale is None else scale)]
    if softcap > 0:
        capped = node.apply("Tanh", node.apply("Div", stages[0], softcap))
    stages.append(node.apply("Mul", capped, softcap) if softcap > 0 else stages[0])
    bias = _bias(node, (batch, heads, rows, columns), ir.dtype_of(scores))
    bias = None if bias is None else grouped(bias)
    lengths = grouped(builder.reshape(node.tensor(6), (-1, 1, 1, 1))) if node.has(6) else None
    right = 0 if is_causal else right_window_size
    sees = _visibility(
        node.shape(4)[2] if node.has(4) else 0, lengths, rows, left_window_size, right
    )
    shape, hidden = builder.shape(scores), literal(-math.inf, ir.dtype_of(scores))

    def masked(x: Expr, at: tuple[Expr, ...]) -> Expr:
        return x if (test := sees(at)) is None else tirx.Select(test, x, hidden)

    biased = stages[1] if bias is None else node.apply("Add", stages[1], bias)
    is_masked = lengths is not None or max(left_window_size, right) >= 0
    mask = functools.partial(builder.compute, "mask", shape)
    stages.append(mask(lambda *at: masked(load(biased, at), at)) if is_masked else biased)
    stages.append(builder.add(Softmax(), stages[2]))
    result = builder.add(MatMul(), stages[3], builder.cast(grouped(v), ir.dtype_of(scores)))
    if bias is not None or lengths is not None or left_window_size >= 0:
        # A query that may see no key gives zeros, where the softmax gives NaN.
        def term(*at: Expr) -> Expr:
            place = (*at[:-2], at[-1])
            return masked(
                literal(0, ir.dtype_of(hidden)) if bias is None else broadcast_load(bias, place),
                place,
            )

        outer = broadcast(
            *(builder.shape(x)[:-1] for x in (bias, lengths) if x is not None), (rows,)
        )
        best = builder.reduce("visible", (*outer, 1), [columns], term, "max")
        is_blind = node.apply("Equal", best, -math.inf)
        zero = np.zeros((), ir.dtype_of(scores))
        result, stages[3] = (node.apply("Where", is_blind, zero, x) for x in (result, stages[3]))
    result = builder.reshape(node.narrow(result), (batch, heads, rows, builder.shape(v)[-1]))
    if len(node.shape()) == 3:
        result = builder.reshape(builder.transpose(result, (0, 2, 1, 3)), (batch, rows, -1))
    shown = node.narrow(stages[qk_matmul_output_mode])
    return result, k, v, builder.reshape(shown, (batch, heads, rows, columns))


def _in_heads(node: OnnxNode, position: int, heads: int) -> Buffer:
    """An input as (batch, heads, length, depth)."""
    x, shape = node.tensor(position), node.shape(position)
    if len(shape) == 4:
        return x
    require(len(shape) == 3 and heads > 0, "it has inputs of three axes and no count of heads")
    return node.builder.transpose(node.builder.reshape(x, (*shape[:2], heads, -1)), (0, 2, 1, 3))


def _bias(node: OnnxNode, shape: tuple[int, ...], dtype: str) -> Buffer | None:
    """The mask as a term of the scores. It hides the keys that it is too short for."""
    if not node.has(3):
        return None
    hidden, mask = np.array(-math.inf, dtype), node.tensor(3)
    if node.dtype(3) == "bool":
        mask = node.apply("Where", mask, np.zeros((), dtype), hidden)
    mask = node.builder.cast(mask, dtype)
    if node.shape(3)[-1] != shape[-1]:
        mask = node.apply("Pad", mask, [0, shape[-1] - node.shape(3)[-1]], hidden, [-1])
    require(
        broadcast(node.builder.shape(mask), shape) == shape, "its mask does not suit its scores"
    )
    return mask


def _visibility(
    past: int, lengths: Buffer | None, rows: int, left: int, right: int
) -> Callable[[tuple[Expr, ...]], Expr | None]:
    """A test of whether a query sees a key. A negative bound leaves its side of the window open."""

    def sees(at: tuple[Expr, ...]) -> Expr | None:
        length = None if lengths is None else broadcast_load(lengths, at)
        own, key = at[-2] + (index(past) if length is None else length - index(rows)), at[-1]
        tests = [] if length is None else [key < length]
        tests += [own - left <= key] if left >= 0 else []
        tests += [key <= own + right] if right >= 0 else []
        return functools.reduce(tirx.And, tests) if tests else None

    return sees
