import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import te

from search_spaces.task import Task
from tuner.checking.reference import expect, make_inputs

ROWS = 16
quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def dot_products(length, dtype):
    a, b = (te.placeholder((ROWS, length), dtype, name) for name in "ab")
    k = te.reduce_axis((0, length))
    total = te.compute((ROWS,), lambda i: te.sum(a[i, k] * b[i, k], k))
    return Task.of(te.create_prim_func([a, b, total]))


ORDERS = {
    "as written": lambda terms: terms,
    "backwards": lambda terms: terms[:, ::-1],
    "by sign": lambda terms: np.sort(terms, 1),
    "largest first": lambda terms: np.take_along_axis(terms, np.argsort(-abs(terms), 1), 1),
}
DATA = {
    "one-signed": lambda x, random: abs(x),
    "a wave": lambda x, random: np.sin(np.linspace(0, 2 * np.pi, x.shape[1])) + 0 * x,
    "constant": lambda x, random: random.random((ROWS, 1)) + 0 * x,
    "two values": lambda x, random: np.where(x > 0, 0.1, -0.3),
    "nearly constant": lambda x, random: 0.7 + 1e-6 * x,
    "vanishing": lambda x, random: np.where(np.arange(x.shape[1]) == 0, 1, 2e-4 * abs(x)),
    "of every size": lambda x, random: np.exp(12 * x.astype("float64") - 12),
    "random": lambda x, random: x,
}
kernels = st.tuples(st.sampled_from(list(ORDERS)), st.sampled_from([1, 4, 16]))


def summed(terms, kernel):
    """As a kernel would: one term after another in each lane, and then the lanes."""
    order, lanes = kernel
    terms = np.pad(ORDERS[order](terms), [(0, 0), (0, -terms.shape[1] % lanes)])
    by_lane = np.cumsum(terms.reshape(ROWS, -1, lanes), 1, terms.dtype)[:, -1]
    return np.cumsum(by_lane, 1, terms.dtype)[:, -1]


@quick
@given(
    st.integers(1, 9000),
    st.sampled_from(["float32", "float16"]),
    st.tuples(*[st.sampled_from(list(DATA))] * 2),
    kernels,
    st.booleans(),
)
def test_a_right_sum_passes_in_any_order_and_with_any_signs(length, dtype, data, kernel, worst):
    length = length if dtype == "float32" else 1 + length // 16
    task, random = dot_products(length, dtype), np.random.default_rng(length)
    drawn = random.uniform(-1, 1, (2, ROWS, length))
    inputs = {i: DATA[kind](drawn[i], random).astype(dtype) for i, kind in enumerate(data)}
    result = summed(inputs[0] * inputs[1], kernel)
    assert expect(task, inputs, worst_case=worst).mismatch({2: result}) is None


@pytest.mark.parametrize(("dtype", "longest"), [("float32", 40_000), ("float16", 3000)])
@settings(quick, max_examples=20)
@given(st.floats(0.001, 1), kernels)
def test_one_dropped_term_is_wrong_at_any_length(dtype, longest, share, kernel):
    task = dot_products(int(share * longest), dtype)
    inputs = make_inputs(task, int(share * 1000))
    expected, terms = expect(task, inputs), inputs[0] * inputs[1]
    assert expected.mismatch({2: summed(terms, kernel)}) is None
    terms[5, np.argmin(abs(terms[5]))] = 0
    assert expected.mismatch({2: summed(terms, kernel)}).startswith("1 of 16 elements")
