"""The instructions that multiply vectors of bytes, four to each 32-bit lane."""

from dataclasses import dataclass

from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Expr


@dataclass(frozen=True)
class ByteProduct:
    """A CPU's instruction for products of bytes. One side is unsigned, unless it `is_signed`.

    With `widening`, the instruction adds only pairs, into int16, and saturates. Then the caller
    must know that its sums fit, and `widening` is the instruction that adds those into int32.
    """

    instruction: str
    lanes: int
    widening: str | None = None
    is_signed: bool = False

    @property
    def partial_type(self) -> tuple[str, int]:
        """The element type and the lanes of partial sums."""
        return ("int16", 2 * self.lanes) if self.widening else ("int32", self.lanes)

    def add(self, partial: Expr | None, unsigned: Expr, signed: Expr) -> Expr:
        """Adds the products of the bytes of two vectors to partial sums, or starts new ones."""
        dtype, lanes = self.partial_type
        left = as_type(unsigned, f"{'int8' if self.is_signed else 'uint8'}x{4 * self.lanes}")
        right = as_type(signed, f"int8x{4 * self.lanes}")
        if self.widening:
            pairs = tirx.call_llvm_pure_intrin(f"{dtype}x{lanes}", self.instruction, left, right)
            return pairs if partial is None else partial + pairs
        start = splat(0, dtype, lanes) if partial is None else partial
        return tirx.call_llvm_pure_intrin(f"{dtype}x{lanes}", self.instruction, start, left, right)

    def total(self, partial: Expr, times: int = 1) -> Expr:
        """A multiple of partial sums, in int32."""
        factor = splat(times, *self.partial_type)
        if self.widening:
            return tirx.call_llvm_pure_intrin(f"int32x{self.lanes}", self.widening, partial, factor)
        return partial * factor if times > 1 else partial


def splat(number: float, dtype: str, lanes: int) -> Expr:
    return tirx.Broadcast(tirx.const(number, dtype), lanes)


def as_type(vector: Expr, dtype: str) -> Expr:
    """The same bits under another type."""
    return vector if ir.dtype_of(vector) == dtype else tirx.reinterpret(dtype, vector)


_X86 = "llvm.x86."
#: By the feature of the CPU that each needs, the fastest first. Stored trials name the feature.
BYTE_PRODUCTS = {
    "avx512vnni": ByteProduct(_X86 + "avx512.vpdpbusd.512", 16),
    "avx512bw": ByteProduct(_X86 + "avx512.pmaddubs.w.512", 16, _X86 + "avx512.pmaddw.d.512"),
    "avxvnni": ByteProduct(_X86 + "avx512.vpdpbusd.256", 8),
    "avx2": ByteProduct(_X86 + "avx2.pmadd.ub.sw", 8, _X86 + "avx2.pmadd.wd"),
    "ssse3": ByteProduct(_X86 + "ssse3.pmadd.ub.sw.128", 4, _X86 + "sse2.pmadd.wd"),
    "dotprod": ByteProduct("llvm.aarch64.neon.sdot", 4, is_signed=True),
}
