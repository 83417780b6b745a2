"""The command as users run it, in processes of its own."""

import json
import os
import pty
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import psutil
import pytest

import tuner
from tuner.cli.main import _run

TUNER = str(Path(sysconfig.get_path("scripts")) / "tuner")
MATMUL = "matmul:m=24,n=32,k=16"
TUNE = [TUNER, "tune", MATMUL, "--threads", "1"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TUNER_DB", raising=False)


def stored():
    try:
        with tuner.open_database() as database:
            return database.trials()
    except tuner.DatabaseError:
        return []


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_results_go_to_stdout_and_progress_to_stderr_whatever_files_are_near():
    for name in ("db.py", "tuner.py", "search_spaces.py"):
        Path(name).write_text("raise SystemExit('imported by mistake')")
    done = subprocess.run([*TUNE, "--trials", "2", "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(done.stdout)
    assert (row["workload"], row["trials"], row["threads"]) == ("matmul 24x32x16", 2, 1)
    assert "matmul 24x32x16: 1 trial, best" in done.stderr and "\x1b" not in done.stderr


def test_a_terminal_gets_a_live_table():
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "LINES": "30"}
    arguments = [*TUNE, "--trials", "3", "--time", "9m"]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
            while True:
                shown += terminal.read(4096)
    for text in ("trials", "failed", "GFLOP/s", "speed-up", "s left", "\x1b[2K"):
        assert text.encode() in shown


def test_a_stopped_run_leaves_no_process_and_the_same_command_goes_on():
    arguments = [*TUNE, "--trials", "26"]
    for number, status in ((signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)):
        before = len(stored())
        with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as command:
            wait_until(lambda before=before: len(stored()) > before)
            family = psutil.Process(command.pid).children(recursive=True)
            command.send_signal(number)
            assert "Traceback" not in command.stderr.read()
        assert command.returncode == status
        wait_until(lambda family=family: all(map(is_gone, family)))
    both = [subprocess.Popen(arguments, stderr=subprocess.DEVNULL) for _ in range(2)]
    assert [command.wait() for command in both] == [0, 0]
    points = [str(trial.params) for trial in stored()]
    assert len(set(points)) == len(points) >= 26
    with tuner.open_database() as database:
        endings = sorted(run.status for run in database.runs())
    assert endings == ["done", "done", "interrupted", "interrupted", "lost"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["matmull:m=1,n=1,k=1"], "matmul"),
        (["matmul:m=0,n=1,k=1"], "m=0"),
        (["conv2d:c=1,h=2,w=2,k=1,r=3"], "window"),
        (["matmul:m=900000,n=900000,k=900000"], "memory"),
        (["missing.onnx"], "cannot read missing.onnx"),
        ([MATMUL, "--time", "3x"], "write 90s"),
        ([MATMUL, "--trials", "0"], "from 1"),
        ([MATMUL, "--trials", "many"], "--trials"),
        ([MATMUL, "--threads", "0"], "1 or more"),
        ([MATMUL, "--seed", "-1"], "from 0"),
        ([MATMUL, "--target", "znver33"], "did you mean znver3"),
        ([MATMUL, "--target", "~missing.toml"], "~missing.toml"),
        ([MATMUL, "--device", "gpu"], "give local"),
        ([MATMUL, "--search", "best"], "guided, tpe, random"),
        ([MATMUL, "--space", "fast"], "FILE.py:NAME"),
        ([MATMUL, "--dim", "batch"], "--dim batch=1"),
        ([MATMUL, "--tirals", "3"], "--trials"),
        ([], "Missing argument"),
    ],
)
def test_bad_input_gets_one_line_and_makes_no_database(arguments, message, capsys):
    assert _run(["tune", *arguments]) == 2
    captured = capsys.readouterr()
    (line,) = captured.err.splitlines()
    assert message in line and not captured.out
    assert not list(Path().iterdir())


def test_a_task_without_a_schedule_exits_1(capsys):
    assert _run(["tune", "add:m=8,n=8", "--space", "contraction", "--threads", "1"]) == 1
    assert "add 8x8: contraction does not apply: no block is a sum" in capsys.readouterr().err


def test_an_accelerator_gets_a_table_of_what_runs_where(capsys):
    workloads = ["matmul:m=16,n=16,k=16,dtype=int8", "matmul:m=4,n=4,k=4"]
    assert _run(["tune", *workloads, "--target", "gemmini", "--trials", "2"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert {row[1]: row[-1] for row in rows} == {"16x16x16": "accelerator", "4x4x4": "host"}


def test_explain_shows_what_applies_and_why_the_rest_does_not(capsys):
    assert _run(["explain", f"{MATMUL},dtype=int8", "--target", "cascadelake"]) == 0
    text = capsys.readouterr().out
    assert "32 registers of 512 bits" in text
    assert "tensorized with llvm.x86.avx512.vpdpbusd.512" in text
    assert "not winograd: it is not a float32 convolution" in text


@pytest.mark.parametrize("arguments", [["--help"], ["tune", "--help"], ["tune", "matmul:m=1"]])
def test_help_and_typing_errors_need_no_heavy_import(arguments):
    code = (
        "import sys; from tuner.cli.main import _run; _run(sys.argv[1:]);"
        "print({'tvm', 'optuna', 'xgboost'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert done.stdout.endswith("set()\n")


def test_a_script_whose_neighbour_hides_our_package_is_told_so():
    Path("db.py").write_text("raise SystemExit('imported by mistake')")
    code = "import tuner; tuner.open_database"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "db.py hides schedule-tuner's package `db`; rename that file" in done.stderr


def test_an_interrupted_command_that_stores_no_trials_promises_none(capsys):
    Path("slow.py").write_text("raise KeyboardInterrupt")
    assert _run(["explain", "slow.py"]) == 130
    assert capsys.readouterr().err.strip() == "Interrupted."
