import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tvm
from tvm import te, tirx

from tuner.measure.local import code as local_code
from tuner.schedules.targets import open_target
from tuner.system.faults import Fault


@pytest.fixture(params=["a compiler", "no compiler", "a broken compiler", "a noexec folder"])
def machine(request, tmp_path, monkeypatch):
    if request.param == "a broken compiler":
        (tmp_path / "cc").write_text("#!/bin/sh\nexit 1\n")
        (tmp_path / "cc").chmod(0o755)
    if request.param == "a noexec folder":
        monkeypatch.delattr(os, "memfd_create", raising=False)
        monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=os.ST_NOEXEC))
    elif request.param != "a compiler":
        monkeypatch.setenv("PATH", str(tmp_path))
    return request.param


def compiled(function):
    x = te.placeholder((4,))
    y = te.compute((4,), lambda i: tirx.call_pure_extern("float32", function, x[i]))
    return local_code.local_compiler()(
        open_target("host", 1), "kernel", te.create_prim_func([x, y])
    )


def test_a_kernel_runs_with_or_without_a_linker(machine):
    code = compiled("cbrtf")
    assert code.startswith(b"\x7fELF") == (machine == "a compiler")
    x, y = (tvm.runtime.tensor(np.array([1, 8, 27, 64], "float32")) for _ in range(2))
    local_code.load_code(code, "kernel")["kernel"](x, y)
    np.testing.assert_allclose(y.numpy(), [1, 2, 3, 4], rtol=1e-6)


def test_a_missing_function_is_named(machine):
    with pytest.raises(Fault, match="calls no_such_function, which no loaded library defines"):
        local_code.load_code(compiled("no_such_function"), "kernel")


def test_a_library_leaves_memory_with_its_module():
    def mapped():
        return Path("/proc/self/maps").read_text().count(" (deleted)")

    before = mapped()
    module = local_code.load_code(compiled("cbrtf"), "kernel")
    assert mapped() > before
    del module
    assert mapped() == before
