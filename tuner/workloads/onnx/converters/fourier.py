"""Fourier transforms, as products with their basis, which suits the lengths of audio frames."""

import numpy as np

from search_spaces import ir
from search_spaces.ir import Buffer
from tuner.graph.errors import Unsupported, require
from tuner.graph.formulas import load
from tuner.graph.integer.scales import Array
from tuner.graph.operators.products import MatMul
from tuner.graph.shapes import axes_within
from tuner.workloads.onnx.node import OnnxNode
from tuner.workloads.onnx.table import converter

LONGEST_TRANSFORM = 4096


def _basis(length: int, sign: int) -> Array:
    require(length > 0, "its transform has no length")
    if length > LONGEST_TRANSFORM:
        raise Unsupported(f"longer than {LONGEST_TRANSFORM:,}")
    turns = np.outer(np.arange(length), np.arange(length)) % length
    # Rounding makes the zeros of the sine and the cosine exact.
    return np.exp(sign * 2j * np.pi * np.arange(length) / length).round(15)[turns]


def _transformed(node: OnnxNode, x: Buffer, basis: Array, is_real: bool = False) -> Buffer:
    """`x` ends in (samples, 1 or 2 parts). Samples beyond the rows of `basis` are dropped."""
    builder, (*outer, count, parts) = node.builder, node.builder.shape(x)
    require(parts in (1, 2), f"its numbers have {parts} parts")
    if count > len(basis):
        x = node.apply("Slice", x, [0], [count := len(basis)], [-2])
    factors = np.stack([basis[:count], 1j * basis[:count]][:parts], axis=1)
    matrix = np.stack([factors.real, factors.imag][: 2 - is_real], axis=-1)
    weights = builder.constant(matrix.reshape(count * parts, -1).astype(ir.dtype_of(x)))
    sums = builder.add(MatMul(), builder.reshape(x, (*outer, count * parts)), weights)
    return builder.reshape(node.narrow(sums), (*outer, *matrix.shape[2:]))


@converter("DFT")
def _dft(node: OnnxNode, *, axis: int = 1, inverse: int = 0, onesided: int = 0) -> Buffer:
    rank = len(node.shape())
    (axis,) = axes_within([node.integer(2, "an axis", -2) if node.opset >= 20 else axis], rank)
    require(axis < rank - 1, "its axis is that of the real and imaginary parts")
    order = list(range(rank))
    order[axis], order[-2] = order[-2], order[axis]
    is_real, count = bool(inverse and onesided), node.shape()[axis]
    length = node.integer(1, "a length", 2 * count - 2 if is_real else count)
    basis = _basis(length, 1) / length if inverse else _basis(length, -1)
    if is_real:  # each frequency also stands for its mirror image, if that is another
        basis = basis[: length // 2 + 1]
        basis[1 : (length + 1) // 2] *= 2
    elif onesided:
        basis = basis[:, : length // 2 + 1]
    result = _transformed(node, node.builder.transpose(node.wide(), order), basis, is_real)
    return node.builder.transpose(result, order)


@converter("STFT")
def _stft(node: OnnxNode, *, onesided: int = 1) -> Buffer:
    # PyTorch leaves the axis of the parts out.
    x = node.builder.reshape(node.wide(), (*node.shape(), 1)[:3])
    (batch, samples, parts), step = node.builder.shape(x), node.integer(1, "a step")
    length = node.integer(3, "a length", node.shape(2)[0] if node.has(2) else samples)
    require(step > 0 and length <= samples, "its frames do not suit its signal")
    shape = (batch, (samples - length) // step + 1, length, parts)
    frames = node.builder.compute("frames", shape, lambda n, f, t, p: load(x, [n, f * step + t, p]))
    basis = _basis(length, -1)[:, : length // 2 + 1 if onesided else length]
    if node.has(2) and (window := node.known(2)) is not None:
        basis = basis * window.astype("float64")[:, None]
    elif node.has(2):
        frames = node.apply("Mul", frames, node.builder.reshape(node.wide(2), (length, 1)))
    return _transformed(node, frames, basis)
