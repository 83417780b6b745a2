"""The commands with a remote device, from a signal in mid-run to an export."""

import signal
import subprocess
import sys

import psutil

import tuner

COMMAND = [sys.executable, "-c", "from tuner.cli.main import main; main()"]
SPEC = "matmul:m=17,n=33,k=65"


def test_a_terminated_run_leaves_only_its_results(minimal, tmp_path, until):
    db = tmp_path / "tuner.db"
    words = ["tune", SPEC, "--device", minimal.url, "--time", "20m", "--db", str(db)]
    with subprocess.Popen(COMMAND + words, stderr=subprocess.PIPE, text=True) as run:
        try:
            assert any("trial" in line for line in run.stderr)
            family = psutil.Process(run.pid).children(recursive=True)
            run.send_signal(signal.SIGTERM)
            assert "Traceback" not in run.communicate(timeout=120)[1]
        finally:
            run.kill()
    assert run.returncode == 130
    until(lambda: not any(member.is_running() for member in family))
    until(lambda: len(minimal.family()) == 1)
    exported = tuner.export(SPEC, tmp_path / "kernel.so", device=minimal.url, db=db)
    with tuner.open_database(db) as database:
        (best,) = database.best(SPEC, device=exported.device)
    assert best.status == "ok"
