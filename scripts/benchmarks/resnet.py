"""ResNet-18 and ResNet-50 in ONNX, with random weights, on which their speed does not depend."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def write_resnet18(path: Path) -> None:
    _write_resnet(path, (2, 2, 2, 2), bottleneck=False)


def write_resnet50(path: Path, batch: int | str = 1) -> None:
    _write_resnet(path, (3, 4, 6, 3), bottleneck=True, batch=batch)


def _write_resnet(
    path: Path, blocks: Sequence[int], *, bottleneck: bool, batch: int | str = 1
) -> None:
    rng, nodes, weights = np.random.default_rng(0), [], []

    def node(op: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(op, inputs, [f"y{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def weight(*shape: int) -> str:
        values = rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:] or shape))
        weights.append(numpy_helper.from_array(values.astype("float32"), f"w{len(weights)}"))
        return weights[-1].name

    def conv(x: str, channels: int, outputs: int, size: int, stride: int) -> str:
        filters, bias = weight(outputs, channels, size, size), weight(outputs)
        return node("Conv", x, filters, bias, strides=[stride] * 2, pads=[size // 2] * 4)

    x, channels = node("Relu", conv("image", 3, 64, 7, 2)), 64
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    widths = [64 << stage for stage, count in enumerate(blocks) for _ in range(count)]
    for width, previous in zip(widths, [64, *widths], strict=False):
        stride, outputs = width // previous, 4 * width if bottleneck else width
        y = node("Relu", conv(x, channels, width, 1, 1)) if bottleneck else x
        y = node("Relu", conv(y, width if bottleneck else channels, width, 3, stride))
        y = conv(y, width, outputs, 1 if bottleneck else 3, 1)
        shortcut = x if outputs == channels else conv(x, channels, outputs, 1, stride)
        x, channels = node("Relu", node("Add", y, shortcut)), outputs
    x = node("Flatten", node("GlobalAveragePool", x))
    scores = node("Gemm", x, weight(1000, channels), weight(1000), transB=1)
    inputs = [helper.make_tensor_value_info("image", TensorProto.FLOAT, (batch, 3, 224, 224))]
    results = [helper.make_tensor_value_info(scores, TensorProto.FLOAT, (batch, 1000))]
    graph = helper.make_graph(
        nodes, "resnet50" if bottleneck else "resnet18", inputs, results, weights
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
