"""Transposes vectors in registers."""

from typing import Any

import tvm
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr


def transposed(rows: list[Expr], lanes: int, bindings: list[Any]) -> list[Expr]:
    """Transposes each square that the rows hold side by side. Their count is a power of two.

    It swaps the off-diagonal blocks of each square of side 2, then 4, and so on.
    """
    rows = [named(row, bindings) for row in rows]
    for side in (1 << level for level in range(len(rows).bit_length() - 1)):
        low = [lanes + i - side if i & side else i for i in range(lanes)]
        high = [lanes + i if i & side else i + side for i in range(lanes)]
        pairs = [[rows[i & ~side], rows[i | side]] for i in range(len(rows))]
        rows = [
            named(tirx.Shuffle(pair, high if i & side else low), bindings)
            for i, pair in enumerate(pairs)
        ]
    return rows


def named(value: Expr, bindings: list[Any]) -> Expr:
    if isinstance(value, tirx.Var):
        return value
    bindings.append(tirx.Bind(tirx.Var("row", value.ty), value))
    return bindings[-1].var


def run_from(start: Expr, lanes: int) -> Expr:
    return tirx.Ramp(start, tirx.const(1, ir.dtype_of(start)), lanes)


def stride_of(index: Expr) -> int:
    """0 unless the index is a ramp with a constant stride and a constant length."""
    is_ramp = isinstance(index, tirx.Ramp) and isinstance(index.lanes, tirx.IntImm)
    return int(getattr(index.stride, "value", 0)) if is_ramp else 0


def holds_numbers(buffer: Buffer) -> bool:
    """Not vectors, whose lanes a ramp does not count, and not truth values.

    Nor bfloat16: TVM turns its loads into integers, but not the variables that would name them.
    """
    dtype = ir.dtype_of(buffer)
    return dtype not in ("bool", "bfloat16") and tvm.DataType(dtype).lanes == 1
