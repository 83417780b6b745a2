"""Operators on weights that stay packed in 4 or 8 bits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from tuner.graph import basics
from tuner.graph.errors import require
from tuner.graph.formulas import compute, literal, load, numbered, reduce
from tuner.graph.integer.packed import PackedMatrix
from tuner.graph.network import Network
from tuner.graph.operators.base import Lowering, Operator
from tuner.graph.shapes import ValueType


@dataclass(frozen=True, eq=False)
class PackedMatMul(Operator):
    """The float32 product `x @ weights.T`.

    With `quantizes_data`, which only a model may ask for, `x` is first rounded to int8 in blocks
    like those of the weights, so that bytes can be multiplied.
    """

    weights: PackedMatrix
    quantizes_data: bool = False

    def infer(self, operands: Sequence[ValueType]) -> ValueType:
        shape, depth = operands[0].shape, self.weights.depth
        require(shape[-1:] == (depth,), f"its input {shape} does not have rows of {depth}")
        return ValueType((*shape[:-1], len(self.weights.codes)), "float32")

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> Buffer:
        network, (x,), block = lowering.network, operands, self.weights.block
        *leading, depth = ir.shape_of(x)
        rows, columns = math.prod(leading), len(self.weights.codes)
        weight, key = self.weights.elements(network), (x, block)
        if not self.quantizes_data:
            x = network.reshape(x, [rows, depth])
        elif key not in lowering.quantized:
            lowering.quantized[key] = _in_blocks(network, network.reshape(x, [rows, depth]), block)

        def term(i: Expr, j: Expr, k: Expr) -> Expr:
            if not self.quantizes_data:
                return load(x, [i, k]).astype("float32") * weight(j, k)
            codes, scales = lowering.quantized[key]
            return (
                load(codes, [i, k]).astype("float32") * load(scales, [i, k // block]) * weight(j, k)
            )

        product = reduce("matmul", {"i": rows, "j": columns}, {"k": depth}, term)
        return network.reshape(network.add(product, keep_order=True), [*leading, columns])


@dataclass(frozen=True, eq=False)
class PackedGather(Operator):
    """The float32 rows of an embedding table. A negative index counts from the end."""

    table: PackedMatrix

    def infer(self, operands: Sequence[ValueType]) -> ValueType:
        return ValueType((*operands[0].shape, self.table.depth), "float32")

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> Buffer:
        (indices,), element = operands, self.table.elements(lowering.network)

        def formula(*at: Expr) -> Expr:
            row = load(indices, at[:-1])
            return element(tirx.Select(row < 0, row + len(self.table.codes), row), at[-1])

        extents = numbered([*ir.shape_of(indices), self.table.depth])
        return lowering.network.add(compute("gather", extents, formula), keep_order=True)


def _in_blocks(network: Network, x: Buffer, block: int) -> tuple[Buffer, Buffer]:
    """The int8 codes of a matrix, and the scale of each block of its rows."""
    rows, depth = ir.shape_of(x)
    count = -(-depth // block)
    padded = basics.pad(network, x, [(0, 0), (0, count * block - depth)], 0)
    blocks = network.reshape(padded, [rows, count, block])

    def magnitude(i: Expr, number: Expr, _: Expr, k: Expr) -> Expr:
        return tirx.abs(load(blocks, [i, number, k]).astype("float32"))

    def code(value: Expr, scale: Expr) -> Expr:
        steps = value.astype("float32") / tirx.Max(scale, literal(np.finfo("f").tiny, "float32"))
        return tirx.nearbyint(basics.clamped(steps, -127, 127)).astype("int32").astype("int8")

    peaks = reduce("peak", numbered([rows, count, 1]), {"k": block}, magnitude, "max")
    scales = basics.pointwise(network, "scale", lambda peak: peak / 127.0, network.add(peaks))
    codes = basics.pointwise(network, "quantize", code, blocks, scales)
    return network.reshape(codes, [rows, count * block]), network.reshape(scales, [rows, count])
