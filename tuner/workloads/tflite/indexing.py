"""The TFLite operators that make indices or read by them, whatever their type, and `CAST`.

LiteRT stops at an index outside its axis. A library cannot, so it reads the nearest element.
"""

from tvm import tirx

from search_spaces.ir import Buffer, Expr
from tuner.graph.errors import require
from tuner.graph.formulas import compute, identity_of, load, numbered
from tuner.graph.operators.reductions import Reduce
from tuner.graph.operators.selection import ArgExtreme
from tuner.graph.shapes import axes_within
from tuner.workloads.tflite.operation import Converter, TfliteOperation


def _cast(op: TfliteOperation, x: Buffer) -> Buffer:
    return op.builder.elementwise("cast", lambda value: value.astype(op.result.dtype), x)


def _arg_extreme(op: TfliteOperation) -> Buffer:
    x, shape, axes = op.tensor(0), op.shape(0), op.integers(1, "an axis")
    require(len(axes) == 1, "it does not have one axis")
    (axis,) = axes_within(axes, len(shape))
    operator = ArgExtreme("max" if op.info.name == "ARG_MAX" else "min", axis)

    if op.operand(0).dtype == "float32":  # where a NaN never wins
        start = identity_of(operator.reducer, "float32")
        numbers = op.builder.elementwise(
            "number", lambda v: tirx.Select(tirx.isnan(v), start, v), x
        )
        best = op.builder.add(Reduce(operator.reducer, (axis,)), numbers)
        x = op.builder.elementwise("equal", lambda a, b: tirx.EQ(a, b).astype("int32"), x, best)
        operator = ArgExtreme("max", axis)
    found = _cast(op, op.builder.add(operator, x))
    return op.builder.reshape(found, [*shape[:axis], *shape[axis + 1 :]])


def _indices(op: TfliteOperation) -> Buffer:
    require("int" in op.operand(1).dtype, f"its indices are {op.operand(1).dtype}")
    return op.tensor(1)


def _gather(op: TfliteOperation) -> Buffer:
    x, indices, shape, given = op.tensor(0), _indices(op), op.shape(0), op.shape(1)
    (axis,) = axes_within([op.option("Axis", 0)], len(shape))
    batches = op.option("BatchDims", 0)
    batches += len(given) * (batches < 0)
    fits = 0 <= batches <= min(axis, len(given)) and shape[:batches] == given[:batches]
    require(fits, "its batch axes do not suit its inputs")
    end = axis + len(given) - batches

    def element(*at: Expr) -> Expr:
        return load(x, [*at[:axis], load(indices, [*at[:batches], *at[axis:end]]), *at[end:]])

    extents = numbered([*shape[:axis], *given[batches:], *shape[axis + 1 :]])
    return op.builder.formula(compute("gather", extents, element))


def _gather_nd(op: TfliteOperation) -> Buffer:
    x, indices, shape, given = op.tensor(0), _indices(op), op.shape(0), op.shape(1)
    require(given and given[-1] <= len(shape), "its indices do not suit its input")
    *outer, depth = given

    def element(*at: Expr) -> Expr:
        place = [load(indices, [*at[: len(outer)], axis]) for axis in range(depth)]
        return load(x, [*place, *at[len(outer) :]])

    return op.builder.formula(compute("gather", numbered([*outer, *shape[depth:]]), element))


CONVERTERS: dict[str, Converter] = {
    "ARG_MAX": _arg_extreme,
    "ARG_MIN": _arg_extreme,
    "CAST": lambda op: _cast(op, op.tensor(0)),
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
}
