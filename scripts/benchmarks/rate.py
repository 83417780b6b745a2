"""How soon the first trial is measured, how many follow each second, and how memory grows."""

import argparse
import contextlib
import subprocess
import tempfile
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import psutil

import tuner
from benchmarks.interleaved import print_table
from benchmarks.suites import CORE
from benchmarks.tuning import COMMAND, run

SMALL_WORKLOAD = "matmul:m=48,n=96,k=64"


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark rate", description=__doc__)
    parser.add_argument("--time", default="30s", help="to tune each 3x3 convolution")
    parser.add_argument("--trials", type=int, default=2000, help="for the memory; 0 leaves it out")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as name:
        convs = {label: spec for label, spec in CORE.items() if label.startswith("conv 3x3")}
        rows = [
            [label, *_rate(spec, options.time, Path(name) / f"{number}.db")]
            for number, (label, spec) in enumerate(convs.items())
        ]
        print_table(["Workload", "First trial after", "Trials a second, whole command"], rows)
        if options.trials:
            rows = _memory(options.trials, Path(name) / "memory.db")
            print_table(["Trials", "Peak memory of all processes (PSS)"], rows)


def _rate(spec: str, duration: str, db: Path) -> list[str]:
    start = datetime.now(UTC)
    run("tune", spec, "--time", duration, "--db", str(db))
    seconds = (datetime.now(UTC) - start).total_seconds()
    with tuner.open_database(db) as database:
        measured = [trial.created_at for trial in database.trials() if trial.status == "ok"]
    return [f"{(min(measured) - start).total_seconds():.1f} s", f"{len(measured) / seconds:.1f}"]


def _memory(trials: int, db: Path) -> list[list[str]]:
    """The peak within each quarter of one run."""
    peaks = [0] * 4
    arguments = ["tune", SMALL_WORKLOAD, "--trials", str(trials), "--db", str(db)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*COMMAND, *arguments], **quiet) as command:
        root = psutil.Process(command.pid)
        while command.poll() is None:
            time.sleep(2)
            with contextlib.suppress(psutil.Error, tuner.DatabaseError):
                family = [root, *root.children(recursive=True)]
                total = sum(process.memory_full_info().pss for process in family)
                with tuner.open_database(db) as database:
                    done = sum(each.trials for each in database.runs())
                quarter = min(done * 4 // trials, 3)
                peaks[quarter] = max(peaks[quarter], total)
    if command.returncode:
        raise SystemExit(f"tuner {' '.join(arguments)} failed")
    return [
        [f"{i * trials // 4:,} to {(i + 1) * trials // 4:,}", f"{peak / 2**20:,.0f} MiB"]
        for i, peak in enumerate(peaks)
    ]
