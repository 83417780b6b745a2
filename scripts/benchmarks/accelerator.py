"""What tuning reaches on the simulated Gemmini, and how far the simulator is from real hardware.

Every cycle count of ours is simulated. The last table needs gemmini/rtl_cycles.csv, from DOSA's
FireSim measurements, in the folder that TUNER_TEST_DATA names.
"""

import argparse
import csv
import functools
import math
import os
import re
import statistics
import tempfile
import time
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path

import tuner
from search_spaces import ir
from search_spaces.accelerator.description import Description
from search_spaces.accelerator.reading import presets
from search_spaces.accelerator.target import AcceleratorTarget
from search_spaces.accelerator.tiled import TiledContractionSpace
from search_spaces.space import Params, realize
from tuner.checking.arrays import GuardedArray
from tuner.measure.accelerator.library import AcceleratorLibrary
from tuner.measure.accelerator.toolchain import Toolchain
from tuner.system.compiler import find_compiler
from tuner.workloads.loading import load_workload

PRESET = "gemmini"
CONV = "conv2d:c=64,h=56,w=56,k=64,r=3,pad=1,dtype=int8"
HEADLINES = {
    "matmul 128x768x768": "matmul:m=128,n=768,k=768,dtype=int8",
    "conv 3x3, 64 to 64, 56x56, NHWC": f"{CONV},layout=nhwc",
    "the same in NCHW, with the host's repacking": CONV,
}
_GEMMINI = tomllib.loads(presets()[PRESET].read_text())


def resnet50_layers() -> dict[str, int]:
    """Each distinct convolution of ResNet-50 v1.5 and its classifier, with how often it occurs."""
    layers: dict[str, int] = {}

    def conv(c: int, size: int, k: int, r: int, stride: int = 1) -> None:
        spec = f"conv2d:c={c},h={size},w={size},k={k},r={r},stride={stride},pad={r // 2}"
        spec += ",dtype=int8,layout=nhwc"
        layers[spec] = layers.get(spec, 0) + 1

    conv(3, 224, 64, 7, 2)
    channels, size = 64, 56
    for width, blocks, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        conv(channels, size, 4 * width, 1, first_stride)
        for stride in (first_stride, *[1] * (blocks - 1)):
            conv(channels, size, width, 1)
            conv(width, size, width, 3, stride)
            channels, size = 4 * width, size // stride
            conv(width, size, channels, 1)
    return layers | {"matmul:m=1,n=1000,k=2048,dtype=int8": 1}


@functools.cache
def gemmini(scratchpad: int | None = None, accumulator: int | None = None) -> Toolchain:
    """A simulator that only counts cycles, with other memory sizes if they are given."""
    sizes = {"scratchpad": scratchpad, "accumulator": accumulator}
    memory = {
        name: table | {"size": sizes[name] or table["size"]}
        for name, table in _GEMMINI["memory"].items()
    }
    description = Description.model_validate(_GEMMINI | {"memory": memory})
    return Toolchain.with_simulator(find_compiler(None, None), description, computes=False)


def space_of(spec: str, simulator: Toolchain) -> TiledContractionSpace:
    task = load_workload(spec, {}).tasks[0].task
    return TiledContractionSpace(task, AcceleratorTarget(simulator.description))


def count_cycles(space: TiledContractionSpace, params: Params, simulator: Toolchain) -> float:
    kernel = realize(space, params)[1].kernel
    arrays = [GuardedArray(ir.shape_of(each), ir.dtype_of(each)) for each in kernel.params]
    library = AcceleratorLibrary(simulator.library({"kernel": kernel}))
    return library.cost("kernel", [array.tensor for array in arrays])


def tuned(spec: str, trials: int) -> tuple[float, float, float, float]:
    """Its cycles, the largest tile's, those of the array at its peak, and the seconds of tuning."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        result = tuner.tune(spec, target=PRESET, trials=trials, db=Path(folder, "db"), seed=0)
        seconds = time.perf_counter() - start
    (task,) = result.tasks
    if task.cycles is None or task.failures:
        raise SystemExit(f"{spec}: {task.error or f'{task.failures} trials failed'}")
    space = space_of(spec, gemmini())
    per_cycle = math.prod(space.instruction.shape) / space.instruction.cycles
    peak = max(stage.work for stage in space.task.stages if stage.reducer) / per_cycle
    return task.cycles, count_cycles(space, space.largest_tile(), gemmini()), peak, seconds


def print_headlines(trials: int) -> None:
    print(f"| {trials} trials | Simulated cycles | Of the peak | Largest tile | Tuning |")
    print("|---|---:|---:|---:|---:|")
    for title, spec in HEADLINES.items():
        cycles, rule, peak, seconds = tuned(spec, trials)
        print(f"| {title} | {cycles:,.0f} | {peak / cycles:.1%} | {rule:,.0f} | {seconds:.0f} s |")


def print_resnet(trials: int) -> None:
    print(f"| Layer, {trials} trials | Uses | Simulated cycles | Of peak | Largest tile | Gain |")
    print("|---|---:|---:|---:|---:|---:|")

    def row(title: str, uses: int, cycles: float, rule: float, peak: float) -> None:
        figures = f"{cycles:,.0f} | {peak / cycles:.1%} | {rule:,.0f} | {rule / cycles:.2f}x"
        print(f"| {title} | {uses} | {figures} |", flush=True)

    layers, totals = resnet50_layers(), [0.0, 0.0, 0.0]
    for spec, uses in layers.items():
        found = tuned(spec, trials)[:3]
        totals = [total + uses * each for total, each in zip(totals, found, strict=True)]
        row(load_workload(spec, {}).tasks[0].record.label, uses, *found)
    row("All", sum(layers.values()), *totals)


def mapped_point(space: TiledContractionSpace, row: Mapping[str, str]) -> Params | None:
    """A published mapping's blocks and order, double-buffered where that fits."""
    outer = re.findall(r"([A-Z])(\d+)", row["mapping.mapping"].split(" - ")[0].partition(" ")[2])
    size = {name: int(row[f"prob.{name}"]) for name in "CKPQRS"}
    block = {name: size[name] // int(dict(outer).get(name, 1)) for name in size}
    point = dict(space.largest_tile())
    lines = [name for name in point if name.startswith("block_axis")]
    windows = [name for name in point if name.startswith("block_window")]
    tile = space.instruction.shape[0]
    # The array takes a run of P. Where pixels are merged, a block has Q such runs.
    calls = -(-block["P"] // tile)
    point |= {"rows": -(-block["P"] // calls), "block_rows": calls * (1 if lines else block["Q"])}
    point |= dict.fromkeys(lines, block["Q"])
    point |= dict(zip(windows, (block["S"], block["R"]), strict=False))
    point |= {"block_columns": -(-block["K"] // tile), "block_depth": -(-block["C"] // tile)}
    first = next((name for name, _ in outer if name in "KPQ"), "P")
    point |= {"order": "columns" if first == "K" else "rows", "a_at": "step", "b_at": "step"}
    point |= {f"{name}_at": space.normalize(point)[f"{name}_at"] for name in "ab"}
    for singles in ((), ("out",), ("a", "b"), ("a", "b", "out")):
        point |= {f"double_{name}": name not in singles for name in ("a", "b", "out")}
        if space.fits(point):
            return point
    return None


def rtl_errors(rows: Sequence[Mapping[str, str]]) -> dict[str, list[float]]:
    """Signed relative errors of the simulator, for each way in which the hardware was driven."""
    titles = (
        "Listed mapping, with room to double-buffer",
        "Listed mapping, in the listed memories",
        "Gemmini's own tiler, against our largest tile",
    )
    errors: dict[str, list[float]] = {title: [] for title in titles}
    roomy = gemmini(2**22, 2**20)
    for row in rows:
        c, k, p, q, r, s = (int(row[f"prob.{name}"]) for name in "CKPQRS")
        stride = int(row["prob.Hstride"])
        spec = f"conv2d:c={c},k={k},h={(q - 1) * stride + s},w={(p - 1) * stride + r},r={s},s={r}"
        # An entry of the accumulator is a row of 16 int32.
        simulator = gemmini(int(row["arch.mem2_entries"]), 64 * int(row["arch.mem1_entries"]))
        spec += f",stride={stride},dtype=int8,layout=nhwc"
        free, listed = space_of(spec, roomy), space_of(spec, simulator)
        cases = [
            (free, mapped_point(free, row), roomy, "target.gemmini_cycle"),
            (listed, mapped_point(listed, row), simulator, "target.gemmini_cycle"),
            (listed, listed.largest_tile(), simulator, "target.gemmini_auto_cycle"),
        ]
        for found, (space, point, machine, column) in zip(errors.values(), cases, strict=True):
            if point is not None:
                found.append(count_cycles(space, point, machine) / float(row[column]) - 1)
    return errors


def print_rtl(path: Path) -> None:
    if not path.is_file():
        print(f"No comparison with real hardware, since there is no {path}.")
        return
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    print("| Real Gemmini | Layers | Median error | Within 25% | Worst | Median signed error |")
    print("|---|---:|---:|---:|---:|---:|")
    for title, errors in rtl_errors(rows).items():
        sizes = [abs(error) for error in errors]
        close = sum(size <= 0.25 for size in sizes) / len(sizes)
        print(
            f"| {title} | {len(errors)} of {len(rows)} | {statistics.median(sizes):.1%} "
            f"| {close:.0%} | {max(sizes):.0%} | {statistics.median(errors):+.1%} |"
        )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100, help="for each headline layer")
    parser.add_argument("--resnet-trials", type=int, default=8, help="for each ResNet-50 layer")
    parser.add_argument("--only", choices=("headlines", "resnet", "rtl"), help="print one table")
    options = parser.parse_args(argv)
    data = Path(os.environ.get("TUNER_TEST_DATA", Path(__file__).parents[3] / "shared"))
    tables = {
        "headlines": lambda: print_headlines(options.trials),
        "resnet": lambda: print_resnet(options.resnet_trials),
        "rtl": lambda: print_rtl(data / "gemmini" / "rtl_cycles.csv"),
    }
    for name, table in tables.items():
        if options.only in (None, name):
            table()
            print(flush=True)
