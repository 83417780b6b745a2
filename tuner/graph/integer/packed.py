"""Constant matrices of 4-bit or 8-bit codes, with a scale for each block of a row."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from search_spaces.ir import Expr
from tuner.graph.errors import Unsupported, require
from tuner.graph.formulas import literal, load
from tuner.graph.integer.scales import Array
from tuner.graph.network import Network

BITS = (4, 8)


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """The matrix `(codes - zeros) * scales`, of rows that have `depth` elements.

    `codes` has the bytes of each row, unsigned and with the low nibble first. `scales` and `zeros`
    have a column for each `block` of a row, and `zeros` may be one number instead.
    """

    codes: Array
    scales: Array
    zeros: Array | int
    bits: int
    block: int
    depth: int

    def __post_init__(self) -> None:
        if self.bits not in BITS:
            raise Unsupported(f"with {self.bits}-bit weights")
        if self.block < self.depth and (self.block < 8 or self.block & (self.block - 1)):
            raise Unsupported(f"with a block size of {self.block}")
        shape = len(self.codes), -(-self.depth // self.block)
        fits = self.scales.shape == shape and np.shape(self.zeros) in ((), shape)
        require(fits, f"its scales or zero points are not {shape[1]} for each of {shape[0]} rows")
        require(self.codes.shape[1] * 8 >= self.depth * self.bits, "its weights are too few")
        require(np.isfinite(self.scales).all(), "it has a scale that is not a number")

    @classmethod
    def of(cls, values: Array, scales: Array, zeros: Array, block: int) -> "PackedMatrix":
        """Packs a matrix of int4, uint4, int8 or uint8. `scales` and `zeros` broadcast."""
        bits = 4 if str(values.dtype).endswith("int4") else 8
        offset = 0 if str(values.dtype).startswith("u") else 2 ** (bits - 1)
        rows, depth = values.shape
        codes = (values.astype(np.int16) + offset).astype(np.uint8)
        if bits == 4:
            codes = np.pad(codes, [(0, 0), (0, depth % 2)])
            codes = (codes[:, ::2] | codes[:, 1::2] << 4).astype(np.uint8, copy=False)
        shape = rows, -(-depth // block)
        zeros = np.broadcast_to((zeros.astype(np.int16) + offset).astype(np.uint8), shape)
        is_middle = (zeros == 2 ** (bits - 1)).all()
        scales = np.broadcast_to(scales, shape)
        return cls(codes, scales, 2 ** (bits - 1) if is_middle else zeros, bits, block, depth)

    def elements(self, network: Network) -> Callable[[Expr, Expr], Expr]:
        """The formula of the float32 element in a row and a column."""
        codes, scales = network.parameter(self.codes), network.parameter(self.scales)
        zeros = None if isinstance(self.zeros, int) else network.parameter(self.zeros)

        def element(row: Expr, k: Expr) -> Expr:
            code = load(codes, [row, k // 2 if self.bits == 4 else k]).astype("int32")
            if self.bits == 4:
                code = code >> (k % 2 * 4).astype("int32") & 15
            block = [row, k // self.block if self.block < self.depth else 0]
            zero = literal(self.zeros, "float32") if zeros is None else load(zeros, block)
            centred = code.astype("float32") - zero.astype("float32")
            return centred * load(scales, block).astype("float32")

        return element


def unpack_nibbles(packed: Array) -> Array:
    """Twice as many numbers along the last axis, the low nibble of each byte first."""
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)
