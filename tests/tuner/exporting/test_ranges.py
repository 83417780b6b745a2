"""Workloads with ranges, through the public functions, against NumPy and the formats' runtimes."""

import ctypes
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import tuner
from tuner.errors import InputError
from tuner.workloads.loading import load_workload

MATMUL = "matmul:m=1..40,n=96,k=32"
RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape).astype("float32")


@pytest.fixture
def exported(tmp_path):
    def export(workload, **dims):
        path = tmp_path / "library.so"
        tuner.export(workload, path, dims=dims, untuned=True, db=tmp_path / "none.db")
        return tuner.load(path)

    return export


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranges")
    result = tuner.tune(MATMUL, trials=3, threads=1, db=folder / "t.db", seed=1)
    options = {"format": "c", "name": "dense", "threads": 1, "db": folder / "t.db"}
    return folder, result, tuner.export(MATMUL, folder / "c", **options)


def test_a_range_is_tuned_as_ordinary_tasks_that_share_their_packing(tuned):
    folder, result, export = tuned
    assert [task.workload for task in result.tasks] == [f"matmul {m}x96x32" for m in (1, 40)]
    assert (
        result.tasks[1].workload_id
        == load_workload(MATMUL.replace("1..", ""), {}).source.tasks[0][0].workload_id
    )
    # A bucket with no trial of the chosen packing gets a guess.
    assert len({task.trial.record.params["vectors"] for task in export.tasks if task.trial}) == 1
    with sqlite3.connect(folder / "t.db") as db:
        assert db.execute("SELECT name FROM sources").fetchall() == [(MATMUL,)]
        assert db.execute("SELECT COUNT(*) FROM best_schedules").fetchall() == [(2,)]
    with tuner.open_database(folder / "t.db") as db:
        assert len(db.best("matmul:n=96,k=32", dims={"m": (1, 40)})) == 2


def test_one_library_serves_every_size_from_python(tuned):
    b = floats(32, 96)
    library = tuner.load(tuned[0] / "c" / "libdense.so").bind(b=b)
    assert repr(library) == "<Library (a: float32[m, 32]) -> out: float32[m, 96]>"
    for m in range(1, 41):
        np.testing.assert_allclose(library(a := floats(m, 32)), a @ b, atol=1e-4)
    with pytest.raises(InputError, match="m is 41, and the library takes 1 to 40"):
        library(floats(41, 32))
    with pytest.raises(InputError, match=r"a has shape \(3, 31\)"):
        library(floats(3, 31))
    code = "import dense, numpy; x = numpy.ones((32, 96), 'f');"
    code += "print(dense.run(x[:7, :32], x).sum())"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tuned[0] / "c", text=True)
    assert float(printed) == 7 * 96 * 32


def test_one_library_serves_every_size_from_c(tuned):
    folder, source = tuned[0] / "c", Path(__file__).with_name("call_at_every_size.c")
    flags = ["-Wall", "-Werror", "-fsanitize=address", "-I.", "-o", "main"]
    subprocess.run(["cc", *flags, source, "libdense.a", "-lm", "-lpthread"], cwd=folder, check=True)
    subprocess.run([folder / "main"], check=True)


def test_a_scalar_parameter_is_an_argument(exported):
    @T.prim_func(s_tir=True)
    def scale(x: T.Buffer((4, 16)), table: T.Buffer((50, 16)), y: T.Buffer((4, 16)), at: T.int32):
        for h, d in T.grid(4, 16):
            with T.sblock("scale"):
                vh, vd = T.axis.remap("SS", [h, d])
                y[vh, vd] = table[at, vd] * x[vh, vd]

    library, x, table = exported(scale, at=(0, 49)), floats(4, 16), floats(50, 16)
    for at in (0, 7, 49):
        np.testing.assert_array_equal(library(x, table, at=at), table[at] * x)
    with pytest.raises(InputError, match="pass at=N, from 0 to 49"):
        library(x, table)


def test_ranges_that_lead_outside_a_buffer_are_refused_before_tuning():
    @T.prim_func(s_tir=True)
    def window(table: T.Buffer((40,)), end: T.int32, result: T.handle):
        n = T.int32()
        y = T.match_buffer(result, (n,))
        for i in range(n):
            with T.sblock("window"):
                vi = T.axis.spatial(n, i)
                y[vi] = table[end - n + vi] + T.if_then_else(vi > 0, table[vi - 1], T.float32(0))

    load_workload(window, {"n": (1, 9), "end": (9, 40)})
    with pytest.raises(InputError, match="at end=41, n=1, block window reads index 40 on axis 0"):
        load_workload(window, {"n": (1, 9), "end": (9, 41)})
    # Neither all the lower ends nor all the upper ones show this.
    with pytest.raises(InputError, match=r"at end=8, n=9, .* index -1 .* shape is \[40\]"):
        load_workload(window, {"n": (1, 9), "end": (8, 40)})


def test_plain_loops_may_have_a_range(exported):
    @T.prim_func(s_tir=True)
    def product(left: T.handle, b: T.Buffer((8, 16)), result: T.handle):
        n = T.int32()
        a = T.match_buffer(left, (n, 8))
        c = T.match_buffer(result, (n, 16))
        for i, j in T.grid(n, 16):
            c[i, j] = T.float32(0)
            for k in range(8):
                c[i, j] = c[i, j] + a[i, k] * b[k, j]

    library, b = exported(product, n=(2, 21)), floats(8, 16)
    for n in (2, 7, 21):
        np.testing.assert_allclose(library(a := floats(n, 8), b), a @ b, atol=1e-5)


def test_a_relax_module_with_a_cache_that_starts_empty(exported, tmp_path):
    @I.ir_module
    class Step:
        @R.function
        def main(cache: R.Tensor(("past", 8), "float32"), x: R.Tensor(("seq", 8), "float32")):
            keys = R.concat([cache, x], axis=0)
            scores = R.nn.softmax(R.matmul(x, R.permute_dims(keys)))
            return R.mean(R.matmul(scores, keys), axis=0), keys

    library = exported(Step, past=(0, 9), seq=(2, 3))
    assert library.outputs[1].shape == ("past+seq", 8)
    for past, seq in ((0, 2), (5, 3), (9, 2)):
        keys = floats(past + seq, 8)
        scores = np.exp(keys[past:] @ keys.T)
        mean, joined = library(keys[:past], keys[past:])
        wanted = (scores / scores.sum(1, keepdims=True) @ keys).mean(0)
        np.testing.assert_allclose(mean, wanted, atol=1e-5)
        np.testing.assert_array_equal(joined, keys)

    # In C an empty array is often NULL, as an empty std::vector's data is.
    x, mean, joined = floats(2, 8), floats(8), floats(2, 8)
    kernel = ctypes.CDLL(str(tmp_path / "library.so")).kernel
    arrays = [array.ctypes for array in (x, mean, joined)]
    assert kernel(ctypes.c_int64(0), ctypes.c_int64(2), None, *arrays) == 0
    np.testing.assert_array_equal(mean, library(x[:0], x)[0])
    np.testing.assert_array_equal(joined, x)
    assert kernel(ctypes.c_int64(1), ctypes.c_int64(2), None, *arrays) == 4


def test_a_quantized_tosa_model_takes_any_batch(exported):
    path = Path(__file__).parents[3] / "examples" / "quantized_tosa.mlir"
    library, images = exported(path, batch=(2, 5)), RNG.integers(0, 256, (5, 16, 16, 2), "uint8")
    np.testing.assert_array_equal(library(images)[1:4], library(images[1:4]))


@pytest.mark.parametrize(
    ("workload", "options", "message"),
    [
        ("conv2d:c=1..8,k=8,h=8,w=8,r=3", {}, "c cannot be a range"),
        (MATMUL, {"target": "vta", "format": "c"}, "m cannot be a range .* give --dim m=N"),
        (MATMUL, {"format": "python"}, "m is a range; give it one size"),
        ("matmul:m=1-9,n=8,k=8", {}, r"write a range as in m=1\.\.8"),
        ("matmul:n=8,k=8", {"dims": {"m": (9, 2)}}, r"write m=2\.\.9"),
    ],
)
def test_what_cannot_be_a_range_is_refused_by_name(tmp_path, workload, options, message):
    with pytest.raises(InputError, match=message):
        tuner.export(workload, tmp_path / "out", untuned=True, **options)
