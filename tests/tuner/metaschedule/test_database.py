import pytest
import tvm
import tvm_ffi
from tvm import s_tir, te
from tvm.s_tir import meta_schedule as ms

import tuner
from search_spaces import ir
from tuner.measure.tvm_targets import cpu_target
from tuner.metaschedule import Database

compile_tir = ms.tir_integration.compile_tir


def commit(database, func, target, seconds, factor=4):
    """The trace asks by name for blocks that TVM names after a buffer and after a block."""
    module = tvm.IRModule({"main": func})
    sch = s_tir.Schedule(module)
    product = sch.get_sblock("product")
    sch.cache_read(product, 0, "global")
    sch.decompose_reduction(product, sch.get_loops(product)[-1])
    for name in ("a_global", "product_update"):
        sch.split(sch.get_loops(sch.get_sblock(name))[-1], [None, factor])
    workload = database.commit_workload(module)
    database.commit_tuning_record(ms.database.TuningRecord(sch.trace, workload, seconds, target))
    return sch


def test_a_record_applies_to_an_equal_function_with_other_names(matmul, target, assert_multiplies):
    stored = commit(Database(), matmul(), target, [1e-3])
    found = compile_tir(Database(), matmul(names=("product", "relu", "a", "b")), target)
    assert tvm_ffi.structural_equal(found.mod, stored.mod)
    assert '"product_global"' in found.mod.script()
    assert_multiplies(found)


def test_blocks_that_share_a_name_are_no_obstacle(matmul, target):
    stored = commit(Database(), matmul(), target, [1e-3])
    rename = (s_tir.SBlock, lambda block: ir.replace_block(block, name_hint="same"))
    func = matmul()
    func = func.with_body(tvm_ffi.structural_map(func.body, rename))
    database = Database()
    found = compile_tir(database, func, target)
    assert not database.report.misses
    assert tvm_ffi.structural_equal(found.mod, stored.mod)


def test_a_result_is_served_only_for_its_target_device_and_threads(matmul, target):
    commit(Database(device="board"), matmul(), target, [1e-3])
    others = [cpu_target("host", 2).tvm_target, cpu_target("cortex-a76", 1).tvm_target]
    for device, asked in [(None, target), *(("board", other) for other in others)]:
        database = Database(device=device, target=asked)
        assert compile_tir(database, matmul(), asked) is None
        assert "it was tuned for" in database.report.misses[0].miss
        assert not database.get_top_k(ms.database.Workload(tvm.IRModule({"main": matmul()})), 1)
    database = Database(device="board")
    assert compile_tir(database, matmul(), target) is not None
    assert "unchecked" in str(database.report)


def test_records_are_ranked_and_kept_once_and_failures_are_not_served(matmul, target):
    database = Database(target=target)
    module = tvm.IRModule({"main": matmul()})
    assert not database.has_workload(module)
    for seconds, factor in [([3e-3], 2), ([1e10], 3), ([1e-3], 4), ([1e-3], 4), ([2e-3], 8)]:
        commit(database, matmul(), target, seconds, factor)
    assert database.has_workload(module)
    assert len(database) == 4
    records = database.get_top_k(database.commit_workload(module), 10)
    assert [float(record.run_secs[0]) for record in records] == [1e-3, 2e-3, 3e-3]


def test_a_checked_result_beats_a_faster_unchecked_one(dense_layer, target, matmul):
    tuner.tune(dense_layer.module, matmul(), trials=3, threads=1, seed=1)
    database = Database()
    commit(database, matmul(), target, [1e-12])
    assert dense_layer.apply(database)
    assert compile_tir(database, matmul(), target) is not None
    assert [hit.trial.record.space for hit in database.report.hits] == ["contraction"] * 2


def test_what_cannot_be_a_task_is_a_reported_miss(target):
    x = te.placeholder((te.var("n"),), name="x")
    func = te.create_prim_func([x, te.compute(x.shape, lambda i: x[i] + 1)])
    database = Database()
    assert compile_tir(database, func, target) is None
    assert len(database.report.misses) == 1
    with pytest.raises(tuner.InputError, match="only llvm"):
        Database(target=tvm.target.Target("c"))
