import subprocess
import sys
from pathlib import Path

import pytest
from tvm.s_tir import meta_schedule as ms

import tuner
from db import open_store
from tuner.exporting import metaschedule_database
from tuner.schedules.targets import open_target
from tuner.workloads.loading import load_workload

SPEC = "matmul:m=12,n=32,k=8"
MODEL = """
import numpy as np
from tvm import relax

weights = np.arange(8 * 32, dtype="float32").reshape(8, 32)
builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((12, 8), "float32"))
with builder.function("main", [x]):
    with builder.dataflow():
        y = builder.emit_output(relax.op.matmul(x, relax.const(weights)))
    builder.emit_func_output(y)
main = relax.get_pipeline("zero")(builder.get())
"""
STOCK_USER = """
import sys
sys.modules.update(tuner=None, search_spaces=None, db=None)
import numpy as np, tvm
from tvm.relax import transform
from model import main, weights

for module in (main, transform.AttachAttrLayoutFreeBuffers()(main)):
    with tvm.target.Target("llvm"):
        module = transform.MetaScheduleApplyDatabase("out")(module)
    module = transform.SplitLayoutRewritePreproc()(module)
    module = transform.DeadCodeElimination()(transform.FoldConstant()(module))
    print(*sorted(each.name_hint for each in module.get_global_vars()))
    x = np.ones((12, 8), "float32")
    vm = tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    assert np.array_equal(vm["main"](tvm.runtime.tensor(x)).numpy(), x @ weights)
"""


def vectors_of(lanes):
    def schedule(sch):
        _, j, _ = sch.get_loops(sch.get_sblock("stage0"))
        sch.vectorize(sch.split(j, [None, lanes])[1])

    return schedule


def choose(trial):
    loaded, target = load_workload(SPEC, {}), open_target(None, 1)
    with open_store(None, create=False) as store:
        (chosen,), lines = metaschedule_database.choose_trials(store, loaded, [trial.scope], target)
    return chosen, lines


def test_stock_tvm_applies_it_and_packs_the_weights_once(store_trial, packed_matmul):
    Path("model.py").write_text(MODEL)
    store_trial("model.py", packed_matmul, seconds=1e-6)
    assert tuner.export("model.py", "out", format="metaschedule").not_run is None
    done = subprocess.run([sys.executable, "-c", STOCK_USER], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == ["main matmul_prepacked", "main matmul1_prepacked"]


def test_records_use_the_authors_names(make_job, packed_matmul, tmp_path):
    metaschedule_database.write(make_job(SPEC, packed_matmul), tmp_path)
    record = ms.database.JSONDatabase(work_dir=str(tmp_path)).get_all_tuning_records()[0]
    assert 'name="matmul"' in str(record.trace)
    assert 'name="b_global"' in str(record.trace)
    assert float(record.run_secs[0]) == 1e-3


def test_a_point_that_needs_nothing_of_ours_is_chosen_and_the_rest_is_explained(store_trial):
    rewritten = store_trial(SPEC, seconds=1e-4, variant="winograd")
    trial, (note,) = choose(rewritten)
    assert trial is None
    assert "Left out, because its schedules need the rewrite winograd" in note

    uneven = store_trial(SPEC, vectors_of(12), seconds=2e-4)
    trial, notes = choose(rewritten)
    assert trial.id == uneven.id
    assert "slower in stock TVM" in notes[-1]

    even = store_trial(SPEC, vectors_of(8), seconds=3e-4)
    trial, (note,) = choose(rewritten)
    assert trial.id == even.id
    assert "needs the rewrite winograd" in note
    assert "3.00 times" in note


def test_an_accelerator_is_refused(make_job, tmp_path):
    job = make_job("add:m=4,n=4", lambda sch: None, target="gemmini")
    with pytest.raises(tuner.InputError, match="for CPU targets"):
        metaschedule_database.write(job, tmp_path)
