from pathlib import Path

import pytest
from numpy.testing import assert_equal
from tvm import relax
from tvm.relax import op

import tuner
from search_spaces.accelerator.simulator import simulator_source
from tuner.relax import Offload
from tuner.schedules.targets import open_target


@pytest.fixture
def network(module_of, random):
    def formula(x):
        weights = relax.const(random(3, 3, 8, 20, dtype="int8"))
        layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
        conv = op.nn.conv2d(x, weights, padding=1, out_dtype="int32", **layouts)
        rows = op.reshape(op.astype(op.nn.relu(conv), "int8"), (25, 20))
        dense = op.matmul(rows, relax.const(random(20, 37, dtype="int8")), out_dtype="int32")
        return op.matmul(op.astype(dense, "float32"), relax.const(random(37, 3)))

    x = random(1, 5, 5, 8, dtype="int8")
    return module_of(formula, x), x


def test_a_tuned_module_runs_on_the_simulator(network, run):
    module, x = network
    assert tuner.tune(module, target="gemmini", trials=2, seed=1).ok
    offload = Offload("gemmini")
    offloaded = offload(module)
    assert [hit.trial.record.unit for hit in offload.report.hits] == ["cycles"] * 2
    (miss,) = offload.report.misses
    assert "stays on the host" in miss.miss
    assert "float32" in miss.miss
    assert offloaded.script().count('"tuner_call_') == 2
    assert_equal(run(offloaded, x), run(module, x))


def test_an_op_spec_is_a_hit_and_an_untuned_operator_gets_the_default(network, run):
    module, x = network
    spec = "conv2d:c=8,h=5,w=5,k=20,r=3,pad=1,layout=nhwc,dtype=int8"
    assert tuner.tune(spec, target="vta", trials=2, seed=1).ok
    offload = Offload("vta")
    offloaded = offload(module)
    assert [hit.function for hit in offload.report.hits] == ["conv2d"]
    assert "offloaded with the default schedule" in offload.report.misses[0].miss
    assert offloaded.script().count('"tuner_call_') == 2
    assert_equal(run(offloaded, x), run(module, x))


def test_a_driver_takes_the_simulators_place_in_a_legalized_module(module_of, random, run):
    a, b = random(9, 20, dtype="int8"), random(20, 17, dtype="int8")
    module = module_of(lambda a, b: op.matmul(a, b, out_dtype="int32"), a, b)
    description = open_target("gemmini", 1).description
    Path("empty.c").write_text("int unrelated;")
    with pytest.raises(tuner.InputError, match="not defined"):
        Offload("gemmini", driver="empty.c")(module)

    Path("driver.c").write_text(simulator_source(description))
    offloaded = Offload("gemmini", driver="driver.c")(relax.transform.LegalizeOps()(module))
    assert offloaded.script().count('"tuner_call_') == 1
    assert_equal(run(offloaded, a, b), [a.astype("int32") @ b])


def test_a_cpu_is_refused():
    with pytest.raises(tuner.InputError, match="ApplySchedules"):
        Offload("host")
