import shutil
from dataclasses import replace

import numpy as np
import pytest

from db.records import SourceRecord
from tuner.errors import InputError, ScheduleError
from tuner.exporting import call_plan, shared_library
from tuner.exporting.arena import Arena
from tuner.graph.task_graph import Graph, Step, Tensor, Workload
from tuner.runtime.library import load
from tuner.system.compiler import find_compiler
from tuner.workloads.loading import load_workload

RANDOM = np.random.default_rng(1)
WEIGHTS = RANDOM.standard_normal((2, 24, 24), "f")
BIAS = RANDOM.standard_normal(24, "f")


@pytest.fixture(scope="module")
def model():
    """Four equal layers and a residual add, with every unusual kind of output."""
    layer, add = (
        load_workload(spec, {}).tasks[0] for spec in ("matmul:m=4,n=24,k=24,bias=1", "add:m=8,n=12")
    )
    x, given = Tensor('x"); /*', (4, 24), "float32"), Tensor("given", (24, 24), "float32")
    first, second = (Tensor("w", (24, 24), "float32", data) for data in WEIGHTS)
    bias = Tensor("bias", (24,), "float32", BIAS)
    values, layers = [x], []
    for weight in (first, second, first, given):
        values.append(Tensor("h", (4, 24), "float32"))
        layers.append(Step(layer.task, (values[-2], weight, bias, values[-1])))
    total = Tensor("total", (8, 12), "float32")
    views = [Tensor("view", (8, 12), "float32", view_of=values[i]) for i in (1, 4)]
    residual = Step(add.task, (*views, total))
    flat = Tensor("flat", (96,), "float32", view_of=total)
    graph = Graph((x, given), (flat, total, x, bias), (*layers, residual), (given,))
    tasks = replace(layer, steps=tuple(layers)), replace(add, steps=(residual,))
    return Workload(SourceRecord("key", "model", ()), graph, tasks)


@pytest.fixture(scope="module")
def job(model, make_job, packed_matmul):
    return make_job(model, packed_matmul, lambda sch: None, name="net")


def test_model_runs_in_one_call_with_its_weights_packed_and_embedded(job, tmp_path):
    path = tmp_path / "model.so"
    shared_library.write(job, path)
    shared_library.check(job, path)
    x, given = RANDOM.standard_normal((4, 24), "f"), RANDOM.standard_normal((24, 24), "f")
    hidden = x @ WEIGHTS[0] + BIAS
    total = hidden + (((hidden @ WEIGHTS[1] + BIAS) @ WEIGHTS[0] + BIAS) @ given + BIAS)
    results = load(path).bind(given=given)(x)
    for got, wanted in zip(results, [total.ravel(), total.reshape(8, 12), x, BIAS], strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-2)
    assert not np.shares_memory(results[0], results[1])
    content = path.read_bytes()
    assert content.count(WEIGHTS[0][:, :16].tobytes()) == 1
    assert WEIGHTS[0].tobytes() not in content


def test_check_finds_a_fault_between_the_kernels(job, tmp_path, monkeypatch):
    monkeypatch.setattr(
        call_plan, "plan_arena", lambda values, _: Arena(dict.fromkeys(values, 0), 1024)
    )
    shared_library.write(job, tmp_path / "model.so")
    with pytest.raises(ScheduleError, match="its steps one by one"):
        shared_library.check(job, tmp_path / "model.so")


def test_untuned_task_gets_the_default_schedule(job, tmp_path):
    partly = replace(job, trials=(job.trials[0], None))
    shared_library.write(partly, tmp_path / "model.so")
    shared_library.check(partly, tmp_path / "model.so")
    assert len(load(tmp_path / "model.so").outputs) == 4


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-gcc"), reason="no aarch64 cross compiler")
def test_model_links_for_another_architecture(model, make_job, packed_matmul, tmp_path):
    job = make_job(model, packed_matmul, lambda sch: None, target="cortex-a76")
    job = replace(job, compiler=find_compiler("aarch64-linux-gnu-gcc", "aarch64"))
    shared_library.write(job, tmp_path / "arm.so")
    shared_library.check(job, tmp_path / "arm.so")
    assert WEIGHTS[0][:, :16].tobytes() in (tmp_path / "arm.so").read_bytes()
    with pytest.raises(InputError, match="was built for aarch64 cortex-a76"):
        load(tmp_path / "arm.so")
