"""Our exports and their peers, as calls from NumPy arrays to new arrays with constants bound."""

import functools
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

# `ours` may import another commit's tuner, so this module must not import the working tree's.
if TYPE_CHECKING:
    from tuner.workloads.specs import Conv2dSpec, MatmulSpec

Arrays = Mapping[str, np.ndarray]
Call = Callable[[], Any]
#: The int8 peers that only offer a quantized result divide their sums by this.
RESULT_SCALE = 4096.0


def ours(library: Path, inputs: Arrays, constants: Arrays, source: Path | None = None) -> Call:
    """With `source`, the library is loaded by the tuner package in that folder."""
    if source:
        sys.path.insert(0, str(source))
    import tuner

    if source and Path(tuner.__file__).parents[1] != source:
        raise RuntimeError(f"this process has already imported {tuner.__file__}")
    function = tuner.load(library)
    function = function.bind(**constants) if constants else function
    return functools.partial(function, *inputs.values())


def our_step(library: Path, inputs: Arrays) -> Call:
    """A decoder's step on a cache that the library made itself, and so extends in place."""
    import tuner

    function, (ids, mask, *cache) = tuner.load(library), inputs.values()
    earlier = mask[:, ids.shape[1] :]
    _, *cache = function(0 * earlier, earlier, *(each[:, :, :0] for each in cache))
    return functools.partial(function, ids, mask, *cache)


def peak(dtype: str, threads: int) -> Call:
    """A loop of multiply-adds that touches no memory."""
    use_tvm_threads(threads)
    from tuner.report.peak import peak_loop
    from tuner.schedules.targets import open_target

    return peak_loop(open_target("host", threads), dtype)[0]


def relax_library(library: Path, inputs: Arrays, threads: int) -> Call:
    """Its inputs are copied into TVM's tensors beforehand, and its result is not copied."""
    use_tvm_threads(threads)
    import tvm

    main = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(library)), tvm.cpu())["main"]
    tensors = [tvm.runtime.tensor(array) for array in inputs.values()]
    return lambda: np.from_dlpack(main(*tensors))


def use_tvm_threads(threads: int) -> None:
    os.environ |= {"TVM_NUM_THREADS": str(threads), "TVM_BIND_THREADS": "0"}


def onnxruntime_model(model: bytes | Path, inputs: Arrays, threads: int) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return functools.partial(session.run, None, dict(inputs))


def litert_model(model: Path, inputs: Arrays, threads: int) -> Call:
    """XNNPACK is LiteRT's default delegate."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=str(model), num_threads=threads)
    interpreter.allocate_tensors()
    indices = [each["index"] for each in interpreter.get_input_details()]
    feeds = list(zip(indices, inputs.values(), strict=True))
    outputs = [each["index"] for each in interpreter.get_output_details()]

    def call() -> list[np.ndarray]:
        for index, array in feeds:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return call


def onnxruntime_kernel(
    spec: "MatmulSpec | Conv2dSpec", inputs: Arrays, constants: Arrays, threads: int
) -> Call:
    """In int8 it gets unsigned data, and QLinearConv for a convolution: its fastest forms."""
    from onnx import helper, numpy_helper

    from tuner.workloads.specs import Conv2dSpec

    constants, attributes = dict(constants), {}
    if spec.dtype == "int8":
        first = next(iter(inputs))
        inputs = {**inputs, first: inputs[first].view(np.uint8) ^ np.uint8(128)}
        constants |= {"middle": np.uint8(128), "zero": np.int8(0), "one": np.float32(1)}
        constants["scale"] = np.float32(RESULT_SCALE)
    if isinstance(spec, Conv2dSpec):
        attributes = {"strides": [spec.stride] * 2, "pads": [spec.pad] * 4, "group": spec.groups}
        steps = [("Conv", ["x", "w", "bias"][: 2 + spec.bias])]
        if spec.dtype == "int8":
            steps = [("QLinearConv", ["x", "one", "middle", "w", "one", "zero", "scale", "middle"])]
    elif spec.dtype == "int8":
        steps = [("MatMulInteger", ["a", "b", "middle"])]
    else:
        steps = [("MatMul", ["a", "b"])] + [("Add", ["bias"])] * spec.bias
    steps += [("Relu", [])] * spec.relu
    nodes = [
        helper.make_node(
            op, [f"y{i - 1}"] * (i > 0) + names, [f"y{i}"], **attributes if i == 0 else {}
        )
        for i, (op, names) in enumerate(steps)
    ]
    graph = helper.make_graph(
        nodes,
        "kernel",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(f"y{len(nodes) - 1}")],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return onnxruntime_model(model.SerializeToString(), inputs, threads)


def pytorch_kernel(
    spec: "MatmulSpec | Conv2dSpec", inputs: Arrays, constants: Arrays, threads: int
) -> Call:
    """Frozen for inference, which packs a convolution's weights for oneDNN. Float only."""
    import torch
    from torch.nn import functional

    from tuner.workloads.specs import Conv2dSpec

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)

    class TorchLayer(torch.nn.Module):
        """The spec as a PyTorch module, with its constants as buffers."""

        def __init__(self) -> None:
            super().__init__()
            for name, array in constants.items():
                self.register_buffer(name, torch.from_numpy(array))

        def forward(self, x: Any, b: Any = None) -> Any:
            bias = self.bias if spec.bias else None
            if isinstance(spec, Conv2dSpec):
                y = functional.conv2d(x, self.w, bias, spec.stride, spec.pad, groups=spec.groups)
            else:
                b = self.b if b is None else b
                y = x @ b if bias is None else torch.addmm(bias, x, b)
            return torch.relu(y) if spec.relu else y

    tensors = tuple(torch.from_numpy(array) for array in inputs.values())
    with warnings.catch_warnings(action="ignore"):
        layer = torch.jit.optimize_for_inference(torch.jit.trace(TorchLayer().eval(), tensors))
    return lambda: layer(*tensors).numpy()


def openvino_model(model: bytes | Path, inputs: Arrays, threads: int) -> Call:
    """In float32, where OpenVINO would choose bfloat16, and without a copy of the arrays."""
    import openvino

    core = openvino.Core()
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    options |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    read = core.read_model(model)
    read.reshape({name: list(array.shape) for name, array in inputs.items()})
    request = core.compile_model(read, "CPU", options).create_infer_request()

    def call() -> list[np.ndarray]:
        results = request.infer(dict(inputs), share_inputs=True, share_outputs=True)
        return list(results.to_tuple())

    return call
