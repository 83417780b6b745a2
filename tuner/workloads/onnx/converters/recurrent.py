"""RNN, GRU and LSTM, unrolled.

The inputs of all steps meet their weights in one product. Each step is then a product with the
state and one or two elementwise tasks, and all steps share those tasks.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from tuner.graph.errors import Unsupported, require
from tuner.graph.formulas import INDEX, load
from tuner.graph.operators.products import MatMul
from tuner.workloads.onnx.converters.activations import FORMULAS, like
from tuner.workloads.onnx.converters.control import steps_of
from tuner.workloads.onnx.converters.movement import pieces, stacked
from tuner.workloads.onnx.node import OnnxNode
from tuner.workloads.onnx.table import converter

Activation = Callable[[Expr], Expr]
# The number of gates, and the activations that apply unless the node names others.
_KINDS = {
    "RNN": (1, ["Tanh"]),
    "GRU": (3, ["Sigmoid", "Tanh"]),
    "LSTM": (4, ["Sigmoid", "Tanh", "Tanh"]),
}
_ACTIVATIONS: dict[str, Callable[..., Expr]] = {
    **{name.lower(): formula for name, formula in FORMULAS.items()},
    "affine": lambda x, *, alpha=1.0, beta=0.0: x * like(alpha, x) + like(beta, x),
    "scaledtanh": lambda x, *, alpha=1.0, beta=1.0: tirx.tanh(x * like(beta, x)) * like(alpha, x),
}


@converter(*_KINDS)
def _recurrent(
    node: OnnxNode,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    output_sequence: int = 1,
) -> tuple[Buffer, ...]:
    builder, (gates, usual) = node.builder, _KINDS[node.op_type]
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    sides, size = len(backwards), hidden_size or node.shape(2)[-1]
    fits = len(node.shape()) == 3 and node.shape(2) == (sides, gates * size, size)
    fits = fits and node.shape(1) == (sides, gates * size, node.shape()[-1])
    require(fits, f"its weights do not suit its input {node.shape()} and {size} hidden units")
    if 0 in node.shape()[:2]:
        raise Unsupported("on an empty sequence")
    functions = _activations(activations or usual * sides, activation_alpha, activation_beta)
    require(len(functions) >= sides * len(usual), "it names too few activations")

    def time_first(x: Buffer) -> Buffer:
        return builder.transpose(x, (1, 0, 2)) if layout else x

    def of_side(position: int, side: int) -> Buffer | None:
        if not node.has(position):
            return None
        x = time_first(node.wide(position)) if position in (5, 6) else node.wide(position)
        return node.apply("Gather", x, side)

    sequences, finals = [], []
    for side, is_backward in enumerate(backwards):
        own = functions[side * len(usual) : (side + 1) * len(usual)]
        cell = _Cell(node, size, own, clip, bool(linear_before_reset), bool(input_forget))
        operands = [of_side(position, side) for position in (1, 2, 3, 5, 6, 7)]
        outputs, state = cell.run(time_first(node.wide()), *operands, is_backward=is_backward)
        sequences.append(stacked(builder, outputs, 0))
        finals.append(state)
    whole = stacked(builder, sequences, 1)
    results = [builder.transpose(whole, (2, 0, 1, 3)) if layout else whole]
    results += [stacked(builder, states, layout) for states in zip(*finals, strict=True)]
    return tuple(map(node.narrow, results))


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Each activation that has an alpha or a beta takes the next one."""
    left, functions = {"alpha": list(alphas), "beta": list(betas)}, list[Activation]()
    for name in names:
        if (formula := _ACTIVATIONS.get(name.lower())) is None:
            raise Unsupported(f"with the activation {name}")
        known = inspect.signature(formula).parameters
        given = {key: values.pop(0) for key, values in left.items() if key in known and values}
        functions.append(functools.partial(formula, **given))
    return functions


@dataclass(eq=False)
class _Cell:
    """One direction of a recurrent layer. `run` sets the fields that have no value yet."""

    node: OnnxNode
    size: int
    activations: Sequence[Activation]
    clip: float | None
    resets_late: bool
    couples_gates: bool
    fed: Buffer = None
    step: Expr = None

    def run(
        self,
        x: Buffer,
        w: Buffer,
        r: Buffer,
        bias: Buffer | None,
        h: Buffer | None,
        c: Buffer | None,
        peepholes: Buffer | None,
        *,
        is_backward: bool,
    ) -> tuple[list[Buffer], list[Buffer]]:
        """The output of each step, and the last state."""
        node, builder, size = self.node, self.node.builder, self.size
        (length, batch, _), dtype = builder.shape(x), ir.dtype_of(x)
        width = builder.shape(r)[0]
        bias = builder.constant(np.zeros(2 * width, dtype)) if bias is None else bias
        early, late = pieces(builder, bias, 0, [width, width])
        # Only the bias that a GRU's reset gate multiplies cannot join that of the inputs.
        joins = np.arange(width) < (2 * size if self.resets_late else width)
        early = node.apply("Add", early, node.apply("Where", joins, late, np.zeros((), dtype)))
        self.fed = node.apply("Add", builder.add(MatMul(), x, builder.transpose(w, (1, 0))), early)
        zeros = builder.compute("zeros", (batch, size), lambda *at: like(0, x))
        state = [zeros if each is None else each for each in (h, c)][: 1 + (node.op_type == "LSTM")]
        r, outputs = builder.transpose(r, (1, 0)), []
        is_split = node.op_type == "GRU" and not self.resets_late
        weights = pieces(builder, r, 1, [2 * size, size]) if is_split else [r]
        cells: dict[str, Callable[..., list[Buffer]]] = {
            "RNN": functools.partial(self._rnn, r),
            "GRU": lambda h: self._gru(weights, late, h),
            "LSTM": functools.partial(self._lstm, r, peepholes),
        }
        for step in steps_of(length)[:: -1 if is_backward else 1]:
            self.step = load(builder.parameter(np.array([step], INDEX)), [0])
            new = cells[node.op_type](*state)
            outputs.append(self._within_length(new[0], zeros))
            state = list(map(self._within_length, new, state))
        return outputs[:: -1 if is_backward else 1], state

    def _within_length(self, new: Buffer, old: Buffer) -> Buffer:
        if not self.node.has(4):
            return new
        lengths, known = self.node.tensor(4), self.node.known(4)
        if known is not None and (known == self.node.builder.shape(self.fed)[0]).all():
            return new

        def element(b: Expr, j: Expr) -> Expr:
            is_running = self.step < load(lengths, [b]).astype(INDEX)
            return tirx.Select(is_running, load(new, [b, j]), load(old, [b, j]))

        return self._state("masked", element)

    def _state(self, name: str, element: Callable[[Expr, Expr], Expr]) -> Buffer:
        builder = self.node.builder
        return builder.compute(name, (builder.shape(self.fed)[1], self.size), element)

    def _gate(self, function: int, gate: int, b: Expr, j: Expr, recurrent: Expr) -> Expr:
        value = load(self.fed, [self.step, b, j + gate * self.size]) + recurrent
        if self.clip is not None:
            value = tirx.Min(tirx.Max(value, like(-self.clip, value)), like(self.clip, value))
        return self.activations[function](value)

    def _rnn(self, r: Buffer, h: Buffer) -> list[Buffer]:
        sums = self.node.builder.add(MatMul(), h, r)
        return [self._state("rnn", lambda b, j: self._gate(0, 0, b, j, load(sums, [b, j])))]

    def _gru(self, weights: Sequence[Buffer], bias: Buffer, h: Buffer) -> list[Buffer]:
        builder, size = self.node.builder, self.size
        sums = builder.add(MatMul(), h, weights[0])

        def gate(number: int, b: Expr, j: Expr) -> Expr:
            return self._gate(0, number, b, j, load(sums, [b, j + number * size]))

        if not self.resets_late:
            reset = self._state("gru_reset", lambda b, j: gate(1, b, j) * load(h, [b, j]))
            hidden = builder.add(MatMul(), reset, weights[1])

        def element(b: Expr, j: Expr) -> Expr:
            if self.resets_late:
                last = j + 2 * size
                recurrent = gate(1, b, j) * (load(sums, [b, last]) + load(bias, [last]))
            else:
                recurrent = load(hidden, [b, j])
            update, candidate = gate(0, b, j), self._gate(1, 2, b, j, recurrent)
            return (like(1, update) - update) * candidate + update * load(h, [b, j])

        return [self._state("gru", element)]

    def _lstm(self, r: Buffer, peepholes: Buffer | None, h: Buffer, c: Buffer) -> list[Buffer]:
        """The gates are stored in the order input, output, forget, candidate."""
        sums = self.node.builder.add(MatMul(), h, r)

        def gate(number: int, b: Expr, j: Expr, seen: Buffer) -> Expr:
            at = j + number * self.size
            recurrent = load(sums, [b, at])
            if peepholes is not None and number < 3:
                recurrent += load(peepholes, [at]) * load(seen, [b, j])
            return self._gate(number == 3, number, b, j, recurrent)

        def memory(b: Expr, j: Expr) -> Expr:
            taken = gate(0, b, j, c)
            kept = like(1, taken) - taken if self.couples_gates else gate(2, b, j, c)
            return kept * load(c, [b, j]) + taken * gate(3, b, j, c)

        def output(b: Expr, j: Expr) -> Expr:
            return gate(1, b, j, new) * self.activations[2](load(new, [b, j]))

        new = self._state("lstm_cell", memory)
        return [self._state("lstm_output", output), new]
