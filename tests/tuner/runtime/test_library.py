import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tvm import s_tir, te

from db.records import Scope, StoredTrial, TrialRecord
from search_spaces.traces import dump_trace
from tuner.errors import InputError
from tuner.exporting import shared_library
from tuner.exporting.job import Job
from tuner.runtime.library import load
from tuner.schedules.targets import open_target
from tuner.system import loader
from tuner.system.compiler import find_compiler
from tuner.system.machine import available_cores
from tuner.workloads.loading import load_workload

RANDOM = np.random.default_rng(2)
A, B, BIAS = (RANDOM.standard_normal(shape, "f") for shape in [(8, 16), (16, 64), 64])
WANTED = A @ B + BIAS

USE_THREADS = """
import gc, os, sys, threading, time, numpy as np, psutil
from tuner import load
one, three = load(sys.argv[1]), load(sys.argv[2])
assert not {"optuna", "search_spaces", "sqlalchemy", "tvm", "tvm_ffi"} & set(sys.modules)
process, arrays = psutil.Process(), [np.ones(spec.shape, "f") for spec in one.inputs]
before, workers = process.num_threads(), int(sys.argv[3]) - 1
assert (one(*arrays) == 17).all() and process.num_threads() == before
assert (three(*arrays) == 17).all() and process.num_threads() == before + workers
if os.fork() == 0:
    sys.exit(int((three(*arrays) != 17).any()))
assert os.wait()[1] == 0
for _ in range(20):
    (caller := threading.Thread(target=three, args=arrays)).start()
    caller.join()

def comes_true(condition):
    return any(condition() or time.sleep(0.01) for _ in range(3000))

def others_sleep():
    others = [psutil.Process(t.id) for t in process.threads() if t.id != process.pid]
    return all(each.status() == "sleeping" for each in others)

assert comes_true(lambda: process.num_threads() == before + workers) and comes_true(others_sleep)
del three, caller
gc.collect()
assert comes_true(lambda: process.num_threads() == before)
"""


def write_library(path, spec, threads, schedule):
    workload, target = load_workload(spec, {}), open_target(None, threads)
    sch = s_tir.Schedule(workload.tasks[0].task.func)
    schedule(sch)
    record = TrialRecord("by_hand", "1", {}, "ok", True, trace=dump_trace(sch.trace))
    trial = StoredTrial(1, Scope("", target.key, "here", threads), record, 1.0)
    shared_library.write(Job(workload, target, (trial,), None, find_compiler(None, None)), path)
    return path


def packed(sch):
    sch.cache_read("stage0", 1, "global")
    sch.transform_layout("stage0", ("read", 1), lambda k, j: (j // 16, k, j % 16))
    sch.parallel(sch.get_loops("stage0")[0])
    sch.vectorize(sch.get_loops("stage1")[1])


def vectorized(sch):
    rows, columns = sch.get_loops("stage0")
    sch.parallel(rows)
    sch.vectorize(columns)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    spec = "matmul:m=8,n=64,k=16,bias=1"
    found = {n: write_library(folder / f"{n}.so", spec, n, packed) for n in (1, 3)}
    return found | {"add": write_library(folder / "add.so", "add:m=16,n=64", 1, vectorized)}


@pytest.fixture(scope="module")
def matmul(paths):
    return load(paths[1])


def assert_right(got):
    np.testing.assert_allclose(got, WANTED, atol=1e-4)


def shifted(array, offset):
    memory = np.empty(array.nbytes + 128, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64 + offset)
    copy[...] = array
    return copy


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


@pytest.mark.parametrize(
    "hold",
    [
        lambda array: shifted(array, 16),
        lambda array: shifted(array, 4),
        lambda array: shifted(array, 1),
        lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
        lambda array: array[::-1].copy()[::-1],
        np.asfortranarray,
        read_only,
        np.ma.masked_array,
    ],
)
def test_arrays_as_users_hold_them(paths, matmul, hold):
    arrays = [hold(array) for array in (A, B, BIAS)]
    assert_right(matmul(*arrays))
    assert_right(matmul.bind(b=arrays[1], bias=arrays[2])(arrays[0]))
    np.testing.assert_array_equal(load(paths["add"])(arrays[1], arrays[1]), B + B)
    for held, original in zip(arrays, (A, B, BIAS), strict=True):
        np.testing.assert_array_equal(held, original)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_results_of_any_size_and_type_come_back(dtype, rows, tmp_path):
    source = tmp_path / "copy.py"
    x = te.placeholder((rows, 64), dtype, "x")
    func = te.create_prim_func([x, te.compute(x.shape, lambda i, j: x[i, 63 - j], "y")])
    source.write_text(f"from tvm.script import tirx as T\n\n{func.script()}\n")
    mirror = load(write_library(tmp_path / "copy.so", str(source), 1, lambda _: None))
    given = RANDOM.standard_normal((rows, 64)).astype(dtype)
    np.testing.assert_array_equal(mirror(given), given[:, ::-1], strict=True)


def test_inputs_go_by_name_and_results_are_fresh(matmul):
    first = matmul(A, bias=BIAS, b=B)
    matmul(-A, B, BIAS)[...] = 0
    assert_right(first)


@pytest.mark.parametrize(
    ("arrays", "named", "message"),
    [
        ((A.T, B, BIAS), {}, r"a has shape \(16, 8\); pass one of shape \(8, 16\)"),
        ((A.astype("d"), B, BIAS), {}, "a has dtype float64"),
        ((A.astype(">f4"), B, BIAS), {}, "a has dtype >f4"),
        ((A, B), {}, "got no bias"),
        ((A, B, BIAS, A), {}, "got 4 arrays"),
        ((A, B), {"a": A}, "got 'a' twice"),
        ((A, B), {"c": BIAS}, "has no input 'c'"),
        ((None, B, BIAS), {}, "a has shape"),
        (([[1], []], B, BIAS), {}, "a is not an array"),
    ],
)
def test_wrong_arguments_are_named(matmul, arrays, named, message):
    with pytest.raises(InputError, match=message):
        matmul(*arrays, **named)


def test_bind_copies_its_constants_and_an_unbound_call_caches_nothing(matmul):
    b, bias = B.copy(), BIAS.copy()
    bound = matmul.bind(b=b, bias=bias)
    assert_right(matmul(A, b, bias))
    b[...] = bias[...] = 0
    assert_right(bound(A))
    assert not matmul(A, b, bias).any()


def test_constants_can_be_bound_one_at_a_time(matmul):
    assert_right(matmul.bind(b=B)(A, BIAS))
    assert_right(matmul.bind(bias=BIAS)(A, B))
    assert_right(matmul.bind(bias=BIAS).bind(b=B)(a=A))
    with pytest.raises(InputError, match=r"'a' is not an unbound constant.*bind b, bias"):
        matmul.bind(a=A)
    with pytest.raises(InputError, match="bias has shape"):
        matmul.bind(bias=BIAS[:1])


def test_calls_from_several_threads_do_not_mix(matmul):
    bound = matmul.bind(b=B, bias=BIAS)
    scales = np.arange(400, dtype="f")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda scale: bound(A * scale), scales))
    np.testing.assert_array_equal(results, [bound(A * scale) for scale in scales])


def test_threads_are_few_and_asleep_and_survive_forks_and_unloading(paths, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # its threads end at a fork
    command = [
        sys.executable,
        "-c",
        USE_THREADS,
        paths[1],
        paths[3],
        str(min(available_cores(), 3)),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def test_a_large_file_is_mapped_and_may_be_replaced(paths, tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "MAPPED_FROM_BYTES", 0)
    path, new = tmp_path / "large.so", tmp_path / "new.so"
    path.write_bytes(paths[1].read_bytes())
    old = load(path)
    assert str(path) in Path("/proc/self/maps").read_text()
    new.write_bytes(paths["add"].read_bytes())
    new.replace(path)
    np.testing.assert_array_equal(load(path)(B, B), B + B)
    assert_right(old(A, B, BIAS))


def test_file_written_again_loads_as_the_new_one(paths, tmp_path):
    path = tmp_path / "same.so"
    path.write_bytes(paths[1].read_bytes())
    old = load(path)
    path.write_bytes(paths["add"].read_bytes())
    np.testing.assert_array_equal(load(path)(B, B), B + B)
    assert_right(old(A, B, BIAS))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "not an exported library"),
        (lambda content: content[:20], "cut short"),
        (lambda content: content[: len(content) // 2], "cut short"),
        (lambda content: content[:-1], "cut short"),
        (lambda content: content.replace(b"tuner manifest", b"other contents"), "not an exported"),
        (lambda content: content.replace(b'"format": 2', b'"format": 3'), "format 3.*upgrade"),
        (lambda content: content.replace(b'"inputs"', b'"inpuXs"'), "damaged"),
        (lambda content: content.replace(b'"cpu_flags": [', b'"cpu_flags":["x",'), "lacks x"),
        (lambda content: content.replace(b'"architecture": "', b'"architecture":"z'), "not z"),
    ],
)
def test_unusable_file_is_refused_before_it_is_mapped(paths, tmp_path, damage, message):
    (tmp_path / "bad.so").write_bytes(damage(paths[1].read_bytes()))
    with pytest.raises(InputError, match=message):
        load(tmp_path / "bad.so")


def test_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*gone\.so"):
        load(tmp_path / "gone.so")
