import numpy as np
import pytest
import tvm
from tvm import relax

from tuner.measure.tvm_targets import cpu_target


@pytest.fixture(autouse=True)
def _empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TUNER_DB", raising=False)


@pytest.fixture(scope="session")
def target():
    return cpu_target("host", 1).tvm_target


@pytest.fixture(scope="session")
def module_of():
    """A module whose `main` applies a formula to arrays, or to tensors of (shape, dtype)."""

    def make(formula, *inputs):
        types = [
            each if isinstance(each, tuple) else (each.shape, str(each.dtype)) for each in inputs
        ]
        params = [relax.Var(f"x{i}", relax.TensorType(*ty)) for i, ty in enumerate(types)]
        builder = relax.BlockBuilder()
        with builder.function("main", params):
            with builder.dataflow():
                result = builder.emit_output(formula(*params))
            builder.emit_func_output(result)
        return builder.get()

    return make


@pytest.fixture(scope="session")
def run(target):
    """Compiles a module in TVM's default way, and returns the results of the VM as a list."""

    def in_vm(module, *arrays):
        relax.analysis.well_formed(module)
        vm = relax.VirtualMachine(tvm.compile(module, target), tvm.cpu())
        result = vm["main"](*map(tvm.runtime.tensor, arrays))
        return [each.numpy() for each in ([result] if hasattr(result, "numpy") else result)]

    return in_vm


@pytest.fixture
def random():
    rng = np.random.default_rng(0)

    def array(*shape, dtype="float32"):
        """Small whole numbers, whose sums are exact in any order."""
        return rng.integers(-4, 5, shape).astype(dtype)

    return array
