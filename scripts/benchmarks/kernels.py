"""Tuned kernels against the peak, onnxruntime and, where it is installed, PyTorch."""

import importlib.util
import statistics
from collections.abc import Mapping, Sequence
from functools import partial

from benchmarks import implementations
from benchmarks.interleaved import TimedProcess, open_processes, print_table, threads_title
from benchmarks.layer import DIRECT, BenchmarkLayer, layers_of
from benchmarks.suites import SUITES
from benchmarks.tuning import Tuned, common_options, tune
from tuner.display.figures import figure, short_time
from tuner.report.peak import peak_loop
from tuner.schedules.targets import open_target

PEERS = {
    "onnxruntime": implementations.onnxruntime_kernel,
    "PyTorch": implementations.pytorch_kernel,
}
OURS, WINOGRAD, PEAK = "ours", "with Winograd", "peak"
#: From this many operations, a layer counts as large.
LARGE = 200_000_000


def main(argv: Sequence[str]) -> None:
    parser = common_options("kernels", __doc__, time="30s")
    parser.add_argument("--suite", choices=SUITES, default="all")
    options = parser.parse_args(argv)
    layers = layers_of(SUITES[options.suite], options.only)
    tuned = {
        (threads, name): {OURS: tune(layer.text, threads, options, DIRECT)}
        | ({WINOGRAD: tune(layer.text, threads, options)} if layer.suits_winograd else {})
        for threads in options.threads
        for name, layer in layers.items()
    }
    peers = [name for name in PEERS if name != "PyTorch" or importlib.util.find_spec("torch")]
    for threads in options.threads:
        with open_processes([OURS, WINOGRAD, PEAK, *peers]) as processes:
            times = {
                name: _compare(processes, layer, tuned[threads, name], threads)
                for name, layer in layers.items()
            }
        _print_layers(times, threads, peers)
        _print_summary(times, layers, threads, peers)


def _compare(
    processes: Mapping[str, TimedProcess],
    layer: BenchmarkLayer,
    tuned: Mapping[str, Tuned],
    threads: int,
) -> dict[str, float]:
    """The peak's time is what the layer's operations would take at its rate."""
    setups = {side: layer.ours(each.library) for side, each in tuned.items()} | {
        name: partial(peer, layer.spec, layer.inputs, layer.constants, threads)
        for name, peer in PEERS.items()
        if name in processes and (name == "onnxruntime" or layer.spec.dtype == "float32")
    }
    if loop := peak_loop(open_target("host", threads), layer.spec.dtype):
        setups[PEAK] = partial(implementations.peak, layer.spec.dtype, threads)
    times = layer.time_interleaved(processes, setups)
    return times | ({PEAK: times[PEAK] * layer.operations / loop[1]} if loop else {})


def _ratio(times: Mapping[str, float], side: str, against: Sequence[str]) -> float | None:
    others = [times[name] for name in against if name in times]
    return min(others) / times[side] if others and side in times else None


def _text(ratio: float | None, against: Sequence[str]) -> str:
    if ratio is None:
        return ""
    return f"{ratio:.0%}" if PEAK in against else figure(ratio, "x")


def _print_layers(times: Mapping[str, Mapping[str, float]], threads: int, peers: list[str]) -> None:
    columns = {
        "Of the peak": (OURS, [PEAK]),
        **{f"Against {peer}": (OURS, [peer]) for peer in peers},
        "With Winograd, against the faster": (WINOGRAD, peers),
    }
    rows = [
        [name, short_time(each[OURS])]
        + [_text(_ratio(each, side, against), against) for side, against in columns.values()]
        for name, each in times.items()
    ]
    print_table([threads_title(threads), "Our time", *columns], rows)


def _print_summary(
    times: Mapping[str, Mapping[str, float]],
    layers: Mapping[str, BenchmarkLayer],
    threads: int,
    peers: list[str],
) -> None:
    int8 = [name for name, layer in layers.items() if layer.spec.dtype == "int8"]
    fp32 = [name for name in layers if name not in int8]
    large = [name for name, layer in layers.items() if layer.operations >= LARGE]
    core = [name for name in layers if name in SUITES["core"]]
    groups = {
        "fp32, direct, against the faster": (fp32, OURS, peers),
        "Stride-1 3x3 with Winograd, against the faster": (list(layers), WINOGRAD, peers),
        "int8, direct, against onnxruntime": (int8, OURS, peers),
        "The core suite, direct, against onnxruntime": (core, OURS, peers[:1]),
        "Large fp32, direct, of the peak": ([n for n in large if n in fp32], OURS, [PEAK]),
        "Large int8, direct, of the peak": ([n for n in large if n in int8], OURS, [PEAK]),
    }
    rows = [
        [title, str(len(ratios))]
        + [_text(each(ratios), against) for each in (statistics.geometric_mean, min)]
        for title, (names, side, against) in groups.items()
        if (ratios := [ratio for n in names if (ratio := _ratio(times[n], side, against))])
    ]
    print_table([threads_title(threads), "Layers", "Geometric mean", "Lowest"], rows)
