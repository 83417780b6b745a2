import pytest
import tvm
import tvm_ffi
from numpy.testing import assert_equal
from tvm import relax, tirx
from tvm.relax import op

import tuner
from db import open_store
from db.records import Scope, TrialRecord
from tuner.measure.devices import device_name
from tuner.relax import ApplySchedules
from tuner.schedules.spaces import default_candidate
from tuner.schedules.targets import open_target
from tuner.workloads.loading import load_workload


def store_first_guesses(workload):
    """What a short run of `tuner tune` leaves, without the wait."""
    loaded, target = load_workload(workload, {}), open_target(None, 1)
    where = {"target": target.key, "device": device_name(None, target), "threads": 1}
    with open_store(None, create=True) as store:
        store.add_source(loaded.source)
        run = store.start_run(sources=[], search="guided", seed=1, versions={}, **where)
        for each in loaded.tasks:
            guess = default_candidate(each.task, target)
            variant = guess.variant.name, guess.variant.version, guess.variant.args
            record = TrialRecord("guess", "1", {}, "ok", True, *variant, guess.trace, timings=(1,))
            store.add_trial(run, Scope(each.record.workload_id, **where), record)


def kernels(module):
    return [
        str(name.name_hint) for name, f in module.functions_items() if isinstance(f, tirx.PrimFunc)
    ]


@pytest.fixture
def network(module_of, random):
    def formula(x):
        conv = op.nn.conv2d(x, relax.const(random(20, 8, 3, 3)), padding=1)
        hidden = op.nn.relu(conv + relax.const(random(1, 20, 1, 1)))
        return relax.Tuple(
            [op.matmul(op.reshape(hidden, (20, 25)), relax.const(random(25, 37))), x]
        )

    x = random(1, 8, 5, 5)
    return module_of(formula, x), x


def test_a_tuned_module_applies_inside_a_pipeline(network, run, target):
    module, x = network
    fused = relax.get_pipeline("zero")(module)
    assert tuner.tune(fused, trials=2, threads=1, seed=1).ok
    schedules = ApplySchedules()
    with target:
        applied = tvm.transform.Sequential([relax.get_pipeline("zero"), schedules])(module)
    assert [hit.function for hit in schedules.report.hits] == ["fused_conv2d_add_relu", "matmul"]
    assert kernels(applied) == ["reshape"]
    expected = run(module, x)
    assert_equal(run(applied, x), expected)

    tvm.compile(applied, target).export_library("model.so")
    vm = relax.VirtualMachine(tvm.runtime.load_module("./model.so"), tvm.cpu())
    assert_equal(vm["main"](tvm.runtime.tensor(x))[0].numpy(), expected[0])


def test_operators_become_the_tasks_that_were_tuned_and_later_passes_leave_them(network, run):
    module, x = network
    store_first_guesses(module)
    schedules = ApplySchedules(threads=1)
    applied = relax.get_pipeline("zero")(schedules(module))
    assert schedules.report.hits[0].workload.endswith("+bias+relu")
    assert not schedules.report.misses
    assert_equal(run(applied, x), run(module, x))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_an_op_spec_applies_to_its_operator_beside_one_that_missed(dtype, module_of, random, run):
    a, b = random(7, 24, dtype=dtype), random(24, 19, dtype=dtype)
    wide = dtype.replace("int8", "int32")
    module = module_of(lambda a, b: op.abs(op.matmul(a, b, out_dtype=wide)), a, b)
    store_first_guesses(f"matmul:m=7,n=19,k=24,dtype={dtype}")
    schedules = ApplySchedules(threads=1)
    applied = schedules(module)
    assert [each.function for each in schedules.report.misses] == ["abs"]
    assert kernels(applied) == ["matmul_prepare"]
    assert_equal(run(applied, a, b), [abs(a.astype(wide) @ b.astype(wide))])


def test_a_miss_changes_nothing_and_says_why(network, module_of):
    module, _ = network
    untuned = ApplySchedules()
    assert tvm_ffi.structural_equal(untuned(module), module)
    assert "has not been tuned" in str(untuned.report)

    store_first_guesses(module)
    elsewhere = ApplySchedules(threads=2)
    assert tvm_ffi.structural_equal(elsewhere(module), module)
    assert all("threads=1, not for" in each.miss for each in elsewhere.report.lookups)

    symbolic = module_of(op.exp, ((tirx.Var("n", "int64"), 4), "float32"))
    for form in (symbolic, relax.transform.LegalizeOps()(symbolic)):
        untuned(form)
        assert ["symbolic" in each.miss for each in untuned.report.lookups] == [True]


def test_bad_options_raise_our_errors_through_tvm(network):
    with pytest.raises(tuner.DatabaseError, match=r"missing\.db"):
        ApplySchedules("missing.db")(network[0])
    with pytest.raises(tuner.InputError, match="Offload"):
        ApplySchedules(target="gemmini")(network[0])
