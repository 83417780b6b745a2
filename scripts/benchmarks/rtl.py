"""How far the simulator of `gemmini-rocc` is from cycle counts of the real design.

They are DOSA's FireSim measurements, in gemmini/rtl_cycles.csv. The distinct layers are put in
order and dealt out in turn: `--fit` may look at the first half, and never at the second.
"""

import csv
import itertools
import re
import statistics
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from search_spaces import ir
from search_spaces.accelerator.description import Description
from search_spaces.accelerator.fields import ceil_div
from search_spaces.accelerator.layers.layer import Layer, LayerTiling, OutputStage, Slide
from search_spaces.accelerator.layers.space import LayerSpace
from search_spaces.accelerator.reading import presets
from search_spaces.accelerator.target import AcceleratorTarget
from search_spaces.space import realize
from search_spaces.task import Task
from tuner.checking.arrays import GuardedArray
from tuner.graph.offload.functions import chain_function
from tuner.measure.accelerator.library import AcceleratorLibrary
from tuner.measure.accelerator.toolchain import Toolchain
from tuner.system.compiler import find_compiler

Row = Mapping[str, str]
_PRESET = tomllib.loads(presets()["gemmini-rocc"].read_text())
_ROOMY = {"scratchpad": 2**20, "accumulator": 2**18}
#: The constants that are fitted, and the values that are tried. All others are the chip's facts.
_FITTED = {
    ("dma", "request_cycles"): (4, 6, 8, 10, 12),
    ("dma", "latency"): (50, 100, 200),
    ("host", "cycles_per_command"): (3, 4, 5, 6, 8),
}
#: Longer layers take too long to simulate for every value.
_LONGEST_FITTED = 5e6


def _description(sizes: Mapping[str, int], costs: Mapping[tuple[str, str], int]) -> Description:
    table = _PRESET | {"memory": {n: m | {"size": sizes[n]} for n, m in _PRESET["memory"].items()}}
    for (part, key), value in costs.items():
        table[part] = table[part] | {key: value}
    return Description.model_validate(table)


def _shape(row: Row) -> tuple[int, ...]:
    return tuple(int(row[f"prob.{name}"]) for name in (*"CKPQRS", "Hstride"))


def halves(rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """The rows that constants may be fitted to, and those of the other layers."""
    fitted = sorted(set(map(_shape, rows)))[::2]
    return [r for r in rows if _shape(r) in fitted], [r for r in rows if _shape(r) not in fitted]


def _task(row: Row) -> Task:
    """The row's layer, unpadded, with a bias and 8-bit results as in Gemmini's library."""
    c, k, p, q, r, s, stride = _shape(row)
    y, x = Slide((q - 1) * stride + s, q, s, stride), Slide((p - 1) * stride + r, p, r, stride)
    layer = Layer("conv", 1, y, x, c, k, has_bias=True, output=OutputStage("float", 0, -128, 127))
    constants = {
        "weights": np.zeros((1, k, c, s, r), np.int8),
        "bias": np.zeros(k, np.int32),
        "scale": np.ones(1, np.float32),
    }
    return Task.of(chain_function([layer], [constants], "int8"), (1, 2, 3))


def _mapped_kernel(row: Row) -> ir.PrimFunc | None:
    """The listed blocks and order in the listed memories, double-buffered if that fits."""
    # An entry of the accumulator is a row of 16 int32.
    sizes = int(row["arch.mem2_entries"]), 64 * int(row["arch.mem1_entries"])
    description = _description(dict(zip(_ROOMY, sizes, strict=True)), {})
    space = LayerSpace(_task(row), AcceleratorTarget(description))
    outer = re.findall(r"([A-Z])(\d+)", row["mapping.mapping"].split(" - ")[0].partition(" ")[2])
    parts = {name: int(dict(outer).get(name, 1)) for name in "CKPQRS"}
    block = {name: int(row[f"prob.{name}"]) // count for name, count in parts.items()}
    # Our blocks always have the whole window, so a mapping that cuts it gets fewer channels.
    depth = ceil_div(ceil_div(block["C"], 16), parts["R"] * parts["S"])
    columns_first = next((name for name, _ in outer if name in "KPQ"), "P") == "K"
    is_one_step = parts["C"] * parts["R"] * parts["S"] == 1
    tiling = LayerTiling(
        *(block["Q"], block["P"], ceil_div(block["K"], 16), depth, columns_first),
        hold_a=is_one_step and (not columns_first or parts["P"] * parts["Q"] == 1),
        hold_b=is_one_step and (columns_first or parts["K"] == 1),
        by_line=True,  # as Gemmini's own loop over a convolution does
    )
    for sums, interleave, a, b in itertools.product((True, False), repeat=4):
        doubled = replace(tiling, double_a=a, double_b=b, double_out=sums, interleave=interleave)
        if not space.plans(asdict(doubled))[0].overflow():
            return realize(space, asdict(doubled))[1].kernel
    return None


class _Kernels:
    """The rows' kernels, of which those that do not fit our layout are left out."""

    def __init__(self, rows: Sequence[Row]) -> None:
        found = [(row, kernel) for row in rows if (kernel := _mapped_kernel(row)) is not None]
        self.rows = [row for row, _ in found]
        self._kernels = {f"row{number}": kernel for number, (_, kernel) in enumerate(found)}

    def errors(self, costs: Mapping[tuple[str, str], int]) -> list[float]:
        """Simulated over measured cycles, less 1. A kernel runs alike in larger memories."""
        description, compiler = _description(_ROOMY, costs), find_compiler(None, None)
        simulator = Toolchain.with_simulator(compiler, description, computes=False)
        library, errors = AcceleratorLibrary(simulator.library(self._kernels)), []
        for row, (name, kernel) in zip(self.rows, self._kernels.items(), strict=True):
            arrays = [GuardedArray(ir.shape_of(each), ir.dtype_of(each)) for each in kernel.params]
            cycles = library.cost(name, [array.tensor for array in arrays])
            errors.append(cycles / float(row["target.gemmini_cycle"]) - 1)
        return errors


def read_rows(path: Path) -> list[Row]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def print_errors(rows: Sequence[Row]) -> None:
    print("| Real Gemmini | Rows | Median error | Within 25% | Worst | Median signed error |")
    print("|---|---:|---:|---:|---:|---:|")
    titles = "Layers that constants were fitted to", "The other layers"
    for title, half in zip(titles, halves(rows), strict=True):
        errors = _Kernels(half).errors({})
        sizes = [abs(error) for error in errors]
        close = sum(size <= 0.25 for size in sizes) / len(sizes)
        print(
            f"| {title} | {len(errors)} of {len(half)} | {statistics.median(sizes):.1%} "
            f"| {close:.0%} | {max(sizes):.0%} | {statistics.median(errors):+.1%} |",
            flush=True,
        )


def print_fit(rows: Sequence[Row]) -> None:
    """Fits the constants in turn, from the middle of their values, for the least mean error."""
    short = [row for row in halves(rows)[0] if float(row["target.gemmini_cycle"]) < _LONGEST_FITTED]
    kernels, costs = (
        _Kernels(short),
        {key: tried[len(tried) // 2] for key, tried in _FITTED.items()},
    )
    for key, values in _FITTED.items():
        errors = {
            value: statistics.mean(np.abs(np.log1p(kernels.errors(costs | {key: value}))))
            for value in values
        }
        costs[key] = min(errors, key=errors.__getitem__)
        tried = ", ".join(f"{value}: {error:.1%}" for value, error in errors.items())
        print(f"{'.'.join(key)} = {costs[key]}   ({tried})", flush=True)
