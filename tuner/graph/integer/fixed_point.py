"""The exponential, logistic and tanh of LiteRT's integer kernels, for filling tables.

A number is an integer of `bits` bits and a sign, `whole` of which lie above the point. Results
are fractions. The roundings are part of the definition, so the order of operations matters.
"""

import math
from typing import Any

import numpy as np

from tuner.graph.integer.scales import Array

#: A line through 1 / x from 1/2 to 1, from which Newton's method starts.
FIRST_GUESS = (48 / 17, -32 / 17)


def times(a: Any, b: Any, bits: int = 31) -> Any:
    """The product with a fraction, of arrays or of expressions."""
    return (a * b + 2 ** (bits - 1)) >> bits


def halved(x: Array, count: int) -> Array:
    """Halves go away from zero."""
    return np.asarray((x + (1 << (count - 1)) - (x < 0)) >> count)


def exp_of_negative(argument: Array, whole: int, bits: int) -> Array:
    """A polynomial for the last quarter, and one factor for each bit above it."""
    one, quarter = 2**bits - 1, 2 ** (bits - whole - 2)
    near_zero = (argument & (quarter - 1)) - quarter
    x = (near_zero << whole) + 2 ** (bits - 3)  # the series is around -1/8
    square = times(x, x, bits)
    higher = halved(times(square, square, bits), 2) + times(square, x, bits)
    series = x + halved(times(higher, round(2**bits / 3), bits) + square, 1)
    centre = round(math.exp(-1 / 8) * 2**bits)
    result = np.minimum(centre + times(series, centre, bits), one)
    for bit in range(min(whole, 5) + 2):
        smaller = times(result, round(math.exp(-(2.0**bit) / 4) * 2**bits), bits)
        result = np.where((near_zero - argument) & (quarter << bit), smaller, result)
    return np.asarray(np.where(argument == 0, one, result) * (argument >= -128 * quarter))


def logistic_of_int16(whole: int) -> Array:
    """For each int16, from the least."""
    x = np.arange(-(2**15), 2**15)
    above = np.minimum(2 * _two_over_one_plus(exp_of_negative(-np.abs(x), whole, 15)), 2**15 - 1)
    return np.select([x > 0, x < 0], [above, 2**15 - 1 - above], 2**14).astype(np.int16)


def tanh_of_int16(whole: int) -> Array:
    x = np.arange(-(2**15), 2**15)
    inverse = _two_over_one_plus(exp_of_negative(-np.abs(x), whole + 1, 15))
    return np.asarray(np.sign(x) * np.minimum(4 * (inverse - 2**13), 2**15 - 1), np.int16)


def _two_over_one_plus(x: Array) -> Array:
    """Of a fraction of 15 bits. The result has 13 bits below the point."""
    half, (start, slope) = (x + 2**15) >> 1, (round(number * 2**13) for number in FIRST_GUESS)
    guess = start + times(half, slope, 15)
    for _ in range(3):
        guess = guess + 4 * times(guess, 2**13 - times(guess, half, 15), 15)
    return np.asarray(guess)
