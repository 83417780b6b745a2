"""What the release was asked to tune, and how its answers are summed up for comparison.

Both the release (through `record.py`) and today's code (through the tests) run this file.
"""

import dataclasses
import hashlib
import inspect
import json
import pkgutil
from pathlib import Path

import numpy as np
import tvm
import typer
from onnx import TensorProto, helper, numpy_helper

from search_spaces.task import Task
from tuner.cli.main import app

RELEASE = "a813668"
DATA = Path(__file__).parent / "data"
DESCRIPTIONS = ("gemmini", "vta", "dma_conv", "tile_add")
#: Every x86-64 CPU runs this target.
CPU = "x86-64"
MODEL, QUANTIZED = "model.onnx", "quantized.mlir"
MATMUL = "matmul:m=9,n=20,k=18,bias=1,relu=1"
INT8_MATMUL = "matmul:m=9,n=20,k=18,dtype=int8"
INT8_CONV = "conv2d:c=8,h=6,w=6,k=16,r=3,pad=1,layout=nhwc,dtype=int8"
WINOGRAD = "conv2d:c=16,h=8,w=8,k=16,r=3,pad=1,bias=1"
INT8_WINOGRAD = "conv2d:c=16,h=6,w=5,k=18,r=3,pad=1,layout=nhwc,dtype=int8"
STRIDED = "conv2d:c=5,h=9,w=9,k=20,r=3,stride=2,pad=1,bias=1,relu=1,dtype=int8"

#: The target, the space and the workloads of each run.
RUNS = (
    (CPU, "auto", (MATMUL, INT8_MATMUL, "gram.py", MODEL, QUANTIZED)),
    (CPU, "winograd", (WINOGRAD, INT8_WINOGRAD, INT8_CONV)),
    ("gemmini", "auto", (INT8_MATMUL, STRIDED, QUANTIZED)),
    ("vta", "auto", (INT8_CONV, STRIDED)),
    ("dma_conv.toml", "auto", ("conv2d:c=16,h=5,w=5,k=4,r=3,pad=1,bias=1,relu=1",)),
    ("tile_add.toml", "auto", ("add:m=5,n=6",)),
)
#: The recording machine could not run these, so their traces are stored with a stand-in time.
UNTIMED = (("cascadelake", INT8_MATMUL), ("cascadelake", STRIDED), ("cortex-a76", INT8_MATMUL))
TRACE_FILES = {"model_trace.json": (CPU, MODEL), "vta_trace.json": ("vta", INT8_CONV)}
SPECS = (
    "matmul:m=1,n=1000,k=512",
    "matmul:m=128,n=768,k=768,bias=1",
    "matmul:m=128,n=128,k=64,batch=12,const_b=0",
    "matmul:m=100,n=200,k=300,bias=1,relu=1,dtype=int8",
    "conv2d:c=3,h=224,w=224,k=64,r=7,stride=2,pad=3,bias=1,relu=1",
    "conv2d:c=64,h=56,w=56,k=64,r=3,pad=1,layout=nhwc,dtype=int8",
    "conv2d:c=64,h=56,w=56,k=128,r=1,stride=2",
    "conv2d:c=32,h=40,w=40,k=32,r=3,pad=1,groups=32,layout=nhwc",
    "conv2d:n=2,c=16,h=20,w=18,k=32,r=3,s=5,dilation=2,groups=4",
    "add:m=64,n=64",
    "add:m=4,n=4,dtype=int8",
)
PUBLIC_NAMES = {
    "tuner": "tune export load open_database TunerError InputError ScheduleError DatabaseError",
    "tuner.metaschedule": "Database SpaceGenerator SearchStrategy Builder Runner import_database",
    "tuner.relax": "ApplySchedules Offload legalize_with Report Lookup",
    "search_spaces": "SearchSpace ScheduleBuilder Params NotApplicable Rejected PhaseError",
}
VIEWS = ("trial_log", "best_schedules", "workload_tasks")


def read_pins():
    return json.loads((DATA / "pins.json").read_text())


def task_of(pinned):
    return Task.of(tvm.script.from_source("\n".join(pinned["script"])), pinned["constants"])


def located(name, folder):
    """A spec or a target's name as it is, and a file's name as its path."""
    if name == MODEL:
        (folder / name).write_bytes(small_model().SerializeToString())
        return str(folder / name)
    return str(DATA / name) if name.endswith((".py", ".mlir", ".toml")) else name


def dims_of(name):
    return {"batch": 1} if name == QUANTIZED else {}


def small_numbers(shape, dtype, salt=0):
    """Whole numbers, so that sums are exact in any order. No library's generator is involved."""
    noise = hashlib.shake_128(bytes([salt])).digest(int(np.prod(shape)))
    values = np.frombuffer(noise, np.uint8).reshape(shape)
    return (values % 5 - 2.0 if np.dtype(dtype).kind == "f" else values).astype(dtype)


def small_model():
    """A convolution, a residual block, pooling and a dense layer."""
    shapes = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 8, 1, 1), "w3": (32, 5), "b3": (5,)}
    nodes = [
        helper.make_node("Conv", ["x", "w1", "b1"], ["c1"], pads=[1] * 4, strides=[2, 2]),
        helper.make_node("Relu", ["c1"], ["r1"]),
        helper.make_node("Conv", ["r1", "w2"], ["c2"]),
        helper.make_node("Add", ["c2", "r1"], ["sum"]),
        helper.make_node("MaxPool", ["sum"], ["pooled"], kernel_shape=[2, 2], strides=[2, 2]),
        helper.make_node("Flatten", ["pooled"], ["flat"]),
        helper.make_node("Gemm", ["flat", "w3", "b3"], ["y"]),
    ]
    graph = helper.make_graph(
        nodes,
        "small",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, (1, 3, 8, 8))],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, (1, 5))],
        [
            numpy_helper.from_array(small_numbers(shape, "float32", salt), name)
            for salt, (name, shape) in enumerate(shapes.items())
        ],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def inputs_for(library):
    return {e.name: small_numbers(e.shape, e.dtype, i) for i, e in enumerate(library.inputs)}


def summary_of(result):
    """A digest of an array of whole numbers, which Winograd's rounding does not change."""
    whole = np.rint(result)
    np.testing.assert_allclose(result, whole, rtol=0, atol=0.02)
    return f"{result.dtype}{list(result.shape)} {digest(str(whole.astype(int).tolist()))}"


def public_surface(database):
    """Each public function, method, command and view, with its arguments, flags or columns."""
    surface = {}
    for module, names in PUBLIC_NAMES.items():
        for name in names.split():
            surface |= _members(f"{module}.{name}", pkgutil.resolve_name(f"{module}:{name}"))
    surface |= _members("open_database()", type(database))
    surface |= _commands("$ tuner", typer.main.get_command(app))
    for view in VIEWS:
        surface[f"view {view}"] = list(database.sql(f"SELECT * FROM {view} LIMIT 1")[0]._fields)
    return surface


def fields_of(value):
    return [name for name in dir(value) if not name.startswith("_")]


def _members(path, value):
    if inspect.isfunction(value):
        return {path: _arguments(value)}
    if not inspect.isclass(value):
        return {path: []}
    found = {path: []}
    # MetaSchedule's `derived_object` wraps the class that we wrote.
    for base in reversed(getattr(value, "_cls", value).__mro__):
        if base.__module__.partition(".")[0] in ("tuner", "search_spaces", "db"):
            for name, member in vars(base).items():
                if not name.startswith("_") or name == "__init__":
                    found |= _members(f"{path}.{name}", member)
    if dataclasses.is_dataclass(value):
        found[path] = [field.name for field in dataclasses.fields(value)]
    return found


def _arguments(function):
    """A positional argument is written with its position, and an optional one with `=`."""
    return [
        (f"{position}:" if each.kind <= each.POSITIONAL_OR_KEYWORD else "")
        + {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, each.name)
        + "=" * (each.default is not each.empty)
        for position, each in enumerate(inspect.signature(function).parameters.values())
    ]


def _commands(path, command):
    flags = [flag for each in command.params for flag in (*each.opts, *each.secondary_opts)]
    found = {path: [flag for flag in flags if flag.startswith("-")]}
    for name, inner in getattr(command, "commands", {}).items():
        found |= _commands(f"{path} {name}", inner)
    return found
