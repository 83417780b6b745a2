"""The same tuning with several seeds: how far apart the winners are when timed together."""

from collections.abc import Sequence

from benchmarks.interleaved import open_processes, print_table, threads_title
from benchmarks.layer import DIRECT, layers_of
from benchmarks.suites import COMPARED
from benchmarks.tuning import common_options, tune
from tuner.display.figures import short_time


def main(argv: Sequence[str]) -> None:
    parser = common_options("repeat", __doc__, time="30s", threads=[1])
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args(argv)
    layers = layers_of(COMPARED, options.only)
    seeds = [f"seed {seed}" for seed in range(options.seeds)]
    copies = [f"copy {copy}" for copy in range(options.seeds)]
    for threads in options.threads:
        libraries = {
            name: [
                tune(layer.text, threads, options, DIRECT, seed=seed).library
                for seed in range(options.seeds)
            ]
            for name, layer in layers.items()
        }
        rows = []
        with open_processes([*seeds, *copies]) as processes:
            for name, layer in layers.items():
                # Copies of one library show how much of the spread is the measurement's own.
                sides = dict(zip(seeds, libraries[name], strict=True))
                sides |= dict.fromkeys(copies, libraries[name][0])
                times = layer.time_interleaved(
                    processes, {side: layer.ours(path) for side, path in sides.items()}
                )
                groups = [[times[side] for side in group] for group in (seeds, copies)]
                spreads = [f"{max(each) / min(each) - 1:.1%}" for each in groups]
                rows.append([name, short_time(min(groups[0])), *spreads])
        titles = ["Fastest winner", "Slowest is behind by", "Among copies of one winner"]
        print_table([threads_title(threads), *titles], rows)
