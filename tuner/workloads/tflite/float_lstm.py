"""The float LSTM, unrolled over time. Every call starts from a zero state."""

import operator

import numpy as np
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from tuner.graph.basics import clamped
from tuner.graph.errors import Unsupported, require
from tuner.graph.formulas import compute, literal, load
from tuner.graph.operators.general import Clip
from tuner.graph.operators.movement import Concat
from tuner.graph.operators.products import BiasAdd, MatMul
from tuner.graph.operators.reductions import LayerNorm
from tuner.workloads.tflite.lstm import BIASES, FROM_INPUT, FROM_STATE
from tuner.workloads.tflite.operation import ACTIVATION_BOUNDS, TfliteOperation

INPUT, FORGET, CELL, OUTPUT = range(4)
PEEPHOLES, NORMS = {INPUT: 9, FORGET: 10, OUTPUT: 11}, range(20, 24)
PROJECTION, PROJECTION_BIAS = 16, 17
NORM_EPSILON = 1e-8


def convert(op: TfliteOperation) -> Buffer:
    if {t.dtype for t in op.info.inputs if t is not None} != {"float32"}:
        raise Unsupported("dynamic-range quantized")
    if op.activation not in (*ACTIVATION_BOUNDS, "TANH"):
        raise Unsupported(f"with {op.activation}")
    require(len(op.shape(0)) == 3, f"its input {op.shape(0)} is not a batch of sequences")
    builder, order = op.builder, (0, 1, 2) if op.option("TimeMajor", False) else (1, 0, 2)
    sequence = builder.transpose(op.tensor(0), order)
    (length, batch, _), unit = ir.shape_of(sequence), _FloatUnit(op)
    from_inputs = builder.add(MatMul(), sequence, unit.joined(FROM_INPUT))
    if not op.has(NORMS[FORGET]):
        from_inputs = builder.add(BiasAdd(), from_inputs, unit.joined(BIASES))
    recurrent = unit.joined(FROM_STATE)
    hidden = builder.constant(np.zeros((batch, ir.shape_of(recurrent)[0]), np.float32))
    cell = builder.constant(np.zeros((batch, unit.width), np.float32))
    results = []
    for step in range(length):
        from_state = builder.add(MatMul(), hidden, recurrent)
        hidden, cell = unit.next_state(unit.sums(from_inputs, step, from_state), cell)
        results.append(builder.reshape(hidden, (1, batch, -1)))
    return builder.transpose(builder.add(Concat(0), *results), order)


class _FloatUnit:
    """One step of the LSTM. Without an input gate, the cell takes in as much as it forgets."""

    def __init__(self, op: TfliteOperation) -> None:
        self._op, self._builder = op, op.builder
        self._gates = [FORGET, CELL, OUTPUT] + [INPUT] * op.has(FROM_INPUT[INPUT])
        self.width = op.constant(BIASES[FORGET], "a bias").size

    def joined(self, positions: range) -> Buffer:
        """The gates' weights or biases, side by side along the last axis."""
        parts = [self._op.constant(positions[gate], "weights") for gate in self._gates]
        fits = all(part.shape == (self.width, *parts[0].shape[1:2]) for part in parts)
        require(fits, "its weights do not suit each other")
        return self._builder.constant(np.concatenate(parts).T)

    def sums(self, from_inputs: Buffer, step: int, from_state: Buffer) -> Buffer:
        time = self._builder.parameter(np.asarray(step, np.int32))

        def element(i: Expr, j: Expr) -> Expr:
            return load(from_inputs, [load(time, [0]), i, j]) + load(from_state, [i, j])

        extents = dict(zip("ij", ir.shape_of(from_state), strict=True))
        return self._builder.formula(compute("gates", extents, element))

    def next_state(self, sums: Buffer, cell: Buffer) -> tuple[Buffer, Buffer]:
        op, builder, one = self._op, self._builder, literal(1, "float32")

        def next_cell(old: Expr, keeps: Expr, new: Expr, takes: Expr | None = None) -> Expr:
            share = one - tirx.sigmoid(keeps) if takes is None else tirx.sigmoid(takes)
            return tirx.sigmoid(keeps) * old + share * self._activated(new)

        gates = [self._gate(gate, sums, cell) for gate in self._gates if gate != OUTPUT]
        cell = self._clipped(builder.elementwise("cell", next_cell, cell, *gates), "CellClip")
        hidden = builder.elementwise(
            "output",
            lambda shows, x: tirx.sigmoid(shows) * self._activated(x),
            self._gate(OUTPUT, sums, cell),
            cell,
        )
        if not op.has(PROJECTION):
            return hidden, cell
        hidden = builder.add(MatMul(), hidden, builder.transpose(op.tensor(PROJECTION), (1, 0)))
        if op.has(PROJECTION_BIAS):
            hidden = builder.add(BiasAdd(), hidden, op.tensor(PROJECTION_BIAS))
        return self._clipped(hidden, "ProjClip"), cell

    def _gate(self, gate: int, sums: Buffer, cell: Buffer) -> Buffer:
        """A gate before its activation."""
        op, builder = self._op, self._builder
        x = builder.take_block(sums, [0, self._gates.index(gate) * self.width], [-1, self.width])
        if gate in PEEPHOLES and op.has(PEEPHOLES[gate]):
            seen = builder.elementwise("mul", operator.mul, cell, op.tensor(PEEPHOLES[gate]))
            x = builder.elementwise("add", operator.add, x, seen)
        if op.has(NORMS[FORGET]):
            norm = LayerNorm((1,), NORM_EPSILON, scales=True, shifts=True)
            x = builder.add(norm, x, op.tensor(NORMS[gate]), op.tensor(BIASES[gate]))
        return x

    def _activated(self, x: Expr) -> Expr:
        name = self._op.activation
        return tirx.tanh(x) if name == "TANH" else clamped(x, *ACTIVATION_BOUNDS[name])

    def _clipped(self, x: Buffer, option: str) -> Buffer:
        limit = self._op.option(option, 0)
        return self._builder.add(Clip(-limit, limit), x) if limit > 0 else x
