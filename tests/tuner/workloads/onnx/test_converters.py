"""Single operators against onnxruntime, over their attributes and opsets."""

import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from tuner.errors import InputError
from tuner.workloads.loading import load_workload

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
onnx_nodes = pytest.importorskip("onnx_nodes")


def save(folder, op, opset, x, *constants, results=1, **attributes):
    """A constant that is None is left out, and so is such an attribute."""
    helper, names = onnx.helper, ["" if c is None else f"c{i}" for i, c in enumerate(constants)]
    outputs = [onnx.ValueInfoProto(name=f"y{i}") for i in range(results)]
    node = helper.make_node(op, ["x", *names], [y.name for y in outputs], **attributes)
    pairs = zip(constants, names, strict=True)
    weights = [onnx.numpy_helper.from_array(np.asarray(c), name) for c, name in pairs if name]
    given = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
    graph = helper.make_graph([node], "g", [given], outputs, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def from_onnxruntime(path, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, {"x": x})


class Draws:
    """The random choices of one case. Each method that is named as a family gives a node."""

    def __init__(self, data):
        self.draw, self.rng = data.draw, np.random.default_rng(0)

    def one(self, *choices):
        return self.draw(st.sampled_from(choices))

    def ints(self, count, low, high):
        return [self.draw(st.integers(low, high)) for _ in range(count)]

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype("float32")

    def window(self, rank, dilates=True):
        taps, padding = self.ints(rank, 2, 3), self.one("NOTSET", "SAME_UPPER", "SAME_LOWER")
        found = {"kernel_shape": taps, "strides": self.ints(rank, 1, 2), "auto_pad": padding}
        if padding == "NOTSET":
            found["pads"] = self.ints(2 * rank, 0, 1)
            found["dilations"] = self.ints(rank, 1, 2) if dilates else None
        return found

    def convolution(self):
        op, rank, group = self.one("Conv", "ConvTranspose"), self.one(1, 2, 3), self.one(1, 2)
        window, x = self.window(rank), self.normal(2, 4, *self.ints(rank, 5, 6))
        w = self.normal(
            *((6, 4 // group) if op == "Conv" else (4, 6 // group)), *window["kernel_shape"]
        )
        if op == "ConvTranspose" and self.one(False, True):
            window["output_padding"] = [stride - 1 for stride in window["strides"]]
        return (op, self.one(11, 22), x, w, self.normal(6)), window | {"group": group}

    def pooling(self):
        op, rank, opset = self.one("MaxPool", "AveragePool"), self.one(1, 2, 3), self.one(12, 19)
        window = self.window(rank, dilates=op == "MaxPool") | {"ceil_mode": self.one(0, 1)}
        flag = "storage_order" if op == "MaxPool" else "count_include_pad"
        window |= {flag: self.one(0, 1), "results": 1 + (op == "MaxPool")}
        return (op, opset, self.normal(2, 2, *self.ints(rank, 5, 7))), window

    def resize(self):
        mode, x = self.one("nearest", "linear", "cubic"), self.normal(1, 2, *self.ints(2, 3, 7))
        transform = self.one("half_pixel", "asymmetric", "pytorch_half_pixel", "align_corners")
        rounding = self.one("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
        sizes, scales = (
            [1, 2, *self.ints(2, 1, 14)],
            [1, 1, self.one(0.6, 1.5, 2), self.one(0.5, 3)],
        )
        by_sizes = transform == "align_corners" or self.one(False, True)
        assume(not by_sizes or tuple(sizes) != x.shape)
        amounts = (None, sizes) if by_sizes else (np.float32(scales),)
        options = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
        options["exclude_outside"] = self.one(0, 1) if mode == "cubic" else 0
        return ("Resize", self.one(13, 19), x, None, *amounts), options | {"mode": mode}

    def reduction(self):
        kinds = ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSumExp", "SumSquare")
        op, axes, x = (
            f"Reduce{self.one(*kinds)}",
            self.one([0], [-1], [2, 0], None),
            self.normal(2, 3, 4),
        )
        options = {"keepdims": self.one(0, 1)}
        return (
            ((op, 11, x), options | {"axes": axes})
            if self.one(0, 1)
            else ((op, 18, x, axes), options)
        )

    def along_an_axis(self):
        op = self.one("Softmax", "LogSoftmax", "Hardmax", "ArgMax", "ArgMin")
        options = {"select_last_index": self.one(0, 1)} if op.startswith("Arg") else {}
        return (op, self.one(12, 13), self.normal(2, 3, 4).round()), options | {
            "axis": self.one(None, 0, 1, -1)
        }

    def pad(self):
        mode = self.one("constant", "edge", "reflect", "wrap")
        pads = self.ints(4, -1 if mode in ("constant", "edge") else 0, 3)
        assume(any(pads))
        return ("Pad", 19, self.normal(4, 5), pads, np.float32(7)), {"mode": mode}

    def recurrent(self):
        op, gates = self.one(("RNN", 1), ("GRU", 3), ("LSTM", 4))
        direction = self.one("forward", "reverse", "bidirectional")
        sides, lengths = 1 + (direction == "bidirectional"), self.one(None, (3, 1))
        operands = [self.normal(sides, gates * 4, n) / 2 for n in (5, 4)]
        operands += [
            self.normal(sides, gates * 8),
            lengths and np.int32(lengths),
            self.normal(sides, 2, 4),
        ]
        operands += [self.normal(sides, 2, 4), self.normal(sides, 12)] if op == "LSTM" else []
        options = {"direction": direction, "hidden_size": 4, "results": 2 + (op == "LSTM")}
        options["linear_before_reset"] = self.one(0, 1) if op == "GRU" else None
        return (op, self.one(7, 14), self.normal(3, 2, 5), *operands), options


FAMILIES = ["convolution", "pooling", "resize", "reduction", "along_an_axis", "pad", "recurrent"]


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=12, phases=[Phase.generate])
@given(data=st.data())
def test_an_operator_agrees_with_onnxruntime(tmp_path_factory, evaluated, family, data):
    node, attributes = getattr(Draws(data), family)()
    path = save(tmp_path_factory.mktemp(family), *node, **attributes)
    found = evaluated(load_workload(path, {}), node[2])
    for actual, wanted in zip(found, from_onnxruntime(path, node[2]), strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-4, 1e-4, strict=True)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype("float32")


IMAGE = normal(1, 4, 6, 6)
BOXES = np.float32([[1, 1, 9.5, 6], [-9, -40, 30, 14], [3, 3, 3.2, 3.4], [8, 2, 4, 9]]), [0] * 4
CELLS = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
BYTES = (IMAGE * 30).astype("int8")
COMPILED = {
    "samples by the box": (("RoiAlign", 16, IMAGE, *BOXES), CELLS),
    "samples by the uncentred box": (("RoiAlign", 10, IMAGE, *BOXES), CELLS),
    "linear bytes": (("Resize", 13, BYTES, None, None, [1, 4, 12, 12]), {"mode": "linear"}),
    "half sums": (("MatMul", 17, np.ones((1, 4096), "float16"), np.ones((4096, 8), "float16")), {}),
    "channels last": (("Resize", 13, IMAGE, None, np.float32([1, 2, 2, 1])), {}),
    "ties": (("Resize", 13, IMAGE, None, None, [1, 4, 13, 9]), {}),
    "old upsample": (("Upsample", 7, IMAGE), {"scales": [1.0, 1.0, 1.0, 2.0]}),
    "broadcast scale": (("LayerNormalization", 17, IMAGE, normal(6), normal(6)), {"axis": 2}),
    "groups": (("GroupNormalization", 21, IMAGE, normal(4), normal(4)), {"num_groups": 2}),
    "lowest": (("ArgMax", 17, np.zeros((2, 8), "uint8")), {"axis": 1}),
    "-inf": (("ReduceMax", 17, np.float32([[-np.inf] * 64, [1] * 64])), {"axes": [1]}),
    "scatter": (("ScatterElements", 17, IMAGE, [[[[3], [0]]]], normal(1, 1, 2, 1)), {"axis": 1}),
    "top k": (("TopK", 13, normal(2, 99, 3).round(1), [17]), {"axis": 1, "results": 2}),
    "sort": (("TopK", 13, normal(40).round(1), [40]), {"largest": 0, "results": 2}),
    "roi pool": (
        ("MaxRoiPool", 17, IMAGE, np.float32([[0, 1, 0.6, 4, 8]])),
        {"pooled_shape": [2, 3]},
    ),
}


@pytest.mark.parametrize("name", COMPILED)
def test_a_first_trial_agrees_with_onnxruntime(tmp_path, name):
    node, attributes = COMPILED[name]
    path = save(tmp_path, *node, **attributes)
    found = onnx_nodes.FirstTrials().run(load_workload(path, {}), [node[2]])
    for actual, wanted in zip(found, from_onnxruntime(path, node[2]), strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-5, 1e-5, strict=True)


def test_bfloat16_is_transposed_in_vectors(tmp_path):
    x = normal(16, 16).astype("bfloat16")
    (found,) = onnx_nodes.FirstTrials().run(
        load_workload(save(tmp_path, "Transpose", 17, x), {}), [x]
    )
    np.testing.assert_array_equal(found, x.T, strict=True)


def test_the_steps_of_a_sequence_share_their_tasks(tmp_path):
    def tasks(length):
        path = save(tmp_path, "LSTM", 14, normal(length, 1, 4), normal(1, 16, 4), normal(1, 16, 4))
        return len(load_workload(path, {}).tasks)

    assert tasks(4) == tasks(12)


def test_an_unknown_attribute_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"Relu \(with the attribute slope\) at node y0"):
        load_workload(save(tmp_path, "Relu", 17, IMAGE, slope=0.5), {})
