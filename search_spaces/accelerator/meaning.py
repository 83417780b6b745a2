"""What each instruction and each converting DMA call computes, as a formula of single elements.

This is the only place that says so. The tensor intrinsics, the simulator's C and the tasks of an
offloaded model are all made from these formulas.
"""

from tvm import tirx

from search_spaces import ir
from search_spaces.accelerator.calls import Instruction
from search_spaces.ir import Expr
from search_spaces.variants.v1.tile_problem import OPERATIONS


def result_of(instruction: Instruction, out: Expr, a: Expr, b: Expr) -> Expr:
    """The new value of an element of `out`, at one point of the instruction's shape."""
    if instruction.kind == "fill":
        return tirx.const(0, instruction.output_dtype)
    left, right = (each.astype(instruction.output_dtype) for each in (a, b))
    return OPERATIONS[instruction.op](left, right) if instruction.op else out + left * right


def float_scaled(x: Expr, scale: Expr) -> Expr:
    """The product in float32, with halves going to the even neighbour."""
    return tirx.nearbyint(x.astype("float32") * scale)


def integer_scaled(x: Expr, multiplier: Expr, shift: Expr, round_twice: Expr) -> Expr:
    """`x * multiplier / 2**shift` in int64, with halves going up.

    With `round_twice`, the product is first rounded to a multiple of 2**31, and what is left of the
    shift rounds halves away from zero, as in TFLite and TOSA.
    """
    product, shift = x.astype("int64") * multiplier.astype("int64"), shift.astype("int64")
    zero, one, nudge = (tirx.const(number, "int64") for number in (0, 1, 2**30))
    addend = one << (shift - one)
    if not (isinstance(round_twice, tirx.IntImm) and round_twice.value == 0):
        away = tirx.Select(product < zero, zero - nudge, nudge)
        addend += tirx.Select(tirx.all(round_twice != 0, shift > 31), away, zero)
    return (product + addend) >> shift


def stored(scaled: Expr, zero_point: Expr, low: Expr, high: Expr, dtype: str) -> Expr:
    """The narrow element that a store makes of a scaled sum."""
    least, most = ((bound - zero_point).astype(ir.dtype_of(scaled)) for bound in (low, high))
    return (tirx.Min(tirx.Max(scaled, least), most).astype("int32") + zero_point).astype(dtype)


def float_loaded(x: Expr, scale: Expr) -> Expr:
    """The term that a load with a float scale makes of a narrow element. It stays in that range."""
    dtype = ir.dtype_of(x)
    low, high = (limit(dtype).astype("int32") for limit in (tirx.min_value, tirx.max_value))
    return stored(float_scaled(x, scale), tirx.const(0), low, high, "int32")


def integer_loaded(
    x: Expr, zero_point: Expr, left_shift: Expr, multiplier: Expr, shift: Expr, round_twice: Expr
) -> Expr:
    """The term that a load with an integer multiplier makes of a narrow element."""
    lifted = (x.astype("int32") - zero_point) * (tirx.const(1) << left_shift)
    return integer_scaled(lifted, multiplier, shift, round_twice).astype("int32")
