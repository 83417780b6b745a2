import contextlib

import numpy as np
import pytest

import tuner
from tuner.checking.evaluator import evaluate
from tuner.checking.inputs import make_inputs
from tuner.errors import InputError
from tuner.workloads.loading import load_workload


def refusal(path, **dims):
    with pytest.raises(InputError) as caught:
        load_workload(path, dims)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def classifier(m, outer="int8"):
    x = m.input((1, 6, 6, 3), dtype=outer)
    x = x if outer == "int8" else m.op("QUANTIZE", [x], m.tensor(scale=0.05, zero=0))
    steps = m.rng.uniform(0.001, 0.002, 8)
    inputs = [x, m.weights((8, 3, 3, 3), steps, zero=0), m.bias(steps * 0.05, 8)]
    options = {"strideH": 1, "strideW": 1, "fusedActivationFunction": 3}
    y = m.op("CONV_2D", inputs, m.tensor(scale=0.04, zero=-90), "Conv2D", **options)
    y = m.op(
        "ADD", [y, m.weights((6, 6, 8), 0.023, zero=0)], m.tensor(scale=0.061, zero=-30), "Add"
    )
    y = m.op("SOFTMAX", [y], m.tensor(scale=1 / 256, zero=-128), "Softmax", beta=1)
    if outer != "int8":
        name = "DEQUANTIZE" if outer == "float32" else "QUANTIZE"
        m.op(name, [y], m.tensor(scale=1 / 256, zero=0, dtype=outer))
    return m


@pytest.mark.parametrize(
    "name",
    [
        *("resnet8_int8", "kws_int8", "ad01_int8", "mobilenet_v2_int8"),
        *("mobilenet_v1_025_uint8", "mnist_lstm_int8", "resnet8_float", "kws_float"),
    ],
)
def test_real_models(test_data, matches_litert, name):
    matches_litert(test_data / "models" / f"{name}.tflite")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("person_detect_int8", "has quantized_dimension 3, which its shape [8] lacks"),
    ],
)
def test_real_models_that_are_refused(test_data, name, cause):
    assert cause in refusal(test_data / "models" / f"{name}.tflite")


@pytest.mark.parametrize("outer", ["uint8", "float32"])
def test_inputs_and_outputs_of_other_types(new_model, matches_litert, run, outer):
    graph = matches_litert(classifier(new_model(), outer).save(), run=run).graph
    assert graph.inputs[0].dtype == graph.outputs[0].dtype == outer


def test_a_tuned_library_is_exact(new_model, reference, tmp_path):
    path, options = classifier(new_model()).save(), {"db": tmp_path / "tuner.db", "threads": 1}
    assert tuner.tune(path, trials=1, **options).ok
    tuner.export(path, tmp_path / "model.so", **options)
    model = tuner.load(tmp_path / "model.so")
    for x in np.random.default_rng(0).integers(-128, 128, (20, 1, 6, 6, 3), np.int8):
        np.testing.assert_array_equal(model(x), reference(path, x)[0], strict=True)


def test_the_inputs_that_check_a_layer_neither_saturate_nor_vanish(new_model):
    for each in load_workload(classifier(new_model()).save(), {}).tasks:
        (result,) = evaluate(each.task, make_inputs(each.task, 0)).values()
        assert np.unique(result.value, return_counts=True)[1].max() < result.value.size / 2, (
            each.record.label
        )


def test_unsupported_operators_and_forms_are_listed_at_once(new_model):
    m = new_model()
    x = m.op("SIN", [m.input((1, 4), dtype="float32")], m.tensor((1, 4), dtype="float32"))
    hybrid = [x, m.weights((4, 4), 0.1, zero=1), -1]
    x = m.op("FULLY_CONNECTED", hybrid, m.tensor((1, 4), dtype="float32"), "FullyConnected")
    x = m.op("QUANTIZE", [x], m.tensor((1, 4), 0.1, 0, "int16"))
    m.op("CUSTOM", [x], m.tensor())
    m.model.operatorCodes[-1].customCode = "Postprocess"
    assert (
        "operators: FULLY_CONNECTED (dynamic-range quantized, with a zero point), "
        "Postprocess (custom), QUANTIZE (on float32 and int16), SIN;"
    ) in refusal(m.save())


@pytest.mark.parametrize(
    ("position", "change", "cause"),
    [
        (0, {"scale": [0.0]}, "t0 has a scale that is not a positive number"),
        (1, {"scale": [np.nan] * 8}, "t1 has a scale that is not a positive number"),
        (0, {"zeroPoint": [128]}, "t0 has a zero point outside int8"),
        (1, {"zeroPoint": [0]}, "8 scales and 1 zero points"),
        (1, {"quantizedDimension": 1}, "8 scales for 3 channels"),
        (2, {"quantizedDimension": 3}, "quantized_dimension 3"),
        (3, {"scale": None, "zeroPoint": None}, "CONV_2D, is not valid: tensor t3 has no scale"),
    ],
)
def test_invalid_quantization_is_named(new_model, position, change, cause):
    m = classifier(new_model())
    vars(m.graph.tensors[position].quantization).update(change)
    assert cause in refusal(m.save())


def test_missing_weights_are_named(new_model):
    m = classifier(new_model())
    m.model.buffers[1].data = None
    assert "has no data for tensor t1, which CONV_2D reads" in refusal(m.save())
    m.model.buffers[1].offset, m.model.buffers[1].size = 10**6, 216
    assert "weights lie past the end of the file" in refusal(m.save())


def test_a_cut_or_mislabelled_file_is_named(new_model):
    path = classifier(new_model()).save()
    whole = path.read_bytes()
    for length in range(8, len(whole) - 8, 7):
        path.write_bytes(whole[:length])
        assert "cut short" in refusal(path)
    for suffix in (".onnx", ".mlir"):
        path.with_suffix(suffix).write_bytes(whole)
        assert "is a TFLite model" in refusal(path.with_suffix(suffix))
    for content, cause in (
        (b"", "is empty"),
        (b"module {}", "is MLIR text"),
        (b"hello, you", "TFL3"),
    ):
        path.write_bytes(content)
        assert cause in refusal(path)


@pytest.mark.filterwarnings("error")
def test_a_changed_byte_is_read_or_refused(new_model):
    path = classifier(new_model()).save()
    whole, rng, read = path.read_bytes(), np.random.default_rng(0), 0
    for position in rng.integers(0, len(whole), 150):
        path.write_bytes(whole[:position] + rng.bytes(1) + whole[position + 1 :])
        with contextlib.suppress(InputError):
            read += bool(load_workload(path, {}).tasks)
    assert 0 < read < 150
