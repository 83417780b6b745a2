"""ResNet-50 and MobileNetV2 with random weights, as symmetric per-tensor int8 ONNX files.

onnxruntime quantizes them, so the files have the form that its users get. Their cycles on an
accelerator do not depend on the weights.
"""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization


class OnnxNetwork:
    """A float model that is being written, with random weights."""

    def __init__(self) -> None:
        self.random, self.nodes, self.weights = np.random.default_rng(0), [], []

    def node(self, op: str, *inputs: str, **attributes: object) -> str:
        name = f"{op.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(self, values: object) -> str:
        name = f"w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(values, np.float32), name))
        return name

    def weight(self, *shape: int) -> str:
        values = self.random.standard_normal(shape, np.float32)
        return self.constant(values * np.sqrt(2 / np.prod(shape[1:] or shape)))

    def conv(
        self, x: str, channels: int, filters: int, size: int, stride: int = 1, groups: int = 1
    ) -> str:
        weights = self.weight(filters, channels // groups, size, size), self.weight(filters)
        return self.node(
            "Conv", x, *weights, strides=[stride] * 2, pads=[size // 2] * 4, group=groups
        )

    def relu(self, x: str) -> str:
        return self.node("Relu", x)

    def relu6(self, x: str) -> str:
        return self.node("Clip", x, self.constant(0), self.constant(6))

    def classifier(self, x: str, channels: int) -> str:
        features = self.node("Flatten", self.node("GlobalAveragePool", x))
        return self.node("Gemm", features, self.weight(1000, channels), self.weight(1000), transB=1)


def _resnet50(net: OnnxNetwork) -> str:
    x, channels = net.relu(net.conv("image", 3, 64, 7, 2)), 64
    x = net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width, blocks, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for stride in (first_stride, *[1] * (blocks - 1)):
            y = net.relu(net.conv(x, channels, width, 1))
            y = net.conv(net.relu(net.conv(y, width, width, 3, stride)), width, 4 * width, 1)
            shortcut = x if channels == 4 * width else net.conv(x, channels, 4 * width, 1, stride)
            x, channels = net.relu(net.node("Add", y, shortcut)), 4 * width
    return net.classifier(x, channels)


def _mobilenet_v2(net: OnnxNetwork) -> str:
    x, channels = net.relu6(net.conv("image", 3, 32, 3, 2)), 32
    stages = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2))
    for growth, width, blocks, first_stride in (
        *stages,
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    ):
        for stride in (first_stride, *[1] * (blocks - 1)):
            wide = channels * growth
            y = net.relu6(net.conv(x, channels, wide, 1)) if growth > 1 else x
            y = net.conv(net.relu6(net.conv(y, wide, wide, 3, stride, wide)), wide, width, 1)
            x, channels = net.node("Add", x, y) if channels == width else y, width
    return net.classifier(net.relu6(net.conv(x, channels, 1280, 1)), 1280)


MODELS: dict[str, Callable[[OnnxNetwork], str]] = {
    "resnet50": _resnet50,
    "mobilenet_v2": _mobilenet_v2,
}


class _Images(quantization.CalibrationDataReader):
    def __init__(self, shape: Sequence[int]) -> None:
        self._left = list(np.random.default_rng(1).standard_normal((2, *shape), np.float32))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return {"image": self._left.pop()} if self._left else None


def write_quantized(
    layers: Callable[[OnnxNetwork], str],
    path: Path,
    shape: Sequence[int] = (1, 3, 224, 224),
    *,
    symmetric: bool = True,
    per_channel: bool = False,
) -> None:
    """Unless it is `symmetric`, the activations are uint8 with zero points."""
    net = OnnxNetwork()
    scores = helper.make_tensor_value_info(layers(net), TensorProto.FLOAT, (1, 1000))
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, shape)
    graph = helper.make_graph(net.nodes, path.stem, [image], [scores], net.weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "float.onnx").write_bytes(model.SerializeToString())
        quantization.quantize_static(
            Path(folder, "float.onnx"),
            path,
            _Images(shape),
            per_channel=per_channel,
            activation_type=quantization.QuantType["QInt8" if symmetric else "QUInt8"],
            extra_options={"ActivationSymmetric": symmetric, "WeightSymmetric": True},
        )
