"""Out to a stock database and back in, through the command line."""

import json

import pytest
import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from search_spaces.traces import dump_trace
from tuner.cli.main import _run
from tuner.schedules.stock.conversion import stock_schedule
from tuner.workloads.loading import load_workload

SPEC = "matmul:m=12,n=32,k=8"


@pytest.fixture
def run(capsys):
    def output_of(words):
        status, printed = _run(words.split()), capsys.readouterr()
        assert status == 0, printed.err
        return printed.out

    return output_of


def test_an_export_is_imported_and_measured_again(run, tmp_path, monkeypatch):
    def rows(listing):
        return json.loads(run(f"db {listing} --db theirs.db --format json"))

    monkeypatch.chdir(tmp_path)
    run(f"tune {SPEC} --trials 2 --threads 1 --db ours.db")
    export = f"export {SPEC} --format metaschedule -o work --threads 1 --db ours.db"
    assert "checked against the reference" in run(export)

    run("db import work --db theirs.db")
    imported = rows("trials")
    assert imported
    assert {(row["space"], bool(row["checked"])) for row in imported} == {("imported", False)}
    assert rows("best") == []

    run(f"tune {SPEC} --trials 1 --threads 1 --db theirs.db")
    again = [row for row in rows("trials") if row["space"] == "imported" and row["checked"]]
    assert again
    assert {row["status"] for row in again} == {"ok"}


def test_stock_tvm_finds_a_winner_that_has_no_steps(tmp_path):
    task = load_workload(SPEC, {}).tasks[0].task
    module, target = tvm.IRModule({"main": task.original}), tvm.target.Target("llvm")
    untuned = stock_schedule(task, dump_trace(s_tir.Schedule(module).trace), module)
    database = ms.database.JSONDatabase(work_dir=str(tmp_path))
    workload = database.commit_workload(module)
    database.commit_tuning_record(ms.database.TuningRecord(untuned.trace, workload, [1.0], target))
    assert database.query_schedule(module, target, "main") is not None
