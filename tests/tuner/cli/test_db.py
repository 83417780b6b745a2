import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from rich.cells import cell_len
from typer.testing import CliRunner

from db import DatabaseError, open_store
from db.records import Scope, SourceRecord, TrialRecord, WorkloadRecord
from tuner.cli.db import app
from tuner.display import tables
from tuner.workloads.source import identify

SPEC = "conv2d:c=512,h=7,w=7,k=512,r=3,pad=1,bias=1,relu=1"
HOSTILE = "=1+1 [bold]x[/nothing] \x1b]0;title\x07\x9b2J\r\u202e"
HOSTILE_SHOWN = "=1+1 [bold]x[/nothing] \\"
PARAMS = {"tile_k": 64, "tile_w": 7, "unroll": True, "order": "khw", "pack_weights": True}


@pytest.fixture(autouse=True)
def results(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_DB", str(tmp_path / "results.db"))
    conv = WorkloadRecord("conv", SPEC, 231_211_008, "conv", ())
    odd = WorkloadRecord("odd", HOSTILE, 0, "odd", ())
    cpu = {"target": "x86_64 znver3", "device": "box", "threads": 2}
    simulator = Scope("conv", "gemmini 1a2b3c4d", "simulator 1", 1)
    with open_store(None, create=True) as store:
        key = identify(SPEC, {}).key
        store.add_source(SourceRecord(key, SPEC, ((conv, 1),)))
        store.add_source(SourceRecord("odd", HOSTILE, ((odd, 1),)))
        run = store.start_run(sources=[key, "odd"], search="guided", seed=0, versions={}, **cpu)
        for scope, record in [
            (Scope("conv", **cpu), TrialRecord("baseline", "1", {}, "ok", True, timings=(0.1,))),
            (Scope("conv", **cpu), TrialRecord("conv", "1", PARAMS, "ok", True, timings=(2e-3,))),
            (simulator, TrialRecord("dma", "1", {}, "ok", True, unit="cycles", timings=(512_000,))),
            (
                Scope("odd", HOSTILE, HOSTILE, 1),
                TrialRecord(HOSTILE, "1", {HOSTILE: HOSTILE}, "crash", False, error=HOSTILE),
            ),
        ]:
            store.add_trial(run, scope, record)
        store.finish_run(run, "done")


def invoke(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False, color=True)
    assert result.exit_code == 0, result.output
    return result


def output(*arguments):
    return invoke(*arguments).stdout


class Terminal(io.StringIO):
    def isatty(self):
        return True


def on_terminal(monkeypatch, width, *arguments):
    with monkeypatch.context() as patch:
        patch.setenv("COLUMNS", str(width))
        patch.setattr(sys, "stdout", terminal := Terminal())
        app(arguments, standalone_mode=False)
    return terminal.getvalue().replace("\x1b[1m", "").replace("\x1b[0m", "").splitlines()


def test_the_best_table_keeps_devices_apart_and_gives_units():
    lines = [" ".join(line.split()) for line in output("best").splitlines()]
    assert lines == [
        "gemmini 1a2b3c4d on simulator 1, 1 thread",
        "workload simulated cycles space",
        f"{SPEC} 512,000 dma",
        "",
        "x86_64 znver3 on box, 2 threads",
        "workload time GFLOP/s speed-up space params",
        f"{SPEC} 2.00 ms 116 50.0x conv tile_k=64 tile_w=7 unroll=true order=khw pack_weights=true",
    ]


@pytest.mark.parametrize("width", [80, 120])
def test_tables_fit_a_terminal_and_keep_their_figures(monkeypatch, width):
    for command in ("best", "trials", "runs", "failures"):
        lines = on_terminal(monkeypatch, width, command, SPEC)
        assert all(cell_len(line) <= width for line in lines)
        if command in ("best", "trials"):
            assert any("2.00 ms" in line and "50.0x" in line for line in lines)


def test_json_is_a_list_of_rows():
    [row] = json.loads(output("best", SPEC, "--threads", "2", "--format", "json"))
    assert (row["workload"], row["params"], row["status"]) == (SPEC, PARAMS, "ok")
    assert (row["seconds"], row["cycles"], row["created_at"][-6:]) == (2e-3, None, "+00:00")
    [run] = json.loads(output("runs", "--format", "JSON"))
    assert (run["status"], run["trials"], run["failures"]) == ("done", 4, 1)
    assert json.loads(output("failures", "--format", "json"))[0]["error"] == HOSTILE
    query = "SELECT 1 AS a, 2 AS a, x'00ff' AS b, 1e999 AS c"
    assert json.loads(output("sql", query, "--format", "json")) == [
        {"a": 1, "a_": 2, "b": "00ff", "c": None}
    ]


def test_no_match_is_an_empty_result():
    result = invoke("best", "matmul:m=1,n=1,k=1")
    assert (result.stdout, "no winners that match" in result.stderr) == ("", True)
    assert json.loads(output("trials", "--device", "pi", "--format", "json")) == []
    assert output("failures", SPEC, "--format", "csv").startswith("trial_id,workload,")


def test_csv_text_cannot_become_a_formula():
    [row] = csv.DictReader(io.StringIO(output("failures", "--format", "csv")))
    assert row["error"].startswith("'=1+1")
    assert json.loads(row["params"]) == {HOSTILE: HOSTILE}
    query = """SELECT '+a' AS "=b", '-a', ' @a', char(9) || '=a', char(10) || '=a', -1.5, 'a,"b'"""
    header, cells = csv.reader(io.StringIO(output("sql", query, "--format", "csv")))
    assert header[0] == "'=b"
    assert cells == ["'+a", "'-a", "' @a", "'\\t=a", "'\n=a", "-1.5", 'a,"b']


@pytest.mark.parametrize("style", ["table", "json", "csv"])
def test_stored_text_cannot_control_the_terminal(style):
    for command in (["trials"], ["failures"], ["runs"], ["sql", "SELECT * FROM trial_log"]):
        printed = invoke(*command, "--format", style).stdout_bytes.decode()
        assert printed.replace("\n", "").isprintable()
        assert HOSTILE_SHOWN in printed


@pytest.mark.parametrize("write", [tables.write_csv, tables.write_json, tables.write_table])
def test_rows_are_written_as_they_are_read(write):
    out, lag = io.StringIO(), []

    def rows():
        for n in range(5000):
            if n % 100 == 0:
                lag.append(n - out.getvalue().count("\n"))
            yield (n,)

    shape = tables.TableLayout([tables.Column("n", str)]) if write is tables.write_table else ["n"]
    assert write(out, shape, rows()) == 5000
    assert max(lag) <= 1000


def test_merge_reports_what_was_new(tmp_path):
    origin, copy = str(tmp_path / "results.db"), tmp_path / "copy.db"
    with pytest.raises(DatabaseError, match="no database at"):
        output("merge", str(tmp_path / "typo.db"), "--db", str(copy))
    assert not copy.exists()
    assert "trials: 4" in output("merge", origin, "--db", str(copy))
    assert "trials: 0" in output("merge", origin, "--db", str(copy))
    assert output("trials", "--db", str(copy)) == output("trials")


def test_a_listing_loads_no_heavy_library():
    script = """
import sys
from tuner.cli.db import app
assert "sqlalchemy" not in sys.modules
app(sys.argv[1:], standalone_mode=False)
loaded = {"tvm", "tvm_ffi", "optuna", "xgboost", "alembic", "psycopg"} & set(sys.modules)
assert not loaded, loaded
"""
    arguments = ["trials", SPEC, "--target", "x86_64 znver3", "--device", "box"]
    printed = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    assert "2.00 ms" in printed


def test_output_to_a_full_disk_is_one_line():
    command = [sys.executable, "-c", "from tuner.cli.main import main; main()"]
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [*command, "db", "trials", "--format", "csv"],
            stdout=full,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert done.returncode == 2
    assert done.stderr.startswith("tuner: No space left") and done.stderr.count("\n") == 1
