"""Folds the scales and shifts after a convolution or a product into its weights and bias."""

from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import tirx

from search_spaces import ir
from search_spaces.analysis import is_contraction
from search_spaces.ir import Expr
from search_spaces.stages import Stage
from tuner.graph import patterns
from tuner.graph.formulas import broadcast_load, follow, load
from tuner.graph.stage_graph import Node, StageGraph

Array = NDArray[Any]


def fold_scales(flow: StageGraph) -> None:
    """Turns `(x @ w + b) * s + t`, which is what a batch norm leaves, into `x @ w' + b'`."""
    readers = flow.readers()
    changes: dict[Node, list[Stage]] = {}
    for anchor in flow.nodes:
        if not isinstance(anchor, Stage) or (weights := _weights_of(flow, anchor)) is None:
            continue
        chain, scale, shift = [anchor], np.ones(()), np.zeros(())
        while len(following := readers[chain[-1].buffer]) == 1:
            stage = following[0]
            if not isinstance(stage, Stage) or not (step := _affine(flow, stage, chain[-1])):
                break
            if _spread_over(weights, anchor, step[0]) is None:
                break
            chain.append(stage)
            scale, shift = scale * step[0], shift * step[0] + step[1]
        if len(chain) > 1:
            stages = _scaled(flow, anchor, weights, scale, shift)
            flow.views[chain[-1].buffer] = stages[-1].buffer
            changes |= {stage: stages if stage is anchor else [] for stage in chain}
    flow.nodes = [new for node in flow.nodes for new in changes.get(node, [node])]


def _weights_of(flow: StageGraph, stage: Stage) -> Expr | None:
    is_float = ir.dtype_of(stage.buffer) in ("float32", "float64")
    if is_float and is_contraction(stage) and isinstance(stage.value, tirx.Mul):
        for factor in (stage.value.b, stage.value.a):
            is_constant = isinstance(factor, tvm.ir.TensorLoad) and factor.source in flow.data
            if is_constant and patterns.axes_of(factor, stage) is not None:
                return factor
    return None


def _affine(flow: StageGraph, stage: Stage, previous: Stage) -> tuple[Array, Array] | None:
    """The scale and the shift, if the stage does no more than that to the previous one."""
    value = stage.value
    if stage.reducer or not isinstance(value, tirx.Add | tirx.Sub | tirx.Mul | tirx.Div):
        return None
    operands = [value.a, value.b]
    if isinstance(value, tirx.Add | tirx.Mul) and _constant(flow, value.a, stage) is not None:
        operands.reverse()
    x, operand = operands[0], _constant(flow, operands[1], stage)
    if operand is None or not isinstance(x, tvm.ir.TensorLoad):
        return None
    is_same_shape = ir.shape_of(stage.buffer) == ir.shape_of(previous.buffer)
    if not (x.source.same_as(previous.buffer) and is_same_shape and patterns.is_aligned(x, stage)):
        return None
    if isinstance(value, tirx.Add | tirx.Sub):
        step = np.ones(()), operand if isinstance(value, tirx.Add) else -operand
    elif isinstance(value, tirx.Mul) or operand.all():
        step = operand if isinstance(value, tirx.Mul) else 1 / operand, np.zeros(())
    else:
        return None
    return step if np.isfinite(operand).all() else None


def _constant(flow: StageGraph, expr: Expr, stage: Stage) -> Array | None:
    """The values of a constant operand, shaped to broadcast against the stage's result."""
    if isinstance(expr, tirx.FloatImm):
        return np.asarray(expr.value)
    if not isinstance(expr, tvm.ir.TensorLoad) or expr.source not in flow.data:
        return None
    if (axes := patterns.axes_of(expr, stage)) is None:
        return None
    shape = [axis.extent if i in axes else 1 for i, axis in enumerate(stage.axes)]
    values = flow.data[expr.source].squeeze().transpose(np.argsort(axes))
    return values.reshape(shape).astype(np.float64)


def _spread_over(weights: Expr, anchor: Stage, scale: Array) -> Array | None:
    """`scale` shaped to broadcast against the weights. None if it varies where they do not."""
    varying, axes = patterns.long_axes(scale.shape), patterns.axes_of(weights, anchor) or []
    if not set(varying) <= set(axes):
        return None
    shape = list(ir.shape_of(weights.source))
    for dimension, axis in zip(patterns.long_axes(shape), axes, strict=True):
        shape[dimension] = shape[dimension] if axis in varying else 1
    order = [varying.index(axis) for axis in axes if axis in varying]
    return scale.squeeze().transpose(order).reshape(shape)


def _scaled(
    flow: StageGraph, anchor: Stage, weights: Expr, scale: Array, shift: Array
) -> list[Stage]:
    dtype, channels = ir.dtype_of(anchor.buffer), ir.shape_of(anchor.buffer)[-1:]
    if (scale != 1).any():
        scaled = (flow.data[weights.source] * _spread_over(weights, anchor, scale)).astype(dtype)
        factor = load(flow.constant(scaled), weights.indices)
        a, b = (factor if old.same_as(weights) else old for old in (anchor.value.a, anchor.value.b))
        anchor = replace(anchor, value=tirx.Mul(a, b))
    if shift.size > 1:
        bias = flow.constant(shift.astype(dtype))
        return [anchor, follow("bias", anchor, lambda value, at: value + broadcast_load(bias, at))]
    if not shift.any():
        return [anchor]
    # As a literal, the bias of a single channel would give each such layer a task of its own.
    bias = flow.constant(np.full(channels, shift.item(), dtype))
    return [anchor, follow("bias", anchor, lambda value, at: value + load(bias, at[-1:]))]
