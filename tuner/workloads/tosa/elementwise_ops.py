"""TOSA's elementwise operators and reductions.

TOSA leaves an overflow or too long a shift undefined. Here they wrap or saturate, so that a task
has one right result for the random inputs that check it.
"""

import operator
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from search_spaces.stages import Reducer
from tuner.graph.basics import clamped
from tuner.graph.errors import Unsupported, require
from tuner.graph.formulas import literal, load, numbered, reduce
from tuner.graph.integer.rescale import saturated
from tuner.graph.integer.scales import OutputQuantization
from tuner.graph.operators.general import Clip
from tuner.graph.operators.quantization import QuantizedClip, TableLookup
from tuner.graph.operators.reductions import Reduce
from tuner.workloads.tosa.attributes import as_float
from tuner.workloads.tosa.operation import Converter, TosaOperation

INTEGERS, FLOATS = ("int8", "int16", "int32"), ("float32",)
NUMBERS = (*INTEGERS, *FLOATS)


def _wrapping(function: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    def formula(a: Expr, b: Expr) -> Expr:
        dtype = ir.dtype_of(a)
        if dtype in FLOATS:
            return function(a, b)
        return function(a.astype(f"u{dtype}"), b.astype(f"u{dtype}")).astype(dtype)

    return formula


def _places(shift: Expr) -> Expr:
    return clamped(shift, 0, np.iinfo(ir.dtype_of(shift)).bits - 1)


def _elementwise(
    formula: Callable[..., Expr], count: int, types: Sequence[str], result: str | None = None
) -> Converter:
    def convert(op: TosaOperation) -> Buffer:
        op.accept_types(*([dtype] * count + [result or dtype] for dtype in types))
        name = op.name.rpartition("_")[2]
        return op.builder.elementwise(name, formula, *map(op.tensor, range(count)))

    return convert


def _extreme(node: Callable[[Expr, Expr], Expr]) -> Converter:
    def of_numbers(a: Expr, b: Expr) -> Expr:
        return tirx.Select(tirx.isnan(a), b, tirx.Select(tirx.isnan(b), a, node(a, b)))

    return lambda op: _elementwise(of_numbers if op.ignores_nan else node, 2, NUMBERS)(op)


def _mul(op: TosaOperation) -> Buffer:
    op.accept_types(FLOATS * 3, *((dtype, dtype, "int32") for dtype in INTEGERS))
    shift = op.integer("shift", 2, 0)
    require(0 <= shift < 64, f"its shift {shift} is outside 0 to 63")

    def formula(a: Expr, b: Expr) -> Expr:
        if not shift or op.is_float:
            return _wrapping(operator.mul)(a.astype(op.dtype), b.astype(op.dtype))
        product = a.astype("int64") * b.astype("int64") + literal(2 ** (shift - 1), "int64")
        return (product >> shift).astype("int32")

    return op.builder.elementwise("mul", formula, op.tensor(0), op.tensor(1))


def _arithmetic_right_shift(op: TosaOperation) -> Buffer:
    def formula(x: Expr, shift: Expr) -> Expr:
        if not op.attribute("round", False):
            return x >> _places(shift)
        halves = (x.astype("int64") * 2) >> clamped(shift, 0, 62).astype("int64")
        return ((halves + 1) >> 1).astype(op.dtype)

    return _elementwise(formula, 2, INTEGERS)(op)


def _count_leading_zeros(op: TosaOperation) -> Buffer:
    op.accept_types(("int32", "int32"))

    def is_beyond(*indices: Expr) -> Expr:
        *at, place = indices
        return tirx.EQ(load(op.tensor(0), at) >> place.astype("int32"), 0).astype("int32")

    return op.builder.formula(reduce("clz", numbered(op.shape(0)), {"k": 32}, is_beyond))


def _clamp(op: TosaOperation) -> Buffer:
    op.accept_types(*((dtype, dtype) for dtype in (*NUMBERS, "uint8")))
    is_1_0 = "min_val" in op.statement.attributes
    suffix = "val" if is_1_0 else "fp" if op.is_float else "int"
    bounds = [op.attribute(f"{end}_{suffix}") for end in ("min", "max")]
    require(all(isinstance(bound, int | float) for bound in bounds), "a bound is not a number")
    low, high = map(as_float, bounds) if op.is_float else bounds
    require(low <= high, f"its bounds {low} and {high} are the wrong way round")
    if op.ignores_nan:
        least = literal(np.float32(low), op.dtype)
        return op.builder.elementwise(
            "clip", lambda x: tirx.Select(tirx.isnan(x), least, clamped(x, low, high)), op.tensor(0)
        )
    if op.is_float:
        return op.builder.add(Clip(low, high), op.tensor(0))
    return op.builder.add(
        QuantizedClip(OutputQuantization.of(op.dtype).within(low, high)), op.tensor(0)
    )


def _negate(op: TosaOperation) -> Buffer:
    before = op.zero_point("input_zp", 1, op.dtype)
    after = op.zero_point("output_zp", 2, op.dtype)

    def formula(x: Expr) -> Expr:
        return -x if op.is_float else saturated(before + after - x.astype("int64"), op.dtype)

    return _elementwise(formula, 1, NUMBERS)(op)


def _cast(op: TosaOperation) -> Buffer:
    def formula(x: Expr) -> Expr:
        if op.dtype == "bool":
            return tirx.NE(x, literal(0, ir.dtype_of(x)))
        if ir.dtype_of(x) in FLOATS and not op.is_float:
            whole = tirx.nearbyint(clamped(x, -(2**31), 2**31)).astype("int64")
            return saturated(whole, op.dtype)
        return x.astype(op.dtype)

    return op.builder.elementwise("cast", formula, op.tensor(0))


def _select(op: TosaOperation) -> Buffer:
    op.accept_types(*(("bool", dtype, dtype, dtype) for dtype in (*NUMBERS, "bool")))
    return op.builder.elementwise("select", tirx.Select, *map(op.tensor, range(3)))


def _table(op: TosaOperation) -> Buffer:
    op.accept_types(("int8", "int8", "int8"), ("int16", "int16", "int32"))
    table, size = op.constant(1, "a table"), 256 if op.dtype == "int8" else 513
    require(table.shape == (size,), f"its table does not have {size} entries")
    return op.builder.add(TableLookup(table), op.tensor(0))


def _reduction(reducer: Reducer) -> Converter:
    def convert(op: TosaOperation) -> Buffer:
        if reducer == "sum" and op.dtype not in ("int32", *FLOATS):
            raise Unsupported(f"on {op.dtype}")
        op.accept_types(*((dtype, dtype) for dtype in NUMBERS))
        reduction = Reduce(reducer, (op.integer("axis"),))
        return op.extreme(reduction, reducer)

    return convert


_OF_FLOATS: dict[str, Callable[[Expr], Expr]] = {
    **{
        name: getattr(tirx, name)
        for name in ("ceil", "erf", "exp", "floor", "log", "sigmoid", "tanh")
    },
    "reciprocal": lambda x: literal(1, "float32") / x,
    "rsqrt": lambda x: literal(1, "float32") / tirx.sqrt(x),
}
CONVERTERS: dict[str, Converter] = {
    "abs": _elementwise(tirx.abs, 1, NUMBERS),
    "add": _elementwise(_wrapping(operator.add), 2, NUMBERS),
    "arithmetic_right_shift": _arithmetic_right_shift,
    "bitwise_and": _elementwise(operator.and_, 2, INTEGERS),
    "bitwise_not": _elementwise(operator.invert, 1, INTEGERS),
    "bitwise_or": _elementwise(operator.or_, 2, INTEGERS),
    "bitwise_xor": _elementwise(operator.xor, 2, INTEGERS),
    "cast": _cast,
    "clamp": _clamp,
    "clz": _count_leading_zeros,
    "equal": _elementwise(tirx.EQ, 2, NUMBERS, "bool"),
    "greater": _elementwise(tirx.GT, 2, NUMBERS, "bool"),
    "greater_equal": _elementwise(tirx.GE, 2, NUMBERS, "bool"),
    "logical_left_shift": _elementwise(
        lambda x, n: _wrapping(operator.lshift)(x, _places(n)), 2, INTEGERS
    ),
    "logical_right_shift": _elementwise(
        lambda x, n: _wrapping(operator.rshift)(x, _places(n)), 2, INTEGERS
    ),
    "maximum": _extreme(tirx.Max),
    "minimum": _extreme(tirx.Min),
    "mul": _mul,
    "negate": _negate,
    "reduce_max": _reduction("max"),
    "reduce_min": _reduction("min"),
    "reduce_sum": _reduction("sum"),
    "select": _select,
    "sub": _elementwise(_wrapping(operator.sub), 2, NUMBERS),
    "table": _table,
    **{name: _elementwise(formula, 1, FLOATS) for name, formula in _OF_FLOATS.items()},
}
