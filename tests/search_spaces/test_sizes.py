import itertools
import operator
import pickle
import random

import numpy as np
import pytest
from tvm import tirx

from search_spaces import ir
from search_spaces.size_expressions import size_expression, size_of
from search_spaces.sizes import NeedsOneSize, SizeRange, bounds_of, size_at

PAST, SEQ = SizeRange("past", 0, 7), SizeRange("seq", 1, 9)


def test_arithmetic_agrees_with_that_on_numbers():
    draw = random.Random(0)
    for _ in range(60):
        steps = [
            (op, draw.randint(1, 5) if op in (operator.floordiv, operator.mod) else operand)
            for op in draw.choices([getattr(operator, n) for n in _OPERATORS], k=4)
            for operand in [draw.choice([PAST, SEQ, draw.randint(-4, 4)])]
        ]
        size = _through(steps, {})
        assert size_of(size_expression(size)) == size == pickle.loads(pickle.dumps(size))
        for past, seq in itertools.product(range(8), range(1, 10)):
            sizes = {"past": past, "seq": seq}
            assert size_at(size, sizes) == _through(steps, sizes)
            assert bounds_of(size)[0] <= size_at(size, sizes) <= bounds_of(size)[1]


_OPERATORS = ("add", "sub", "mul", "floordiv", "mod")


def _through(steps, sizes):
    value = size_at(SEQ, sizes)
    for op, operand in steps:
        value = op(value, size_at(operand, sizes))
    return value


def test_equal_formulas_are_equal_and_what_cancels_is_a_number():
    total = PAST + SEQ
    assert total == SEQ + PAST != SEQ
    assert total - PAST is SEQ
    assert (SEQ * total * 768) // (12 * total) == 64 * SEQ
    assert type(total - SEQ - PAST) is int
    assert str(2 * total - 1) == "2*past+2*seq-1"
    assert list(np.array([total, 3]) * np.int64(2)) == [2 * total, 6]


def test_an_order_is_answered_only_if_the_whole_range_agrees():
    assert min(SEQ, 2**63 - 1) is SEQ
    assert PAST < PAST + SEQ <= 16
    for use in (lambda: SEQ > 1, lambda: range(SEQ), lambda: 5 // SEQ, lambda: float(SEQ)):
        with pytest.raises(NeedsOneSize, match="--dim seq=N"):
            use()


def test_a_size_can_be_an_operand_of_tvm():
    i = tirx.Var("i", "int64")
    for expr in (i - SEQ, SEQ - i, i < SEQ, tirx.Min(i, SEQ)):
        assert size_expression(SEQ) in ir.variables_in(expr)
