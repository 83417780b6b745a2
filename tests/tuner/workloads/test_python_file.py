import sys

import numpy as np
import pytest
import tvm
from tvm import relax

from tuner.errors import InputError
from tuner.workloads.loading import load_workload
from tuner.workloads.user_code import import_file

HEADER = """
from tvm.script import ir as I, relax as R, tirx as T
"""
SCALE = """
@T.prim_func(s_tir=True)
def scale(x: T.Buffer((4, 8), "float32"), w: T.Buffer((8,), "float32"),
          y: T.Buffer((4, 8), "float32")):
    T.func_attr({"layout_free_buffers": [1]})
    for i, j in T.grid(4, 8):
        with T.sblock("product"):
            vi, vj = T.axis.remap("SS", [i, j])
            y[vi, vj] = x[vi, vj] * w[vj]
"""
DOUBLE = """
@T.prim_func(s_tir=True)
def double(a: T.handle, b: T.handle):
    n = T.int64()
    x, y = T.match_buffer(a, (n,), "float32"), T.match_buffer(b, (n,), "float32")
    for i in range(n):
        with T.sblock("twice"):
            vi = T.axis.spatial(n, i)
            y[vi] = x[vi] + x[vi]
"""
LOOPS = """
@T.prim_func(s_tir=True)
def running_sum(x: T.Buffer((3, 8), "float32"), y: T.Buffer((3, 8), "float32")):
    for i in range(3):
        y[i, 0] = x[i, 0]
        for j in range(7):
            y[i, j + 1] = y[i, j] + x[i, j + 1]
"""


def module(*functions, name="Module"):
    lines = "".join(functions).splitlines()
    return f"\n@I.ir_module\nclass {name}:\n" + "".join(f"    {line}\n" for line in lines)


MODEL = module(
    DOUBLE,
    """
@R.function
def dense(x: R.Tensor(("rows", 8), "float32"), w: R.Tensor((8, 8), "float32")):
    return R.nn.relu(R.matmul(x, R.permute_dims(w)))

@R.function
def main(x: R.Tensor(("n", 8), "float32"), w: R.Tensor((8, 8), "float32")):
    n = T.int64()
    y = Module.dense(Module.dense(x, w), w)
    flat = R.reshape(y, (n * 8,))
    return y, R.call_tir(Module.double, (flat,), R.Tensor((n * 8,), "float32"))
""",
)


@pytest.fixture
def write(tmp_path):
    def write(text, encoding="utf-8", newline="\n"):
        (tmp_path / "work.py").write_text(HEADER + text, encoding, newline=newline)
        return str(tmp_path / "work.py")

    return write


def test_a_prim_func_keeps_its_names_and_marks_its_constants(write, run, random_inputs):
    workload = load_workload(write(SCALE), {})
    assert [tensor.name for tensor in workload.graph.inputs] == ["x", "w"]
    assert [tensor.name for tensor in workload.graph.bindable] == ["w"]
    assert workload.tasks[0].record.label == "product 4x8"
    x, w = random_inputs(workload)
    np.testing.assert_array_equal(run(workload, x, w)[0], x * w)


def test_every_way_to_give_one_function_gives_one_task(write, tmp_path):
    def identity(workload):
        return load_workload(workload, {}).tasks[0].record.workload_id

    expected = identity(write(SCALE))
    func = import_file(tmp_path / "work.py").scale
    assert identity(func) == identity(tvm.IRModule({"other": func})) == expected
    assert identity(write(SCALE, "utf-8-sig", "\r\n")) == expected
    assert identity((tmp_path / "work.py").rename(tmp_path / "WORK.PY")) == expected
    assert identity(write(SCALE + "alias = scale")) == expected
    assert identity(write(SCALE + DOUBLE) + ":scale") == expected
    assert identity(write(SCALE + DOUBLE + "main = scale")) == expected
    assert identity(write(module(SCALE))) == expected
    assert identity(write(module(SCALE, DOUBLE)) + ":scale") == expected
    assert identity(write(module(SCALE, DOUBLE)) + ":Module.scale") == expected


def test_a_file_imports_its_neighbours(write, tmp_path):
    (tmp_path / "neighbour_of_work.py").write_text(HEADER + SCALE)
    path_before = list(sys.path)
    workload = load_workload(write("from neighbour_of_work import scale"), {})
    assert workload.tasks[0].record.label == "product 4x8"
    assert sys.path == path_before


def test_dims_bind_symbolic_sizes(write, run):
    x = np.arange(5, dtype="float32")
    np.testing.assert_array_equal(run(load_workload(write(DOUBLE), {"n": 5}), x)[0], 2 * x)


def test_plain_loops_are_described_too(write):
    record = load_workload(write(LOOPS), {}).tasks[0].record
    assert (record.label, record.flops, record.extents) == ("function 3x8", 21, (3, 7))


def test_a_relax_module_with_calls_and_a_kernel_of_its_own(write, run, random_inputs):
    workload = load_workload(write(MODEL), {"n": 3})
    tasks = [(record.label, count) for record, count in workload.source.tasks]
    assert tasks == [("matmul 3x8x8 +relu", 2), ("twice 24", 1)]
    x, w = random_inputs(workload)
    expected = np.maximum(np.maximum(x @ w.T, 0) @ w.T, 0)
    y, doubled = run(workload, x, w)
    np.testing.assert_allclose(y, expected, atol=1e-5)
    np.testing.assert_array_equal(doubled, 2 * y.ravel())


def test_a_layer_of_a_model_is_the_task_of_its_spec():
    x = relax.Var("x", relax.TensorType((1, 6, 6, 8), "float32"))
    builder = relax.BlockBuilder()
    w, bias = (relax.const(np.ones(shape, "float32")) for shape in ((3, 3, 8, 4), (4,)))
    with builder.function("main", [x]):
        y = relax.op.nn.conv2d(x, w, padding=1, data_layout="NHWC", kernel_layout="HWIO")
        builder.emit_func_output(relax.op.nn.relu(relax.op.add(bias, y)))
    spec = "conv2d:c=8,h=6,w=6,k=4,r=3,pad=1,bias=1,relu=1,layout=nhwc"
    assert load_workload(builder.get(), {}).source.tasks == load_workload(spec, {}).source.tasks


def module_of(operator):
    x, builder = relax.Var("x", relax.TensorType((2, 4, 5, 6), "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(operator(x)))
    return builder.get()


def test_a_running_sum_takes_linear_time(run, random_inputs):
    workload = load_workload(module_of(lambda x: relax.op.cumsum(x, -1, exclusive=True)), {})
    (x,) = random_inputs(workload)
    assert workload.tasks[0].record.flops <= x.size
    np.testing.assert_allclose(run(workload, x)[0], x.cumsum(-1) - x, atol=1e-5)


def test_a_transposed_convolution_gives_what_tvms_formula_does(run, random_inputs):
    w = relax.const(np.random.default_rng(0).standard_normal((4, 3, 3, 2)).astype("float32"))
    options = {"strides": (2, 3), "padding": (1, 0, 0, 1), "output_padding": (1, 2)}
    given = module_of(lambda x: relax.op.nn.conv2d_transpose(x, w, **options))
    ours, theirs = (load_workload(m, {}) for m in (given, relax.transform.LegalizeOps()(given)))
    assert ours.source.tasks != theirs.source.tasks
    inputs = random_inputs(ours)
    np.testing.assert_allclose(run(ours, *inputs), run(theirs, *inputs), atol=1e-4, strict=True)


UNSUPPORTED = module("""
@R.function(pure=False)
def main(x: R.Tensor((8,), "float32")):
    y = R.call_dps_packed("my_kernel", (x,), R.Tensor((8,), "float32"))
    return R.nn.relu(R.unique(y))
""")


@pytest.mark.parametrize(
    ("text", "member", "dims", "message"),
    [
        ("x = 1", "", {}, "defines no PrimFunc or IRModule"),
        ("def f(:", "", {}, "line 3: SyntaxError"),
        ("import absent_package", "", {}, "line 3: ModuleNotFoundError"),
        ("raise SystemExit(0)", "", {}, "SystemExit"),
        (SCALE.replace("w[vj]", "v[vj]"), "", {}, "line 11: Undefined variable: v; make"),
        (SCALE + DOUBLE, "", {}, "defines scale, double; choose one"),
        (module(SCALE, DOUBLE), "", {}, "has the functions double, scale"),
        (SCALE, ":scael", {}, "did you mean scale?"),
        (SCALE, "", {"n": 1}, "its sizes are all fixed"),
        (SCALE.replace("[1]", "[2]"), "", {}, "layout_free_buffers is [2]"),
        (SCALE.replace("[1]", "[7]"), "", {}, "layout_free_buffers is [7]"),
        (SCALE.replace("(x:", "(f: T.float32, x:"), "", {}, "parameter f is not a buffer"),
        (
            SCALE.replace("y[vi, vj] = x[vi, vj] * w[vj]", "T.evaluate(0)"),
            "",
            {},
            "writes none of its parameters",
        ),
        (DOUBLE, "", {}, "add --dim n=N"),
        (MODEL, "", {}, "add --dim n=N"),
        (MODEL, "", {"n": 1, "m": 1}, "no symbolic size called 'm'"),
        (UNSUPPORTED, "", {}, "unsupported operators: my_kernel, unique;"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_fault_gets_one_line(write, text, member, dims, message, capfd):
    with pytest.raises(InputError) as raised:
        load_workload(write(text) + member, dims)
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)
    assert capfd.readouterr() == ("", "")


def test_another_object_is_refused():
    with pytest.raises(InputError, match="a dict is not a workload"):
        load_workload({}, {})
