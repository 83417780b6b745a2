import functools

import numpy as np
import pytest
import tvm

from search_spaces.cpu.hardware import host_cpu
from search_spaces.cpu.target import CpuTarget
from tuner.checking.evaluator import evaluate
from tuner.workloads.loading import load_workload


def _build_with_tvm(func):
    return tvm.tirx.build(func, target="llvm")["main"]


def _run(workload, *inputs, build=_build_with_tvm):
    """Runs the steps in order, untuned. Reading a tensor that nothing has written is an error."""
    graph = workload.graph
    arrays = dict(zip(graph.inputs, inputs, strict=True))
    kernels = {}
    for distinct in workload.tasks:
        kernel = build(distinct.task.func)
        kernels |= dict.fromkeys(distinct.steps, kernel)

    def read(tensor):
        storage = tensor.storage
        return (arrays[storage] if storage.data is None else storage.data).reshape(tensor.shape)

    for step in graph.steps:
        for position in step.task.outputs:
            storage = step.tensors[position].storage
            arrays[storage] = np.full(storage.shape, 77, storage.dtype)
        for position in step.task.constants:
            storage = step.tensors[position].storage
            assert storage.data is not None or storage in graph.bindable
        arguments = [tvm.runtime.tensor(read(tensor)) for tensor in step.tensors]
        kernels[step](*arguments)
        for position in step.task.outputs:
            arrays[step.tensors[position].storage] = arguments[position].numpy()
    return [read(tensor) for tensor in graph.outputs]


def _evaluate(workload, *inputs):
    """The same in NumPy, which is far quicker than building each task."""
    arrays = dict(zip(workload.graph.inputs, inputs, strict=True))

    def read(tensor):
        storage = tensor.storage
        return (arrays[storage] if storage.data is None else storage.data).reshape(tensor.shape)

    for distinct, step in _steps_with_tasks(workload):
        given = {position: read(step.tensors[position]) for position in distinct.inputs}
        for position, result in evaluate(distinct, given).items():
            tensor = step.tensors[position]
            arrays[tensor.storage] = result.value.astype(tensor.dtype)
    return [read(tensor) for tensor in workload.graph.outputs]


def _steps_with_tasks(workload):
    tasks = {step: distinct.task for distinct in workload.tasks for step in distinct.steps}
    return [(tasks[step], step) for step in workload.graph.steps]


def _random_inputs(workload, seed=0):
    rng = np.random.default_rng(seed)
    bounds = {"int8": (-128, 128), "uint8": (0, 256), "int16": (-(2**15), 2**15)}
    bounds |= {"int32": (-999, 999), "int64": (0, 2), "bool": (0, 2)}
    return [
        np.asarray(
            rng.integers(*bounds[t.dtype], t.shape)
            if t.dtype in bounds
            else rng.standard_normal(t.shape),
            t.dtype,
        )
        for t in workload.graph.inputs
    ]


@pytest.fixture(scope="session")
def run():
    return _run


@pytest.fixture(scope="session")
def run_lowered():
    """As `run`, but through our own lowering, which decides what becomes of a NaN."""
    target = CpuTarget(host_cpu(), 1)
    return functools.partial(_run, build=lambda func: target.build({"kernel": func})["kernel"])


@pytest.fixture(scope="session")
def evaluated():
    return _evaluate


@pytest.fixture(scope="session")
def random_inputs():
    return _random_inputs


@pytest.fixture(scope="session")
def checked_onnx():
    """Loads a model file, and compares its results with onnxruntime's."""
    onnxruntime = pytest.importorskip("onnxruntime")

    def check(path, dims=None, tolerance=1e-4):
        workload = load_workload(path, dims or {})
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        inputs = _random_inputs(workload)
        feed = {t.name: x for t, x in zip(workload.graph.inputs, inputs, strict=True)}
        expected = session.run([tensor.name for tensor in workload.graph.outputs], feed)
        assert len(expected) == len(session.get_outputs())
        for actual, wanted in zip(_run(workload, *inputs), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, tolerance, tolerance, strict=True)
        return workload

    return check
