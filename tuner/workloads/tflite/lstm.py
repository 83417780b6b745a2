"""The int8 LSTM with an int16 cell, unrolled over time. Every call starts from a zero state."""

import math

import numpy as np

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from tuner.graph.basics import clamped
from tuner.graph.errors import Unsupported, require
from tuner.graph.formulas import compute, load
from tuner.graph.integer import fixed_point
from tuner.graph.integer.rescale import saturated
from tuner.graph.integer.scales import OutputQuantization, Scale
from tuner.graph.operators.movement import Concat
from tuner.graph.operators.products import BiasAdd, MatMul, ZeroPoints
from tuner.graph.operators.quantization import Requantize
from tuner.workloads.tflite.model import TensorInfo
from tuner.workloads.tflite.operation import TfliteOperation

NAME = "UNIDIRECTIONAL_SEQUENCE_LSTM"
# Where its inputs are. Each range has the input, forget, cell and output gate.
FROM_INPUT, FROM_STATE, BIASES, STATE, CELL = range(1, 5), range(5, 9), range(12, 16), 18, 19
EXTRAS = (9, 10, 11, 16, 17, 20, 21, 22, 23)
GATE_WHOLE_BITS = 3


def convert(op: TfliteOperation) -> Buffer:
    _check(op)
    builder, x, state = op.builder, op.operand(0), op.operand(STATE)
    order = (0, 1, 2) if op.option("TimeMajor", False) else (1, 0, 2)
    sequence = builder.transpose(op.tensor(0), order)
    length, batch, _ = ir.shape_of(sequence)
    biases = np.concatenate([op.constant(position, "a bias").ravel() for position in BIASES])
    sums, scale = _gate_sums(op, sequence, x, FROM_INPUT)
    sums = builder.add(BiasAdd(), sums, builder.constant(biases))
    from_inputs = builder.add(Requantize(scale, OutputQuantization.of("int16")), sums)
    unit = _Unit(op, batch, biases.size // 4)
    hidden = builder.constant(np.full((batch, unit.width), state.zero_point, np.int8))
    cell = builder.constant(np.zeros((batch, unit.width), np.int16))
    results = []
    for step in range(length):
        sums, scale = _gate_sums(op, hidden, state, FROM_STATE)
        from_state = builder.add(Requantize(scale, OutputQuantization.of("int32")), sums)
        gates = unit.gates(from_inputs, step, from_state)
        cell = unit.next_cell(gates, cell)
        hidden = unit.output(gates, cell)
        results.append(builder.reshape(hidden, (1, batch, unit.width)))
    return builder.transpose(builder.add(Concat(0), *results), order)


def _check(op: TfliteOperation) -> None:
    if not op.has(1) or any(map(op.has, EXTRAS)) or op.activation != "TANH":
        raise Unsupported("with coupled gates, peepholes, a projection, layer norm or no tanh")
    quantized = [*map(op.operand, (0, *FROM_INPUT, *FROM_STATE, STATE)), op.result]
    if {t.dtype for t in quantized} != {"int8"} or len(op.info.intermediates) != 5:
        raise Unsupported("other than int8 with an int16 cell")
    scaled = (*quantized, op.operand(CELL), op.info.intermediates[4])
    require(all(t.scales.size == 1 and t.scale for t in scaled), "a tensor does not have one scale")
    width = math.prod(op.shape(BIASES[0]))
    shapes = [op.shape(position) for position in (*FROM_INPUT, *FROM_STATE, *BIASES)]
    wanted = [(width, *op.shape(0)[-1:]), (width, width), (width,)]
    require(shapes == [s for s in wanted for _ in range(4)], "its weights do not suit each other")


def _gate_sums(
    op: TfliteOperation, x: Buffer, info: TensorInfo, gates: range
) -> tuple[Buffer, Scale]:
    weights = np.concatenate([op.constant(position, "weights") for position in gates])
    sums = op.builder.add(MatMul(ZeroPoints(info.zero_point)), x, op.builder.constant(weights.T))
    factors = [op.operand(i).scale * info.scale * 2 ** (15 - GATE_WHOLE_BITS) for i in gates]
    return sums, Scale.near(np.repeat(factors, len(weights) // 4), double_rounding=True)


class _Unit:
    """One step of the LSTM. All steps read the same tables, and are the same tasks."""

    def __init__(self, op: TfliteOperation, batch: int, width: int) -> None:
        self.width, self._extents, self._builder = width, {"i": batch, "j": width}, op.builder
        cell_scale, clip = op.operand(CELL).scale, np.float32(op.option("CellClip", 0))
        self._cell_bits = -round(math.log2(cell_scale))
        require(9 <= self._cell_bits <= 15, "the scale of its cell is not from 2**-15 to 2**-9")
        limit = int(min(clip / cell_scale, 2**15 - 1))
        self._cell_bounds = (-limit, limit) if limit > 0 else (-(2**15), 2**15 - 1)
        hidden = op.info.intermediates[4]
        self._scale = Scale.near(np.float32(2.0**-30 / float(hidden.scale)), double_rounding=True)
        self._output = OutputQuantization.of("int8", hidden.zero_point)
        self._logistic = op.builder.constant(fixed_point.logistic_of_int16(GATE_WHOLE_BITS))
        self._tanh = op.builder.constant(fixed_point.tanh_of_int16(GATE_WHOLE_BITS))
        self._cell_tanh = op.builder.constant(fixed_point.tanh_of_int16(15 - self._cell_bits))

    def gates(self, from_inputs: Buffer, step: int, from_state: Buffer) -> Buffer:
        time = self._builder.parameter(np.asarray(step, np.int32))

        def element(i: Expr, j: Expr) -> Expr:
            now = load(from_inputs, [load(time, [0]), i, j]).astype("int32")
            return saturated(now + load(from_state, [i, j]), "int16")

        return self._builder.formula(
            compute("gates", self._extents | {"j": 4 * self.width}, element)
        )

    def next_cell(self, gates: Buffer, cell: Buffer) -> Buffer:
        def element(i: Expr, j: Expr) -> Expr:
            takes, keeps, new = (
                _looked_up(table, load(gates, [i, j + gate * self.width]))
                for gate, table in enumerate((self._logistic, self._logistic, self._tanh))
            )
            kept = _halved(keeps * load(cell, [i, j]).astype("int32"), 15)
            total = kept + _halved(takes * new, 30 - self._cell_bits)
            return clamped(total, *self._cell_bounds).astype("int16")

        return self._builder.formula(compute("cell", self._extents, element))

    def output(self, gates: Buffer, cell: Buffer) -> Buffer:
        def element(i: Expr, j: Expr) -> Expr:
            shows = _looked_up(self._logistic, load(gates, [i, j + 3 * self.width]))
            return shows * _looked_up(self._cell_tanh, load(cell, [i, j]))

        product = self._builder.formula(compute("output", self._extents, element))
        return self._builder.add(Requantize(self._scale, self._output, bound=2**30), product)


def _looked_up(table: Buffer, x: Expr) -> Expr:
    return load(table, [x.astype("int32") + 2**15]).astype("int32")


def _halved(x: Expr, count: int) -> Expr:
    """Halves go away from zero."""
    return (x + 2 ** (count - 1) + (x >> 31)) >> count
