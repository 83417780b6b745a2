"""Our parts inside stock tune_tir, tune_relax and MetaScheduleApplyDatabase."""

import platform
import shutil
from pathlib import Path

import pytest
import tvm
from tvm.s_tir import meta_schedule as ms

import tuner
from tuner import metaschedule as ours
from tuner.schedules.stock.conversion import packs_weights

PARTS = {
    "database": ours.Database,
    "space": lambda: ours.SpaceGenerator(points=3),
    "strategy": ours.SearchStrategy,
    "builder": ours.Builder,
    "runner": ours.Runner,
}
QUICK = {"cost_model": "random", "seed": 1234567, "work_dir": "work"}


@pytest.fixture
def stock(stock_builder, stock_runner):
    strategy = ms.search_strategy.EvolutionarySearch(
        population_size=8, init_min_unmeasured=2, genetic_num_iters=1
    )
    return QUICK | {"builder": stock_builder, "runner": stock_runner, "strategy": strategy}


@pytest.fixture(scope="module")
def measuring():
    builder, runner = ours.Builder(), ours.Runner()
    yield QUICK | {"builder": builder, "runner": runner}
    builder.close()
    runner.close()


def stored_trials():
    with tuner.open_database() as database:
        return list(database.trials())


@pytest.mark.parametrize("part", ["database", "space", "strategy"])
def test_a_part_works_alone_in_tune_tir(part, stock, target, matmul, assert_multiplies):
    func = matmul()
    database = ms.tune_tir(func, target, max_trials_global=2, **stock | {part: PARTS[part]()})
    seconds = [float(record.run_secs[0]) for record in database.get_all_tuning_records()]
    assert len(seconds) == 2
    assert max(seconds) < 1
    assert_multiplies(ms.tir_integration.compile_tir(database, func, target))


@pytest.mark.parametrize("part", PARTS)
def test_a_part_works_alone_in_tune_relax(part, stock, target, dense_layer):
    options = stock | {part: PARTS[part]()}
    database = ms.relax_integration.tune_relax(
        dense_layer.module, {}, target, max_trials_global=1, **options
    )
    assert dense_layer.apply(database)


def test_all_parts_together_store_checked_trials_and_continue(measuring, target, matmul):
    def run():
        parts = {part: PARTS[part]() for part in ("database", "space", "strategy")}
        ms.tune_tir(
            matmul(), target, max_trials_global=4, num_trials_per_iter=2, **measuring | parts
        )
        parts["database"].close()
        return parts["database"]

    run()
    database = run()
    trials = stored_trials()
    assert [(each.status, each.checked) for each in trials] == [("ok", True)] * 8
    assert packs_weights(ms.tir_integration.compile_tir(database, matmul(), target).mod["main"])
    assert tuner.export(matmul(), "kernel.json", threads=1).tasks[0].trial.record.space == "stock"
    with tuner.open_database() as stored:
        assert [run.status for run in stored.runs()] == ["done", "done"]


def test_a_task_that_our_spaces_do_not_suit_gets_stock_sketches(target, matmul):
    def sketches(func):
        context = ms.TuneContext(func, target=target, space_generator=ours.SpaceGenerator(points=2))
        return [bool(each.trace.decisions) for each in context.generate_design_space()]

    assert sketches(matmul()) == [False, False]
    assert all(sketches(matmul(17, 33, 65)))


def test_the_strategy_stops_when_a_space_is_used_up(measuring, target, matmul):
    def two_splits(sch):
        *_, column = sch.get_loops(sch.get_sblock("relu"))
        sch.split(column, [None, sch.sample_categorical([2, 4], [0.5, 0.5])])

    parts = {"space": two_splits, "strategy": ours.SearchStrategy("tpe")}
    assert len(ms.tune_tir(matmul(), target, max_trials_global=50, **measuring | parts)) == 2


def right_and_wrong(sch):
    """The second schedule keeps its sums in int8."""
    wrong = sch.copy()
    wrong.unsafe_set_dtype(wrong.get_sblock("product"), 0, "int8")
    return [sch, wrong]


@pytest.mark.parametrize("part", ["builder", "runner"])
def test_a_part_alone_in_tune_tir_refuses_a_wrong_result(
    part, stock, target, matmul, assert_multiplies
):
    func = matmul(packed=False)
    options = stock | {
        part: PARTS[part](),
        "space": right_and_wrong,
        "strategy": ours.SearchStrategy(),
    }
    database = ms.tune_tir(func, target, max_trials_global=2, database=ours.Database(), **options)
    found = {each.status: each for each in stored_trials()}
    assert set(found) == {"ok", "wrong"}
    assert found["wrong"].error
    assert len(database.get_all_tuning_records()) == 1
    assert_multiplies(ms.tir_integration.compile_tir(database, func, target))


def test_the_builder_and_runner_work_outside_a_run(measuring, target, matmul):
    module = tvm.IRModule({"main": matmul()})
    (built,) = measuring["builder"].build([ms.builder.BuilderInput(module, target)])
    (future,) = measuring["runner"].run([ms.runner.RunnerInput(built.artifact_path, "cpu", [])])
    assert 0 < float(future.result().run_secs[0]) < 1
    assert tvm.runtime.load_module(built.artifact_path).implements_function("main")
    shutil.rmtree(Path(built.artifact_path).parent)
    with pytest.raises(tuner.InputError, match="nothing says what"):
        measuring["runner"].run([ms.runner.RunnerInput("other.tar", "cpu", [])])


def test_a_target_that_cannot_run_here_is_only_built(measuring, matmul):
    other = "riscv64" if platform.machine() == "aarch64" else "aarch64"
    target = tvm.target.Target({"kind": "llvm", "mtriple": f"{other}-linux-gnu"})
    given = ms.builder.BuilderInput(tvm.IRModule({"main": matmul()}), target)
    (built,) = measuring["builder"].build([given])
    assert built.error_msg is None
    with pytest.raises(tuner.InputError, match="cannot run"):
        measuring["runner"].run([ms.runner.RunnerInput(built.artifact_path, "cpu", [])])
    shutil.rmtree(Path(built.artifact_path).parent)
