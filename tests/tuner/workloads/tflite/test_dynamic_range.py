"""Operators with int8 weights and float inputs, against LiteRT's reference kernels."""

import numpy as np
import pytest

from search_spaces import ir

FLOAT = {"dtype": "float32"}


def bias(m, channels):
    return m.tensor([channels], data=m.values(channels, "float32"), **FLOAT)


def steps(m, channels, by_channel):
    return m.rng.uniform(0.002, 0.02, channels if by_channel else 1)


def sums_are_integers(workload):
    stages = [stage for each in workload.tasks for stage in each.task.stages]
    return {ir.dtype_of(stage.buffer) for stage in stages if stage.reducer == "sum"} == {"int32"}


@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.parametrize("asymmetric", [False, True])
def test_fully_connected(new_model, matches_litert, asymmetric, by_channel):
    m = new_model()
    w = m.weights((9, 20), steps(m, 9, by_channel), zero=0)
    options = {"asymmetricQuantizeInputs": asymmetric, "fusedActivationFunction": 1}
    inputs = [m.input((2, 3, 20), **FLOAT), w, bias(m, 9)]
    m.op(
        "FULLY_CONNECTED", inputs, m.tensor(**FLOAT), "FullyConnected", keepNumDims=True, **options
    )
    x = m.values((2, 3, 20), "float32").astype("float32")
    x[0, 0], x[0, 1], x[1, 0] = 0, np.abs(x[0, 1]), x[1, 0] * 100
    assert sums_are_integers(matches_litert(m.save(), x))


@pytest.mark.parametrize("asymmetric", [False, True])
def test_batch_matmul(new_model, matches_litert, asymmetric):
    m = new_model()
    inputs = [m.input((2, 5, 12), **FLOAT), m.weights((12, 7), 0.01, zero=0)]
    m.op(
        "BATCH_MATMUL",
        inputs,
        m.tensor(**FLOAT),
        "BatchMatMul",
        asymmetricQuantizeInputs=asymmetric,
    )
    assert sums_are_integers(matches_litert(m.save()))


@pytest.mark.parametrize(("depthwise", "by_channel"), [(False, False), (False, True), (True, True)])
def test_convolutions(new_model, matches_litert, depthwise, by_channel):
    m = new_model()
    shape, kind = ((1, 3, 3, 6), "DepthwiseConv2D") if depthwise else ((6, 3, 3, 6), "Conv2D")
    w = m.weights(shape, steps(m, 6, by_channel), zero=0, axis=3 * depthwise)
    inputs = [m.input((2, 7, 8, 6), **FLOAT), w, bias(m, 6)]
    options = {"strideH": 2, "strideW": 1} | ({"depthMultiplier": 1} if depthwise else {})
    name = "DEPTHWISE_CONV_2D" if depthwise else "CONV_2D"
    m.op(name, inputs, m.tensor(**FLOAT), kind, **options)
    assert sums_are_integers(matches_litert(m.save()))


@pytest.mark.parametrize("by_row", [False, True])
def test_an_embedding_table_stays_in_bytes(new_model, matches_litert, by_row):
    m = new_model()
    table = m.weights((11, 6), steps(m, 11, by_row), zero=0)
    m.op("EMBEDDING_LOOKUP", [m.input((4,), None, dtype="int32"), table], m.tensor(**FLOAT))
    workload = matches_litert(m.save(), np.array([10, 0, 3, 3], "int32"))
    assert ("uint8", (11, 6)) in [(t.dtype, t.shape) for t in workload.graph.steps[0].tensors]
