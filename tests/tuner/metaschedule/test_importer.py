import base64
import json
from pathlib import Path

import pytest
import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms
from typer.testing import CliRunner

import tuner
from db import open_store
from db.records import Scope
from tuner.cli.db import app
from tuner.measure.measurer import open_measurer
from tuner.metaschedule import import_database
from tuner.metaschedule.importer import RECORDS, WORKLOADS
from tuner.tuning.rechecking import recheck_best
from tuner.workloads.loading import load_workload


def split(factor):
    return lambda sch: sch.split(sch.get_loops(sch.get_sblock("product"))[1], [None, factor])


def pack(sch):
    product = sch.get_sblock("product")
    sch.cache_read(product, 1, "global")
    sch.transform_layout(product, ("read", 1), lambda k, j: (j // 8, k, j % 8))


def sum_in_int8(sch):
    sch.unsafe_set_dtype(sch.get_sblock("product"), 0, "int8")


@pytest.fixture
def write(matmul, target):
    def stock_database(*records, target=target):
        Path("work").mkdir(exist_ok=True)
        database = ms.database.JSONDatabase(work_dir="work")
        workload = database.commit_workload(tvm.IRModule({"main": matmul()}))
        for schedule, seconds in records:
            sch = s_tir.Schedule(workload.mod)
            schedule(sch)
            record = ms.database.TuningRecord(sch.trace, workload, [seconds], target)
            database.commit_tuning_record(record)

    return stock_database


def append(name, text):
    with Path("work", name).open("a") as file:
        file.write(text)


def stored_trials():
    with tuner.open_database() as database:
        return list(database.trials())


def test_the_command_imports_once_and_reports_cut_lines(write):
    write((pack, 1e-3), (split(4), 1e10), (split(8), 2e-3))
    records = Path("work", RECORDS)
    records.write_bytes(b"\xef\xbb\xbf" + records.read_bytes().replace(b"\n", b"\r\n")[:-40])

    first, second = (CliRunner().invoke(app, ["import", "work"]) for _ in range(2))

    assert "New trials: 2, of which 1 failed" in first.stdout
    assert f"{RECORDS}, line 3: the line is cut" in first.stderr
    assert "New trials: 0" in second.stdout
    found = [(each.status, each.checked, each.seconds) for each in stored_trials()]
    assert sorted(found) == [("ok", False, 1e-3), ("run_error", False, None)]
    with tuner.open_database() as database:
        assert not list(database.best())
        assert len(list(database.runs())) == 1


def test_damaged_and_dangerous_records_are_skipped(write):
    def holds_code(sch):
        sch.annotate(sch.get_loops(sch.get_sblock("relu"))[0], "pragma_import_llvm", "x.ll")

    write((split(4), 1e-3), (holds_code, 1e-3))
    write((split(2), 1e-3), target=tvm.target.Target("c"))
    good = Path("work", RECORDS).read_text().splitlines()[0]
    zero_factor, no_block = good.replace('"None",4', '"None",0'), good.replace("product", "other")
    append(RECORDS, "\n".join([zero_factor, no_block, "[1" + good[2:], "{}", good]))
    append(WORKLOADS, '["12", "AAAA')

    result = import_database("work")

    assert (result.added, result.known) == (1, 1)
    reasons = {(each.file, each.line): each.reason for each in result.skipped}
    assert list(reasons) == [(WORKLOADS, 2), *((RECORDS, line) for line in range(2, 8))]
    assert "source code" in reasons[RECORDS, 2]
    assert "only llvm" in reasons[RECORDS, 3]


def test_a_database_of_another_tvm_is_named_and_nothing_is_created(write):
    write((pack, 1e-3))
    hashed, encoded = json.loads(Path("work", WORKLOADS).read_text())
    text = base64.b64decode(encoded).replace(tvm.__version__.encode(), b"0.26.0")
    text = text.replace(b"TensorLoad", b"BufferLoad")
    Path("work", WORKLOADS).write_text(json.dumps([hashed, base64.b64encode(text).decode()]))
    with pytest.raises(tuner.InputError, match=r"TVM 0\.26\.0 wrote it, and TVM .* cannot load it"):
        import_database("work")
    assert not Path("tuner.db").exists()


@pytest.mark.parametrize(("path", "text"), [("nowhere", "no folder"), (".", f"has no {WORKLOADS}")])
def test_a_wrong_folder_is_refused(path, text):
    with pytest.raises(tuner.InputError, match=text):
        import_database(path)


def test_a_url_is_refused_without_being_quoted():
    with pytest.raises(tuner.InputError, match="tuner db merge") as raised:
        import_database("postgresql://me:secret@127.0.0.1/tuner")
    assert "secret" not in str(raised.value)


def test_imported_trials_win_only_once_they_are_measured_again(write, matmul):
    write((sum_in_int8, 1e-9), (pack, 1e-3))
    write((split(4), 1e-3), target=tvm.target.Target({"kind": "llvm", "num-cores": 64}))
    import_database("work")
    with pytest.raises(tuner.ScheduleError, match="no tuned schedule"):
        tuner.export(matmul(), "kernel.json", threads=1)

    (distinct,) = load_workload(matmul(), {}).tasks
    measurer = open_measurer(target=None, devices=[], threads=1, seed=1)
    where = {"target": measurer.target.key, "device": measurer.device_name, "threads": 1}
    scope = Scope(distinct.record.workload_id, **where)
    with measurer, open_store(None, create=False) as store:
        run = store.start_run(sources=[], search="guided", seed=1, versions={}, **where)
        added = recheck_best(store, run, measurer, distinct.task, scope)
        assert sorted(trial.record.status for trial in added) == ["ok", "ok", "wrong"]
        assert [trial.cost for trial in store.unchecked(scope, 9)] == [1e-3]
        assert recheck_best(store, run, measurer, distinct.task, scope) == []
    assert tuner.export(matmul(), "kernel.json", threads=1).tasks[0].trial.record.checked
