"""The TFLite arithmetic on int32 and int64 tensors, which hold indices and counts."""

import operator
from collections.abc import Callable

from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from tuner.graph.errors import require
from tuner.graph.formulas import literal
from tuner.graph.operators.general import Clip
from tuner.graph.operators.reductions import Reduce
from tuner.workloads.tflite.operation import Converter, TfliteOperation

TYPES = ("int32", "int64")


def _elementwise(formula: Callable[..., Expr], count: int) -> Converter:
    def convert(op: TfliteOperation) -> Buffer:
        result = op.builder.elementwise(
            op.info.name.lower(), formula, *map(op.tensor, range(count))
        )
        return op.builder.add(Clip(*op.bounds), result)

    return convert


def _division(divide: Callable[[Expr, Expr], Expr]) -> Converter:
    """LiteRT stops at a divisor of 0. A library cannot, so it divides by 1 there."""

    def guarded(a: Expr, b: Expr) -> Expr:
        # The least integer over -1 would trap too.
        one = literal(1, ir.dtype_of(b))
        is_unit = tirx.Or(tirx.EQ(b, one - one), tirx.EQ(b, -one))
        return divide(tirx.Select(tirx.EQ(b, -one), -a, a), tirx.Select(is_unit, one, b))

    def convert(op: TfliteOperation) -> Buffer:
        divisors = op.builder.data_of(op.tensor(1))
        require(divisors is None or divisors.all(), "it divides by zero")
        is_safe = divisors is not None and (divisors > 0).all()
        return _elementwise(divide if is_safe else guarded, 2)(op)

    return convert


def _sum(op: TfliteOperation) -> Buffer:
    return op.without_reduced_axes(op.builder.add(Reduce("sum", op.reduced_axes()), op.tensor(0)))


CONVERTERS: dict[str, Converter] = {
    "ABS": _elementwise(tirx.abs, 1),
    "ADD": _elementwise(operator.add, 2),
    "DIV": _division(tirx.truncdiv),
    "FLOOR_DIV": _division(tirx.floordiv),
    "FLOOR_MOD": _division(tirx.floormod),
    "MUL": _elementwise(operator.mul, 2),
    "NEG": _elementwise(operator.neg, 1),
    "SQUARED_DIFFERENCE": _elementwise(lambda a, b: (a - b) * (a - b), 2),
    "SUB": _elementwise(operator.sub, 2),
    "SUM": _sum,
}
