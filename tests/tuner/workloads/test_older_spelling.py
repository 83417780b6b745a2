import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm

import tuner
from tuner.errors import InputError
from tuner.workloads.older_spelling import respell
from tuner.workloads.user_code import import_file

PRINTED = (Path(__file__).parent / "data/older_schedule.txt").read_text()
TUTORIAL = '''"""A matmul, as the tutorials write it. Größe: 8."""
import numpy as np
import tvm
from tvm import (
    te,
    tir,
)
from tvm.ir.module import IRModule
from tvm.script import tir as T
from tvm.tir import Schedule, const
from tvm.tir.schedule import BlockRV

@tvm.script.ir_module
class MyModule:
    @T.prim_func(private=False,)
    def mm(a: T.handle, B: T.Buffer[(8, 8), "float32"], C: T.Buffer[(8, 8), "float32"]):
        T.func_attr({"global_symbol": "mm", "tir.noalias": True})
        A = T.match_buffer(a, [8, 8], dtype="float32")
        T.preflattened_buffer(A, [8, 8],
                              dtype="float32", data=A.data)
        Y = T.alloc_buffer([8, 8], dtype="float32")
        for i, j, k in T.grid(8, 8, 8):
            with T.block("Y"):
                vi = T.axis.spatial(8, i)
                vj = T.axis.spatial(8, j)
                vk = T.axis.reduce(8, k)
                with T.init():
                    Y[vi, vj] = T.float32(0)
                Y[vi, vj] = Y[vi, vj] + A[vi, vk] * B[vk, vj]
        for i, j in T.grid(8, 8):
            with T.block("C"):
                vi, vj = T.axis.remap("SS", [i, j])
                C[vi, vj] = T.max(Y[vi, vj], T.float32(0))

size = "größe"; sch = tvm.tir.Schedule(MyModule); block = sch.get_block("Y", func_name="mm")
assert isinstance(block, BlockRV) and isinstance(tir.Schedule(MyModule), Schedule)
assert tir.IntImm("int32", 1).value == const(1).value
ones, out = (tvm.nd.array(np.ones((8, 8), "float32")) for _ in range(2))
tvm.build(sch.mod, target="llvm")["mm"](ones, ones, out)
'''
RELAX = """
@I.ir_module
class Module:
    @T.prim_func(private=True)
    def twice(A: T.Buffer((4,), "float32"), B: T.Buffer((4,), "float32")):
        for i in range(4):
            with T.block("B"):
                vi = T.axis.spatial(4, i)
                B[vi] = A[vi] * T.float32(2)

    @R.function
    def main(x: R.Tensor((4,), "float32")):
        cls = Module
        y = R.call_tir(cls.twice, (x,), out_sinfo=R.Tensor((4,), dtype="float32"))
        return y
"""


def written(tmp_path, text, encoding="utf-8"):
    (tmp_path / "old.py").write_bytes(text.encode(encoding))
    return tmp_path / "old.py"


@pytest.mark.filterwarnings("ignore:T.Buffer")
def test_a_tutorial_runs_and_tvm_stays_as_it_is(tmp_path):
    assert (import_file(written(tmp_path, TUTORIAL)).out.numpy() == 8).all()
    assert respell(TUTORIAL).text.count("\n") == TUTORIAL.count("\n")
    assert not hasattr(tvm, "tir") and not hasattr(tvm.s_tir.Schedule, "get_block")


@pytest.mark.parametrize(
    ("line_end", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")]
)
def test_what_tvm_printed_is_read(tmp_path, line_end, encoding):
    func = import_file(written(tmp_path, PRINTED.replace("\n", line_end), encoding)).Module["main"]
    assert func.attrs["tirx.noalias"] and func.attrs["s_tir"]
    assert [buffer.name for buffer in func.body.block.alloc_buffers] == ["B"]
    assert "T.block stays in a string" in func.script()


def test_what_show_printed_in_colour_is_read(tmp_path, capsys):
    module = import_file(written(tmp_path, PRINTED)).Module
    module.show(black_format=False)
    shown = capsys.readouterr().out
    assert "\x1b[" in shown
    tvm.ir.assert_structural_equal(import_file(written(tmp_path, shown)).Module, module)


def test_a_snippet_without_imports_and_with_relax(tmp_path):
    assert len(import_file(written(tmp_path, RELAX)).Module.functions) == 2


def test_an_error_names_the_users_line(tmp_path):
    with pytest.raises(InputError, match=r"old\.py, line 23: .*missing"):
        import_file(written(tmp_path, PRINTED.replace("B[v_i, v_j] + T", "missing + T")))


def test_other_code_is_left_alone():
    text = (
        "from tvm.script import tirx as T\nimport other as tir\n"
        "def get_block(): return tir.Schedule, tir.get_block\n"
        "@T.prim_func\ndef f():\n    x = T.alloc_buffer((1,))\n"
    )
    assert (respell(text).text, respell(text).imports) == (text, ())


def test_the_standalone_text_runs_in_plain_python(tmp_path):
    text = respell(f'"""Doc."""\nfrom __future__ import annotations\n{PRINTED}').standalone()
    script = written(tmp_path, text + "apply_trace(s_tir.Schedule(Module))")
    subprocess.run([sys.executable, script], check=True)


def test_tune_and_export_take_it_as_it_is(tmp_path):
    source, options = written(tmp_path, PRINTED), {"db": tmp_path / "t.db", "threads": 1}
    tuner.tune(source, trials=2, **options)
    assert tuner.export(source, tmp_path / "k.so", **options).tasks[0].trial is not None
    values = np.linspace(-1, 1, 512, dtype="float32").reshape(16, 32)
    np.testing.assert_allclose(tuner.load(tmp_path / "k.so")(values), np.exp(values) + 1, 1e-5)
