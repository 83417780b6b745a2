"""Softmax of 8-bit rows in fixed point. Fractions have 31 bits unless a comment says otherwise.

An element's distance from the row's maximum has 256 values, so its exponential is a table.
`softmax` is LiteRT's reference kernel bit for bit, which inverts the sum by three Newton steps.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from search_spaces.stages import Stage
from tuner.graph.basics import clamped
from tuner.graph.formulas import compute, literal, load, new_buffer, reduce, task_of
from tuner.graph.integer.fixed_point import FIRST_GUESS, exp_of_negative, times
from tuner.graph.integer.rescale import saturated
from tuner.graph.integer.scales import Array, OutputQuantization, Scale
from tuner.graph.network import Network

ONE = 2**31 - 1

# Gives an element of a stage.
Element = Callable[..., Expr]


def softmax(network: Network, x: Buffer, step: float, dtype: str) -> Buffer:
    """Along the last axis. `step` is the input's scale. The result counts 256ths from its least."""
    rows = _Rows(x)
    total = rows.sum(rows.width, lambda i, j: (rows.exponential(i, j) + 2**11) >> 12)
    bits = rows.sum(48, lambda i, k: (total(i) >> k > 0).astype("int64"))
    length = rows.each(lambda i: clamped(bits(i), 1, 48))
    inverse = _inverse(rows, rows.each(lambda i: (total(i) << 31) >> length(i)))

    def share(i: Expr, j: Expr) -> Expr:
        shift = length(i) + 3
        rounded = (times(inverse(i), rows.exponential(i, j)) + (_wide(1) << (shift - 1))) >> shift
        return saturated(rounded.astype("int32") + int(np.iinfo(dtype).min), dtype)

    return rows.finish(network, _exponentials(step), share)


def softmax_to_scale(
    network: Network, x: Buffer, step: float, result_step: float, output: OutputQuantization
) -> Buffer:
    """The true softmax, rounded once, for a result of any scale."""
    rows = _Rows(x)
    total = rows.sum(rows.width, rows.exponential)
    whole = _wide(round(2**42 / result_step))
    inverse = rows.each(lambda i: tirx.truncdiv(whole, clamped(total(i), 2**30, math.inf)))

    def share(i: Expr, j: Expr) -> Expr:
        steps = ((rows.exponential(i, j) >> 1) * inverse(i) + 2**40) >> 41
        return clamped(steps + output.zero_point, output.low, output.high).astype(output.dtype)

    return rows.finish(network, np.rint(np.exp(-np.arange(256) * step) * ONE), share)


class _Rows:
    """The stages of a softmax, which is one task."""

    def __init__(self, tensor: Buffer) -> None:
        *leading, self.width = ir.shape_of(tensor)
        self._tensor, self._rows = tensor, {"i": math.prod(leading)}
        self._x = x = new_buffer("x", (self._rows["i"], self.width), ir.dtype_of(tensor))
        self._table = new_buffer("exponentials", (256,), "uint32")
        self._stages: list[Stage] = []
        top = self._add(reduce, {"j": self.width}, lambda i, j: load(x, [i, j]), "max")

        def exponential(i: Expr, j: Expr) -> Expr:
            distance = top(i).astype("int32") - load(x, [i, j]).astype("int32")
            return load(self._table, [distance & 255]).astype("int64")

        self.exponential = self._add(compute, exponential, whole=True)

    def each(self, formula: Element) -> Element:
        return self._add(compute, formula)

    def sum(self, terms: int, formula: Element) -> Element:
        return self._add(reduce, {"j": terms}, formula)

    def finish(self, network: Network, exponentials: Array, result: Element) -> Buffer:
        self._add(compute, result, whole=True)
        task = task_of([self._x, self._table, self._stages[-1].buffer], self._stages, ())
        rows = network.reshape(self._tensor, ir.shape_of(self._x))
        (shares,) = network.call(
            task.original, [rows, network.constant(exponentials.astype(np.uint32))]
        )
        return network.reshape(shares, ir.shape_of(self._tensor))

    def _add(self, make: Callable[..., Stage], *arguments: Any, whole: bool = False) -> Element:
        extents = self._rows | ({"j": self.width} if whole else {})
        self._stages.append(stage := make(f"softmax_{len(self._stages)}", extents, *arguments))
        return lambda *at: load(stage.buffer, at)


def _inverse(rows: _Rows, half: Element) -> Element:
    """`1 / (2 * half)`, for `half` from 1/2 to 1. The guesses have 29 fractional bits."""

    def better(guess: Element) -> Element:
        return rows.each(lambda i: guess(i) + times(guess(i), 2**29 - times(guess(i), half(i))) * 4)

    start, slope = (round(number * 2**29) for number in FIRST_GUESS)
    guess = better(better(better(rows.each(lambda i: times(half(i), _wide(slope)) + start))))
    return rows.each(lambda i: clamped(guess(i) * 2, 0, ONE))


def _exponentials(step: float) -> Array:
    """`exp(-distance * step)` for each distance."""
    scale = Scale.near(min(step * 2**26, ONE) / 2**31)
    left_shift = 62 - scale.shift.item()
    distances = np.arange(256, dtype=np.int64)
    counts = distances <= math.floor(31 * 2.0 ** (26 - left_shift))
    argument = times(-distances * counts << left_shift, scale.multiplier)
    return np.asarray(exp_of_negative(argument, 5, 31) * counts)


def _wide(value: int) -> Expr:
    return literal(value, "int64")
