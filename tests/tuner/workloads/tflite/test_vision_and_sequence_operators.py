"""The operators of segmentation, pose and sequence models, against LiteRT's reference kernels."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tuner.checking.model.segments import evaluate_graph
from tuner.errors import ScheduleError
from tuner.exporting.runtime_check import compare_model
from tuner.workloads.loading import load_workload
from tuner.workloads.tflite import resizing

seeds, sides, extents = st.integers(0, 2**31), st.integers(1, 4), st.integers(1, 17)
any_type, flags = st.sampled_from(["int8", "uint8", "float32"]), st.booleans()
few, many = settings(max_examples=12), settings(max_examples=25)
MODES = [{}, {"alignCorners": True}, {"halfPixelCenters": True}]


@many
@given(seeds, any_type, sides, sides, sides, flags, flags, st.sampled_from([0, 1, 3]))
def test_transposed_convolution(
    new_model, matches_litert, seed, dtype, r, s, stride, same, has_bias, act
):
    m = new_model(seed, dtype)
    steps = m.rng.uniform(0.3, 2, 3 if dtype == "int8" else 1) / 400
    sizes = [
        n * step - m.rng.integers(step) if same else (n - 1) * step + taps + m.rng.integers(step)
        for n, taps, step in ((4, r, stride), (5, s, 2))
    ]
    w = m.weights((3, r, s, 2), steps, zero=0 if dtype == "int8" else None)
    inputs = [
        np.array([2, *sizes, 3]),
        w,
        m.input((2, 4, 5, 2)),
        *[m.bias(steps * 0.05, 3)] * has_bias,
    ]
    options = {"strideH": stride, "strideW": 2, "padding": 1 - same, "fusedActivationFunction": act}
    m.op("TRANSPOSE_CONV", inputs, m.tensor(scale=0.05), "TransposeConv", **options)
    matches_litert(m.save())


def in_float32(workload, *inputs):
    return evaluate_graph(workload.graph, inputs)


def resized(m, kind, before, after, mode):
    x = m.input((2, *before, 8))
    name = "RESIZE_BILINEAR" if kind == "Bilinear" else "RESIZE_NEAREST_NEIGHBOR"
    m.op(name, [x, np.array(after)], m.like(x), f"Resize{kind}", **mode)
    return m.save()


@pytest.mark.parametrize("kind", ["Bilinear", "NearestNeighbor"])
@many
@given(seeds, any_type, *[st.tuples(extents, extents)] * 2, st.sampled_from(MODES))
def test_resizes(new_model, matches_litert, kind, seed, dtype, before, after, mode):
    assume(before != after)
    matches_litert(resized(new_model(seed, dtype), kind, before, after, mode), run=in_float32)


@pytest.mark.parametrize("after", [(60, 50), (40, 80)])
def test_a_compiled_uint8_resize_breaks_ties_as_litert_does(new_model, matches_litert, run, after):
    path = resized(new_model(0, "uint8"), "Bilinear", (10, 10), after, MODES[2])
    matches_litert(path, run=run)


def test_one_step_is_a_mismatch_with_litert(new_model, monkeypatch):
    path = resized(new_model(), "Bilinear", (7, 7), (30, 30), MODES[2])
    assert compare_model(load_workload(path, {})).runtime.startswith("LiteRT")
    monkeypatch.setattr(resizing, "FRACTION_BITS", 11)
    with pytest.raises(ScheduleError, match=r"LiteRT.*node 0 \(RESIZE_BILINEAR\) is the first"):
        compare_model(load_workload(path, {}))


@many
@given(seeds, any_type, st.sampled_from(["Max", "Min"]), st.integers(-3, 2), flags)
def test_arg_max_and_min(new_model, matches_litert, seed, dtype, kind, axis, is_long):
    m = new_model(seed, dtype)
    x, result = m.input((3, 4, 5)), m.tensor(dtype="int64" if is_long else "int32")
    m.op(
        f"ARG_{kind.upper()}",
        [x, np.array([axis])],
        result,
        f"Arg{kind}",
        outputType=2 + 2 * is_long,
    )
    # Along the last axis, LiteRT's vector code treats a NaN in another way than its scalar code.
    ends = [-np.inf, np.inf, 1, *[np.nan] * (axis % 3 != 2)]
    ends = ends if dtype == "float32" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    matches_litert(m.save(), m.rng.choice(ends, (3, 4, 5)).astype(dtype))


NUMBERS = st.sampled_from(["int8", "uint8", "int16", "int32", "int64", "float32"])


@many
@given(NUMBERS, NUMBERS)
def test_cast(new_model, matches_litert, source, target):
    assume(source != target)
    m = new_model()
    m.op("CAST", [m.input((99,), None, dtype=source)], m.tensor(dtype=target))
    values = np.linspace(0, 127, 99) if source == "float32" else np.arange(99) * 701 - 9999
    matches_litert(m.save(), values.astype(source))


@many
@given(seeds, any_type, st.integers(0, 2), st.integers(0, 2), st.integers(0, 2))
def test_gather(new_model, matches_litert, seed, dtype, axis, batches, rank):
    m, shape, batches = new_model(seed, dtype), (2, 3, 4), min(batches, axis)
    given = (*shape[:batches], *(5, 2)[:rank])
    x, indices = m.input(shape), m.input(given, None, dtype="int32")
    m.op("GATHER", [x, indices], m.like(x), "Gather", axis=axis - 3 * (seed % 2), batchDims=batches)
    values = m.values(shape, dtype).astype(dtype)
    matches_litert(m.save(), values, np.asarray(m.rng.integers(0, shape[axis], given), "int32"))


@few
@given(seeds, any_type, st.integers(1, 3), st.integers(0, 2))
def test_gather_nd(new_model, matches_litert, seed, dtype, depth, rank):
    m, shape, given = new_model(seed, dtype), (2, 3, 4), (*(5, 2)[:rank], depth)
    x, indices = m.input(shape), m.input(given, None, dtype="int64")
    m.op("GATHER_ND", [x, indices], m.like(x))
    values = m.values(shape, dtype).astype(dtype)
    matches_litert(m.save(), values, m.rng.integers(0, shape[:depth], given))


@pytest.mark.parametrize(
    "name", ["ADD", "SUB", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD", "SQUARED_DIFFERENCE"]
)
def test_int32_arithmetic(new_model, matches_litert, run, name):
    m = new_model(0, "int32")
    kind = name.title() if len(name) == 3 else None
    m.op(name, [m.input((41, 1), None), m.input((6,), None)], m.tensor(), kind)
    a, b = np.arange(-20, 21, dtype="int32")[:, None], np.int32([-7, -2, -1, 1, 3, 900])
    workload = matches_litert(m.save(), a, b, run=run)
    run(workload, np.full_like(a, -(2**31)), np.int32([0, -1] * 3))  # no trap


@few
@given(seeds, flags, flags, flags, flags, flags, st.sampled_from([4, 1]), st.sampled_from([0, 0.7]))
def test_float_lstm(
    new_model, matches_litert, seed, time_major, coupled, peeps, projects, norms, act, clip
):
    m = new_model(seed, "float32")
    width, outputs = 6, 3 if projects else 6

    def for_gates(shape, count=4, present=True):
        absent = [(coupled and not gate) or not present for gate in range(count)]
        return [-1 if each else m.weights(shape, None) for each in absent]

    states = [m.tensor((2, outputs)), m.tensor((2, width))]
    for state in states:
        m.graph.tensors[state].isVariable = True
    inputs = [m.input((3, 2, 5) if time_major else (2, 3, 5))]
    inputs += [*for_gates((width, 5)), *for_gates((width, outputs))]
    inputs += [*for_gates((width,), 3, peeps), *for_gates((width,))]
    inputs += [m.weights((3, width), None), m.weights((3,), None)] if projects else [-1, -1]
    inputs += [*states, *for_gates((width,), 4, norms)]
    options = {"timeMajor": time_major, "cellClip": clip, "projClip": clip}
    options["fusedActivationFunction"] = act
    m.op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, m.tensor(), "UnidirectionalSequenceLSTM", **options
    )
    matches_litert(m.save())


@pytest.mark.parametrize("name", ["RELU", "RELU6", "HARD_SWISH", "LOGISTIC", "TANH", "ABS"])
def test_an_activation_keeps_a_nan(new_model, matches_litert, run_lowered, name):
    m = new_model(0, "float32")
    m.op(name, [m.input((4,))], m.tensor())
    matches_litert(m.save(), np.float32([np.nan, 1e30, -1e30, 1]), run=run_lowered)


@pytest.mark.parametrize(("name", "sign"), [("REDUCE_MAX", -1), ("REDUCE_MIN", 1)])
def test_a_reduction_of_infinities_is_infinite(new_model, run_lowered, name, sign):
    m = new_model(0, "float32")
    m.op(name, [m.input((2, 3)), np.array([1])], m.tensor(), "Reducer")
    x = np.float32([[sign * np.inf] * 3, [1, np.nan, 2]])
    np.testing.assert_array_equal(
        run_lowered(load_workload(m.save(), {}), x)[0], [sign * np.inf, np.nan]
    )
