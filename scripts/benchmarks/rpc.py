"""Trials a second through `tuner serve` on loopback, against those on the local device."""

import argparse
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import tuner
from benchmarks.interleaved import print_table
from benchmarks.suites import CORE
from benchmarks.tuning import COMMAND, run

WORKLOADS = ("conv 3x3, 512 to 512, 7x7", "conv 3x3, 64 to 64, 56x56", "matmul 127x509x251")


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark rpc", description=__doc__)
    parser.add_argument("--time", default="20s", help="of each run (default %(default)s)")
    parser.add_argument("--repeats", type=int, default=1, help="pairs of runs for each workload")
    options = parser.parse_args(argv)
    rows = []
    command = [*COMMAND, "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            devices = "local", server.stdout.readline().split()[-1]
            for label in WORKLOADS:
                pairs = [
                    [_rate(CORE[label], device, options.time, seed) for device in devices]
                    for seed in range(options.repeats)
                ]
                local, remote = map(statistics.median, zip(*pairs, strict=True))
                rows.append([label, f"{local:.1f}", f"{remote:.1f}", f"{remote / local:.0%}"])
        finally:
            server.terminate()
    print_table(["Workload", "Local trials a second", "Over RPC", "Share"], rows)


def _rate(spec: str, device: str, duration: str, seed: int) -> float:
    """Valid trials over the whole command's time."""
    with tempfile.TemporaryDirectory() as folder:
        db, start = Path(folder) / "tuner.db", time.monotonic()
        run("tune", spec, "--device", device, "--time", duration, f"--seed={seed}", f"--db={db}")
        seconds = time.monotonic() - start
        with tuner.open_database(db) as database:
            return sum(trial.status == "ok" for trial in database.trials()) / seconds
