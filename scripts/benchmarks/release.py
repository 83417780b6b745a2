"""The working tree's kernels and models against those of an earlier commit."""

import argparse
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import implementations, models
from benchmarks.interleaved import (
    TimedProcess,
    open_processes,
    print_table,
    threads_title,
    time_interleaved,
)
from benchmarks.layer import DIRECT, BenchmarkLayer, layers_of
from benchmarks.revision import Revision, unpack
from benchmarks.suites import SUITES
from benchmarks.tuning import common_options, export_again, tune
from tuner.display.figures import short_time

RELEASE = "a813668"
# The control is the earlier library in a second process, which shows the measurement's own spread.
EARLIER, CURRENT, CONTROL = "earlier", "current", "control"
Times = Mapping[str, float]


@dataclass(frozen=True)
class _Workload:
    """A layer or a model, with the flags and the time that it is tuned with."""

    text: str
    flags: Sequence[str]
    time: str
    layer: BenchmarkLayer | None = None


def main(argv: Sequence[str]) -> None:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.loads < 1:
        parser.error("give --loads of 1 or more")
    revision = unpack(options.commit, options.cache)
    workloads = _workloads(options)
    if not workloads:
        parser.error("no layer or model is chosen; check --only, --suite and --kinds")
    for threads in options.threads:
        libraries = {
            name: _libraries(each, threads, revision, options) for name, each in workloads.items()
        }
        with open_processes([EARLIER, CURRENT, CONTROL]) as processes:
            results = {
                name: _compare(processes, each, *libraries[name], revision, options.loads)
                for name, each in workloads.items()
            }
        _print(results, threads, revision)


def _parser() -> argparse.ArgumentParser:
    parser = common_options("release", __doc__, time="30s")
    parser.add_argument("--commit", default=RELEASE, help="the earlier one (default %(default)s)")
    parser.add_argument(
        "--shared-database",
        action="store_true",
        help="tune with the earlier commit only, and export both libraries from its results",
    )
    kinds = ["layers", "models"]
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--suite", choices=SUITES, default="all", help="of layers")
    parser.add_argument(
        "--model-time", default="60s", help="in place of --time for a model (default %(default)s)"
    )
    parser.add_argument(
        "--loads", type=int, default=3, help="of each library, each timed (default %(default)s)"
    )
    models.add_folder_option(parser)
    return parser


def _workloads(options: argparse.Namespace) -> dict[str, _Workload]:
    found = {}
    if "layers" in options.kinds:
        for name, layer in layers_of(SUITES[options.suite], options.only).items():
            found[name] = _Workload(layer.text, DIRECT, options.time, layer)
            if layer.suits_winograd:
                found[f"{name}, with Winograd"] = _Workload(layer.text, (), options.time, layer)
    if "models" in options.kinds:
        for path in models.find_models(options):
            found[path.name] = _Workload(str(path), models.MODELS[path.name], options.model_time)
    return found


def _libraries(
    workload: _Workload, threads: int, revision: Revision, options: argparse.Namespace
) -> tuple[Path, Path]:
    """Returns the earlier commit's library and the working tree's."""
    budget = argparse.Namespace(cache=options.cache, time=workload.time)
    earlier = tune(workload.text, threads, budget, workload.flags, revision=revision)
    if options.shared_database:
        current = export_again(earlier, workload.text, threads, workload.flags)
    else:
        current = tune(workload.text, threads, budget, workload.flags)
    return earlier.library, current.library


def _compare(
    processes: Mapping[str, TimedProcess],
    workload: _Workload,
    earlier: Path,
    current: Path,
    revision: Revision,
    loads: int,
) -> tuple[Times, float]:
    """Returns each side's seconds per call, and the largest difference between their results."""
    layer = workload.layer
    arrays = (layer.inputs, layer.constants) if layer else (models.random_inputs(current), {})
    # Each library is loaded by the code that exported it, since a call's overhead counts too.
    before = partial(implementations.ours, earlier, *arrays, revision.folder)
    after = partial(implementations.ours, current, *arrays)
    setups = {EARLIER: before, CURRENT: after, CONTROL: before}
    # A kernel's speed can depend on where its arrays lie in memory, which changes with each load.
    runs = [time_interleaved(processes, setups) for _ in range(loads)]
    times = {side: statistics.median(each[side] for each, _ in runs) for side in setups}
    _, results = runs[0]
    return times, models.largest_difference(results[EARLIER], results[CURRENT])


def _print(results: Mapping[str, tuple[Times, float]], threads: int, revision: Revision) -> None:
    ratios = {
        name: [times[EARLIER] / times[side] for side in (CURRENT, CONTROL)]
        for name, (times, _) in results.items()
    }
    rows = [
        [name, short_time(times[EARLIER]), short_time(times[CURRENT])]
        + [f"{ratio:.3f}x" for ratio in ratios[name]]
        + [f"{difference:.2g}"]
        for name, (times, difference) in results.items()
    ]
    for title, summary in (("Geometric mean", statistics.geometric_mean), ("Lowest", min)):
        columns = zip(*ratios.values(), strict=True)
        rows.append([title, "", "", *(f"{summary(each):.3f}x" for each in columns), ""])
    titles = [f"At {revision.commit[:7]}", "Now", "Ratio", "Against itself", "Largest difference"]
    print_table([threads_title(threads), *titles], rows)
