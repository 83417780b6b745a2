"""Tunes and exports through the command, as a user would. A finished step is not done again."""

import argparse
import functools
import hashlib
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from types import ModuleType

import search_spaces
import tuner
from tuner.schedules.targets import target_key

COMMAND = (sys.executable, "-c", "from tuner.cli.main import main; main()")


@dataclass(frozen=True)
class Tuned:
    """The files of one step, which share a stem."""

    stem: Path

    @property
    def library(self) -> Path:
        return self.stem.with_suffix(".so")

    @property
    def database(self) -> Path:
        return self.stem.with_suffix(".db")

    @property
    def start_file(self) -> Path:
        return self.stem.with_suffix(".started")

    def history(self) -> list[tuple[float, float]]:
        """For each valid trial, the seconds since the command started and those of one call."""
        started = datetime.fromisoformat(self.start_file.read_text())
        with tuner.open_database(self.database) as database:
            trials = [trial for trial in database.trials() if trial.status == "ok"]
        return [((each.created_at - started).total_seconds(), each.seconds) for each in trials]


def common_options(
    name: str, description: str | None, time: str, threads: Sequence[int] = (1, 2)
) -> argparse.ArgumentParser:
    parser = selection_options(name, description, threads)
    parser.add_argument("--time", default=time, help="to tune each workload (default %(default)s)")
    return parser


def selection_options(
    name: str, description: str | None, threads: Sequence[int]
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"scripts/benchmark {name}", description=description)
    parser.add_argument("--threads", type=int, nargs="+", default=list(threads))
    parser.add_argument("--only", nargs="+", default=[""], help="names that contain one of these")
    parser.add_argument(
        "--cache", type=Path, default=Path(".benchmark"), help="remove it to tune afresh"
    )
    return parser


def stem_of(step: str, cache: Path, sources: Sequence[ModuleType] = (tuner, search_spaces)) -> Path:
    """A step is another on another CPU, and after any change to these packages."""
    cache.mkdir(parents=True, exist_ok=True)
    text = " ".join([step, target_key("host"), *map(_digest, sources)])
    return cache / hashlib.sha256(text.encode()).hexdigest()[:12]


@functools.cache
def _digest(package: ModuleType) -> str:
    files = sorted(Path(package.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def tune(
    workload: str,
    threads: int,
    options: argparse.Namespace,
    flags: Sequence[str] = (),
    *,
    seed: int = 0,
    trials: int | None = None,
    knowing: Sequence[Tuned] = (),
) -> Tuned:
    """In a database of its own, which starts with nothing but the trials of `knowing`."""
    budget = ["--time", options.time] if trials is None else ["--trials", str(trials)]
    step = " ".join([workload, "--threads", str(threads), *flags, *budget, "--seed", str(seed)])
    tuned = Tuned(stem_of(" ".join([step, *(each.stem.name for each in knowing)]), options.cache))
    if not tuned.library.exists():
        # An interrupted step starts again, or it would get more time than the others.
        for leftover in options.cache.glob(f"{tuned.database.name}*"):
            leftover.unlink()
        for each in knowing:
            with tuner.open_database(tuned.database, create=True) as database:
                database.merge(each.database)
        shared = [workload, "--threads", str(threads), "--db", str(tuned.database), *flags]
        print(f"tuning {step}", file=sys.stderr, flush=True)
        tuned.start_file.write_text(datetime.now(UTC).isoformat())
        run("tune", *shared, *budget, "--seed", str(seed))
        run("export", *shared, "-o", str(tuned.library))
    return tuned


def run(*arguments: str) -> str:
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"tuner {' '.join(arguments)} failed:\n{done.stderr[-2000:]}")
    return done.stdout
