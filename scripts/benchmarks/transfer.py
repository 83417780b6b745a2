"""A few trials on a new shape, with and without the suite's other layers in the database."""

from collections.abc import Sequence

from benchmarks.interleaved import open_processes, print_table, threads_title
from benchmarks.layer import DIRECT, layers_of
from benchmarks.suites import COMPARED, SUITES
from benchmarks.tuning import common_options, tune
from tuner.display.figures import short_time


def main(argv: Sequence[str]) -> None:
    parser = common_options("transfer", __doc__, time="30s", threads=[1])
    parser.add_argument("--trials", type=int, default=8)
    options = parser.parse_args(argv)
    layers = layers_of(COMPARED, options.only)
    full, warm, cold = f"Tuned for {options.time}", "With the others", "With an empty database"
    for threads in options.threads:
        known = {name: tune(text, threads, options, DIRECT) for name, text in SUITES["all"].items()}
        sides = {}
        for name, layer in layers.items():
            others = [each for other, each in known.items() if other != name]
            sides[name] = {full: known[name]} | {
                side: tune(layer.text, threads, options, DIRECT, trials=options.trials, knowing=dbs)
                for side, dbs in ((warm, others), (cold, []))
            }
        rows = []
        with open_processes([full, warm, cold]) as processes:
            for name, layer in layers.items():
                setups = {side: layer.ours(each.library) for side, each in sides[name].items()}
                times = layer.time_interleaved(processes, setups)
                best = min(times.values())
                behind = [f"{seconds / best - 1:.1%}" for seconds in times.values()]
                rows.append([name, short_time(best), *behind])
        print(f"How far each is behind the best. The last two had {options.trials} trials.\n")
        print_table([threads_title(threads), "Best known", full, warm, cold], rows)
