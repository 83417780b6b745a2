"""Quantized ONNX models, most of them written by onnxruntime's quantizer, against onnxruntime."""

import numpy as np
import pytest

from search_spaces import ir
from tuner.errors import InputError
from tuner.graph.patterns import is_transposition
from tuner.workloads.loading import load_workload

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
quantization = pytest.importorskip("onnxruntime.quantization")
rng = np.random.default_rng(0)


def weights(*shape):
    return (rng.standard_normal(shape) / 4 + 0.1).astype("float32")


def save(path, shape, *steps):
    """A step is (operator, inputs, attributes). An input is an array or an earlier position."""
    nodes, constants = [], []
    for position, (name, inputs, attributes) in enumerate(steps, 1):
        names = [
            f"v{x}" if isinstance(x, int) else f"c{position}_{i}" for i, x in enumerate(inputs)
        ]
        pairs = zip(inputs, names, strict=True)
        constants += [
            onnx.numpy_helper.from_array(np.asarray(x), n) for x, n in pairs if n[0] == "c"
        ]
        nodes.append(onnx.helper.make_node(name, names, [f"v{position}"], **attributes))
    x, y = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, dims)
        for name, dims in (("v0", shape), (f"v{len(steps)}", None))
    )
    graph = onnx.helper.make_graph(nodes, "model", [x], [y], constants)
    opsets = [onnx.helper.make_opsetid("", 17)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


def quantized(path, x, form, activations="QInt8", weight_type="QInt8", **options):
    class Samples(quantization.CalibrationDataReader):
        feeds = iter([{"v0": x}])

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(
        path,
        path.with_name("int8.onnx"),
        Samples(),
        quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
        weight_type=quantization.QuantType[weight_type],
        **options,
    )
    return path.with_name("int8.onnx")


def steps_off(path, x, run):
    """Also returns the workload."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Without this, its AVX2 kernels saturate sums of two products.
    options.add_session_config_entry("session.x64quantprecision", "1")
    (wanted,) = onnxruntime.InferenceSession(path, options).run(None, {"v0": x})
    graph, workload = onnx.load(path).graph, load_workload(path, {})
    name = [node for node in graph.node if node.op_type == "DequantizeLinear"][-1].input[1]
    (step,) = [onnx.numpy_helper.to_array(each) for each in graph.initializer if each.name == name]
    (found,) = run(workload, x)
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype) and len(np.unique(wanted)) > 3
    return np.rint(np.abs(found - wanted) / step), workload


IMAGE, FLIP = (2, 4, 7, 6), ("Transpose", [0], {"perm": [0, 1, 3, 2]})
# The quantizer leaves pooling and padding in float unless their input is quantized already.
SQUARE = "Mul", [0, 0], {}
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}
LAYERS = {
    "conv": (IMAGE, ("Conv", [0, weights(5, 4, 3, 2), weights(5)], WINDOW), ("Relu", [1], {})),
    "grouped": (IMAGE, ("Conv", [0, weights(4, 1, 3, 3)], {"group": 4, "auto_pad": "SAME_LOWER"})),
    "conv1d": ((2, 4, 19), ("Conv", [0, weights(5, 4, 3)], {"dilations": [2], "pads": [2, 1]})),
    "gemm": ((9, 20), ("Gemm", [0, weights(7, 20), weights(7)], {"transB": 1})),
    "matmul": (IMAGE, ("MatMul", [0, weights(6, 9)], {})),
    "attention": (IMAGE, FLIP, ("MatMul", [0, 1], {})),
    "add": (IMAGE, ("Add", [0, weights(7, 6)], {})),
    "mul": (IMAGE, SQUARE),
    "average": (IMAGE, SQUARE, ("AveragePool", [1], WINDOW)),
    "average of padding": (IMAGE, SQUARE, ("AveragePool", [1], WINDOW | {"count_include_pad": 1})),
    "global average": (IMAGE, SQUARE, ("GlobalAveragePool", [1], {})),
    "softmax": (IMAGE, ("Softmax", [0], {"axis": 1})),
    "sigmoid": (IMAGE, ("Sigmoid", [0], {})),
    "leaky": (IMAGE, ("LeakyRelu", [0], {"alpha": 0.3})),
    "concat": (IMAGE, ("Sigmoid", [0], {}), ("Concat", [0, 1], {"axis": 1})),
    "pad": (IMAGE, SQUARE, ("Pad", [1, np.array([0, 0, 1, 2, 0, 1, 0, 1])], {})),
    "max pool": (IMAGE, SQUARE, ("MaxPool", [1], WINDOW)),
}


@pytest.mark.parametrize(
    ("form", "activations", "weight_type", "per_channel"),
    [
        ("QDQ", "QInt8", "QInt8", True),
        ("QDQ", "QUInt8", "QInt8", False),
        ("QOperator", "QInt8", "QInt8", True),
        ("QOperator", "QUInt8", "QUInt8", False),
    ],
)
@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_is_within_a_step(
    tmp_path, evaluated, layer, form, activations, weight_type, per_channel
):
    shape, *steps = LAYERS[layer]
    x = np.random.default_rng(1).standard_normal(shape).astype("float32")
    path = save(tmp_path / "float.onnx", shape, *steps)
    path = quantized(path, x, form, activations, weight_type, per_channel=per_channel)
    off, workload = steps_off(path, x, evaluated)
    assert off.max() <= 1
    for stage in (stage for each in workload.tasks for stage in each.task.stages):
        assert not (stage.reducer and "float" in ir.dtype_of(stage.buffer))


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_network_is_built_of_fused_integer_layers(tmp_path, run, form):
    pads = {"pads": [1] * 4}
    steps = [("Conv", [0, weights(8, 4, 3, 3), weights(8)], pads), ("Relu", [1], {})]
    steps += [("Conv", [2, weights(8, 8, 3, 3)], pads), ("Add", [2, 3], {})]
    steps += [
        ("GlobalAveragePool", [4], {}),
        ("Flatten", [5], {}),
        ("Gemm", [6, weights(8, 5), weights(5)], {}),
    ]
    x = np.random.default_rng(1).standard_normal(IMAGE).astype("float32")
    off, workload = steps_off(quantized(save(tmp_path / "m.onnx", IMAGE, *steps), x, form), x, run)
    assert off.max() <= 2
    assert "conv2d 3x3 8->8 2x7x6 int8 +rescale+add" in [
        each.record.label for each in workload.tasks
    ]


def refusal(path):
    with pytest.raises(InputError) as caught:
        load_workload(path, {})
    return str(caught.value)


def fake_quantized(position, scale=0.02, zero=3, **attributes):
    """The two steps that come after the one at `position`."""
    scaling = [np.float32(scale), np.int8(zero)]
    return [
        ("QuantizeLinear", [position, *scaling], attributes),
        ("DequantizeLinear", [position + 1, *scaling], attributes),
    ]


def test_what_has_no_integer_kernel_runs_as_spelled_and_is_listed(tmp_path, evaluated, caplog):
    steps = [*fake_quantized(0), ("Cos", [2], {}), *fake_quantized(3, 0.01)]
    steps += [
        ("Pad", [5, np.array([0, 0, 1, 0, 0, 0, 0, 2])], {"mode": "reflect"}),
        ("Relu", [6], {}),
    ]
    steps += fake_quantized(7, 0.007, -20)
    off, _ = steps_off(save(tmp_path / "m.onnx", IMAGE, *steps), weights(*IMAGE) * 4, evaluated)
    assert off.max() <= 1 and off.mean() < 0.01
    assert "run in float32" in caplog.text
    assert ": Cos (1), Pad other than with zeros (1)" in caplog.text


def test_weights_that_training_quantized_by_channel(tmp_path, evaluated, caplog):
    scaling = [np.float32([0.01, 0.02, 0.005, 0.004, 0.03]), np.zeros(5, "int8")]
    steps = [*fake_quantized(0), ("QuantizeLinear", [weights(5, 6), *scaling], {"axis": 0})]
    steps += [("Cast", [3], {"to": onnx.TensorProto.INT8})]
    steps += [("DequantizeLinear", [4, *scaling], {"axis": 0}), ("Transpose", [5], {})]
    steps += [("MatMul", [2, 6], {}), *fake_quantized(7)]
    off, workload = steps_off(save(tmp_path / "m.onnx", IMAGE, *steps), weights(*IMAGE), evaluated)
    assert off.max() <= 1 and not caplog.text
    assert "matmul 56x5x6 int8 +rescale+scale" in [each.record.label for each in workload.tasks]


def test_the_layers_of_a_transformer_share_their_tasks(tmp_path, evaluated):
    steps = []
    for x in range(0, 70, 7):
        steps += [("MatMul", [x, weights(6, 6)], {}), ("Div", [x + 1, np.float32(1.4)], {})]
        steps += [("Erf", [x + 2], {}), ("Add", [x + 3, np.float32(1)], {})]
        steps += [("Mul", [x + 1, x + 4], {}), ("LpNormalization", [x + 5], {})]
        steps += [("Add", [x + 6, weights(6)], {})]
    x = np.random.default_rng(1).standard_normal((9, 6)).astype("float32")
    path = quantized(save(tmp_path / "m.onnx", x.shape, *steps), x, "QDQ")
    off, workload = steps_off(path, x, evaluated)
    assert off.max() <= 1
    assert [len(each.steps) for each in workload.tasks] == [1, 10, 10, 9, 1]
    assert not any("erf" in each.task.func.script() for each in workload.tasks)


GROUPS = {"group": 2, "strides": [2, 3], "pads": [1, 0, 0, 1], "output_padding": [1, 0]}
SIZES = np.float32([]), np.float32([]), np.array([2, 4, 16, 5])


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    "step",
    [
        ("ConvTranspose", [1, weights(4, 5, 3, 2), weights(5)], {"strides": [2, 2]}),
        ("ConvTranspose", [1, weights(4, 3, 3, 3)], GROUPS),
        ("Resize", [1, *SIZES], {"mode": "linear"}),
        (
            "Resize",
            [1, *SIZES],
            {"mode": "cubic", "coordinate_transformation_mode": "align_corners"},
        ),
    ],
)
def test_upsampling_is_done_in_integers(tmp_path, evaluated, caplog, step, per_channel):
    x = np.random.default_rng(1).standard_normal(IMAGE).astype("float32")
    path = save(tmp_path / "float.onnx", IMAGE, ("Add", [0, 0], {}), step)
    off, workload = steps_off(quantized(path, x, "QDQ", per_channel=per_channel), x, evaluated)
    assert off.max() <= 1 and "float32" not in caplog.text
    stages = [stage for each in workload.tasks for stage in each.task.stages]
    computed = [ir.dtype_of(each.buffer) for each in stages if not is_transposition(each)]
    assert computed.count("float32") == 1  # the result's dequantization


@pytest.mark.parametrize(
    ("scale", "zero", "cause"),
    [
        (0, 0, "a scale that is not a positive number"),
        ([1, 2], [0, 0, 0], "2 scales and 3 zero points"),
        ([1, 2], [0, 0], "2 scales for axis 1 of (2, 4)"),
    ],
)
def test_invalid_quantization_is_named(tmp_path, scale, zero, cause):
    step = "DequantizeLinear", [np.ones((2, 4), "int8"), np.float32(scale), np.int8(zero)], {}
    assert cause in refusal(save(tmp_path / "m.onnx", (2, 4), step, ("Add", [0, 1], {})))
