import importlib.util
import platform
import sys
import types

import numpy as np
import pytest
import tvm
from tvm import relax, te
from tvm.s_tir import meta_schedule as ms

from tuner.measure.tvm_targets import cpu_target

INTRINSICS = "tvm.s_tir.tensor_intrin"


@pytest.fixture(autouse=True)
def _quick_tune_context(monkeypatch, tmp_path):
    """TuneContext imports every back end's intrinsics, which takes 28 s.

    Stock rules need only those of this CPU, such as VNNI.
    """
    if INTRINSICS not in sys.modules:
        package = importlib.util.module_from_spec(importlib.util.find_spec(INTRINSICS))
        monkeypatch.setitem(sys.modules, INTRINSICS, package)
        importlib.import_module(
            f"{INTRINSICS}.{'x86' if platform.machine() == 'x86_64' else 'arm_cpu'}"
        )
    monkeypatch.chdir(tmp_path)
    # MetaSchedule would set up logging for the whole process, and trips over pytest's handlers.
    monkeypatch.setattr(ms.logging, "create_loggers", lambda **_: None)
    monkeypatch.delenv("TUNER_DB", raising=False)


@pytest.fixture(scope="session")
def target():
    return cpu_target("host", 1).tvm_target


@pytest.fixture(scope="session")
def stock_builder():
    def skip_intrinsics(name=INTRINSICS):
        sys.modules[name] = types.ModuleType(name)

    skip_intrinsics.__module__ = "__main__"  # so that it is sent to the workers by value
    return ms.builder.LocalBuilder(max_workers=1, timeout_sec=300, initializer=skip_intrinsics)


@pytest.fixture(scope="session")
def stock_runner():
    brief = ms.runner.EvaluatorConfig(number=1, repeat=1, min_repeat_ms=0)
    return ms.runner.LocalRunner(timeout_sec=300, evaluator_config=brief)


@pytest.fixture(scope="session")
def matmul():
    """Makes `relu(a @ b)`, with `b` layout-free if it is `packed`."""

    def make(m=16, n=32, k=24, *, packed=True, names=("a", "b", "product", "relu")):
        a, b = te.placeholder((m, k), name=names[0]), te.placeholder((k, n), name=names[1])
        r = te.reduce_axis((0, k), "r")
        product = te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[r, j], r), name=names[2])
        relu = te.compute((m, n), lambda i, j: te.max(product[i, j], 0.0), name=names[3])
        func = te.create_prim_func([a, b, relu])
        return func.with_attr("layout_free_buffers", [1]) if packed else func

    return make


@pytest.fixture(scope="session")
def assert_multiplies(target):
    """Builds a schedule of `matmul` in plain TVM, and compares it with NumPy."""

    def check(schedule):
        rng = np.random.default_rng(0)
        shapes = [[int(n) for n in each.shape] for each in schedule.mod["main"].params]
        a, b, out = (tvm.runtime.tensor(rng.standard_normal(each, "float32")) for each in shapes)
        tvm.tirx.build(schedule.mod, target)["main"](a, b, out)
        np.testing.assert_allclose(out.numpy(), np.maximum(a.numpy() @ b.numpy(), 0), atol=1e-4)

    return check


@pytest.fixture(scope="session")
def dense_layer(target):
    """A fused Relax module with constant weights, and a check of what a database makes of it."""
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((16, 24), "float32"), rng.standard_normal((24, 32), "float32")
    builder, given = relax.BlockBuilder(), relax.Var("x", relax.TensorType(x.shape, "float32"))
    with builder.function("main", [given]):
        with builder.dataflow():
            y = builder.emit_output(relax.op.nn.relu(relax.op.matmul(given, relax.const(w))))
        builder.emit_func_output(y)
    fused = relax.get_pipeline("zero")(builder.get())
    module = relax.transform.AttachAttrLayoutFreeBuffers()(fused)

    def apply(database):
        """Says whether the weights were packed at compile time."""
        with target, database:
            applied = relax.transform.MetaScheduleApplyDatabase()(module)
        (kernel,) = (f for f in applied.functions.values() if isinstance(f, tvm.tirx.PrimFunc))
        assert kernel.attrs["tirx.is_scheduled"]
        for step in ("SplitLayoutRewritePreproc", "FoldConstant", "DeadCodeElimination"):
            applied = getattr(relax.transform, step)()(applied)
        vm = relax.VirtualMachine(tvm.compile(applied, target), tvm.cpu())
        result = vm["main"](tvm.runtime.tensor(x)).numpy()
        np.testing.assert_allclose(result, np.maximum(x @ w, 0), atol=1e-4)
        (name,) = {str(each.name_hint) for each in applied.get_global_vars()} - {"main"}
        return name.endswith("_prepacked")

    return types.SimpleNamespace(module=module, fused=fused, apply=apply)
