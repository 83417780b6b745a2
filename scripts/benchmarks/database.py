"""How the cost of using a database grows with the number of trials that it holds.

Both databases hold one really tuned matmul and the same number of made-up tasks, which differ
only in how many trials each has. Commands are timed whole, in fresh processes, interleaved.
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from sqlalchemy import Connection, insert

from db import open_store, schema
from db.claims import ClaimedPoint
from db.records import Scope, SourceRecord, WorkloadRecord
from db.sources import lock_scope

TASKS = [WorkloadRecord(f"task{n}", f"task {n}", 10**8, "made up", (n,)) for n in range(100)]
SOURCE = SourceRecord("made up", "made up", tuple((task, 1) for task in TASKS))
HARDWARE: dict[str, Any] = {"target": "made up", "device": "made up", "threads": 1}
RUN: dict[str, Any] = {**HARDWARE, "sources": [SOURCE.key], "search": "guided", "seed": 0}
TUNE = ("tune", "matmul:m=64,n=64,k=64", "--trials", "8", "--threads", "1")
# Of each made-up task's trials, this many are of the space's current version.
CURRENT_TRIALS = 100
# The peak is read in the child: the one that wait4 reports includes the parent's.
COMMAND_WITH_PEAK_MEMORY = """
import atexit, re, sys
peak = lambda: re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
atexit.register(lambda: print(peak(), file=sys.stderr))
from tuner.cli.main import main
sys.exit(main())
"""


def fill(location: str, trials: int) -> None:
    """Written in bulk, because a commit for each of a million trials takes half an hour."""
    with open_store(location, create=True) as store:
        store.add_source(SOURCE)
        for task in TASKS:
            run, scope = store.start_run(**RUN, versions={}), Scope(task.workload_id, **HARDWARE)
            store.backend.write(partial(add_trials, run, scope, trials // len(TASKS)))
            leaders = store.fastest(scope, 4)
            timings = {leader.id: leader.record.timings for leader in leaders}
            store.add_comparison(run, scope, timings, leaders[0].id)
            store.finish_run(run, "done")


def add_trials(run: int, scope: Scope, count: int, connection: Connection) -> None:
    scope_id, rng = lock_scope(connection, scope), random.Random(scope.workload_id)
    rows = []
    for n in range(count):
        version = "2" if n >= count - CURRENT_TRIALS else "1"
        point = ClaimedPoint(
            "tiles" if n else "baseline", version, {"tile_m": n // 64, "tile_n": n % 64}
        )
        rows.append(
            {
                "uid": uuid4().hex,
                "scope_id": scope_id,
                "run_id": run,
                "space": point.space,
                "space_version": version,
                "point": point.digest,
                "params": point.params,
                "variant": "direct",
                "variant_version": 1,
                "variant_args": {},
                "status": "ok",
                "checked": True,
                "unit": "seconds",
                "cost": rng.uniform(1e-3, 1e-2),
                "created_at": datetime.now(UTC),
                "trace": "x" * 1000,
            }
        )
    columns = schema.trials.c
    added = connection.execute(insert(schema.trials).returning(columns.id, columns.cost), rows)
    timings = [{"trial_id": row.id, "value": row.cost} for row in added for _ in range(3)]
    connection.execute(insert(schema.timings), timings)


def resume(location: str) -> None:
    """What a run asks of the database before its first new trial."""
    scope = Scope(TASKS[len(TASKS) // 2].workload_id, **HARDWARE)
    with open_store(location, create=True) as store:
        store.add_source(SOURCE)
        run = store.start_run(**RUN, versions={})
        store.trials(scope, "tiles", "2")
        store.best(scope)
        store.fastest(scope, 4)
        store.similar_winners("made up", scope.target, "tiles", "2", limit=8)
        store.count_claims(scope, "tiles", "2", except_run=run)
        store.claim(run, scope, "tiles", "2", {"tile_m": -1})
        store.finish_run(run, "done")


def command(arguments: Sequence[str], location: str) -> float:
    """Run `tuner` and return its peak memory in MB."""
    done = subprocess.run(
        [sys.executable, "-c", COMMAND_WITH_PEAK_MEMORY, *arguments, "--db", location],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    if done.returncode:
        raise SystemExit(f"tuner {' '.join(arguments)} failed:\n{done.stderr}")
    return int(done.stderr.split()[-1]) / 1024


def timed(action: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = action()
    return time.perf_counter() - start, result


def print_row(title: str, small: float, large: float, unit: str) -> None:
    print(
        f"| {title} | {small:,.0f} {unit} | {large:,.0f} {unit} | {large / small:.2f} |", flush=True
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark database", description=__doc__)
    parser.add_argument("--small", type=int, default=10_000, help="trials in the small database")
    parser.add_argument("--large", type=int, default=1_000_000, help="needs 4 kB of disk for each")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args(argv)
    sizes = (options.small, options.large)
    if min(sizes) < len(TASKS) or options.repeats < 1:
        parser.error(f"give at least {len(TASKS)} trials and 1 repeat")
    with tempfile.TemporaryDirectory() as folder:
        locations = [str(Path(folder) / name) for name in ("small.db", "large.db")]
        for location, size in zip(locations, sizes, strict=True):
            command(TUNE, location)
            fill(location, size)
        print(f"| SQLite | {sizes[0]:,} trials | {sizes[1]:,} trials | Ratio |")
        print("|---|---:|---:|---:|")
        actions: dict[str, Callable[[str], object]] = {
            "`tuner db best`": partial(command, ("db", "best")),
            "`tuner tune`, resumed with its trials all stored": partial(command, TUNE),
            "A resumed run's queries alone": resume,
        }
        for title, action in actions.items():
            rounds = [
                [timed(partial(action, location))[0] * 1e3 for location in locations]
                for _ in range(options.repeats)
            ]
            small, large = map(statistics.median, zip(*rounds, strict=True))
            print_row(title, small, large, "ms")
        streams: dict[str, Callable[[str], float]] = {
            "`tuner db trials --format csv`": partial(command, ("db", "trials", "--format", "csv")),
            "`tuner db merge`": lambda origin: command(("db", "merge", origin), f"{origin}.copy"),
        }
        for title, stream in streams.items():
            seconds, peaks = zip(*(timed(partial(stream, at)) for at in locations), strict=True)
            print_row(f"{title}, peak memory", peaks[0], peaks[1], "MB")
            print_row(
                f"{title}, trials a second", sizes[0] / seconds[0], sizes[1] / seconds[1], "/s"
            )
