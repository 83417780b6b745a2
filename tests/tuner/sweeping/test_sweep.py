"""`tuner sweep`, on the simulator."""

import itertools
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

import tuner
from tuner.cli.main import _run
from tuner.sweeping.grid import DesignGrid, multipliers, parse_vary
from tuner.sweeping.results import DesignResult, with_front
from tuner.sweeping.sampling import visit_designs
from tuner.sweeping.sweeper import _with_fastest_kernels

MATMUL = "matmul:m=64,n=64,k=128,dtype=int8"
SIZE = "memory.scratchpad.size"


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TUNER_DB", raising=False)


def test_each_design_is_tuned_from_its_neighbour_and_can_be_used_as_a_target(capsys):
    words = ["sweep", MATMUL, "--target", "gemmini", "--trials", "3", "--seed", "1", "--json"]
    assert _run([*words, "--vary", f"{SIZE}=64KiB,256,1KiB"]) == 0
    small, large, impossible = json.loads(capsys.readouterr().out)
    assert [small["name"], large["name"]] == ["scratchpad=1KiB", "scratchpad=64KiB"]
    assert (large["multipliers"], large["on_chip_bytes"]) == (256, 128 * 1024)
    assert large["cycles"] < small["cycles"] and large["on_front"] and small["on_front"]
    assert f"{SIZE} is 256" in impossible["error"] and not impossible["on_front"]
    with tuner.open_database() as database:
        (winner,) = database.best(MATMUL, target="sweep/scratchpad=1KiB.toml")
        tried = database.trials(MATMUL, target="sweep/scratchpad=64KiB.toml")
    assert winner.cycles == small["cycles"]
    assert (winner.params, winner.cycles) in [(trial.params, trial.cycles) for trial in tried]
    assert "Pareto front" in "".join(ElementTree.parse("sweep/pareto.svg").getroot().itertext())


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ("memory.spad.size=1KiB", f"gemmini.toml has no key memory.spad.size to vary; use {SIZE}"),
        ("scratchpad.size=1KiB", f"use {SIZE}"),
        ("instruction[7].cycles=1", "has no key instruction[7].cycles"),
        (f"{SIZE}=64KB", f"gemmini.toml: {SIZE}: '64KB' could count in 1000s or 1024s"),
        ("dma.latency=1,fast", "dma.latency: 'fast' will not do"),
        ("dma.latency=1,", "is not a key and values"),
        ("dma.latency+dma.max_rows=1,2", "has 2 keys; join as many values with +"),
        (f"{SIZE}=16,32", "no design is possible"),
    ],
)
def test_a_bad_vary_gets_one_line_and_nothing_is_written(vary, message, capsys):
    assert _run(["sweep", MATMUL, "--target", "gemmini", "--vary", vary]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not list(Path().iterdir())


def test_linked_keys_change_together():
    vary = parse_vary(["instruction.0.shape + instruction[0].cycles = [8,8,8]+8, [32, 32, 32]+32"])
    grid = DesignGrid.read("gemmini", vary)
    designs = [grid.design((step,)) for step in range(*grid.shape)]
    assert [multipliers(each.description) for each in designs] == [64, 1024]
    assert designs[0].name == "instruction[0].shape=8x8x8"


def test_more_memory_is_never_slower_but_other_keys_lend_no_kernels():
    grid = DesignGrid.read("gemmini", {SIZE: ["64KiB", "32KiB"], "dma.latency": [10, 20]})
    cycles = {(0, 0): 900, (1, 0): 800, (0, 1): 1000, (1, 1): 1100}
    designs = [grid.design(position) for position in cycles]
    found = {d: DesignResult(d.name, {}, cycles=cycles[d.position]) for d in designs}
    shared = [_with_fastest_kernels(design, grid, found) for design in designs]
    assert [each.cycles for each in shared] == [800, 800, 1000, 1100]
    assert [each.kernels_of for each in shared] == [designs[1].name, None, None, None]


def test_the_front_has_the_designs_that_none_beats():
    points = {"cheap": (9, 1, 1), "fast": (1, 4, 4), "equal": (1, 4, 4), "wasteful": (1, 4, 8)}
    designs = [
        DesignResult(name, {}, cycles=cycles, multipliers=array, on_chip_bytes=memory)
        for name, (cycles, array, memory) in points.items()
    ]
    marked = with_front([DesignResult("failed", {}), *designs])
    assert [each.name for each in marked if each.on_front] == ["cheap", "fast", "equal"]


@pytest.mark.parametrize("most", [12, 100])
def test_a_large_grid_is_sampled_without_repeats_and_a_small_one_is_covered(most):
    grid = DesignGrid.read("gemmini", {"dma.latency": range(10), "dma.call_cycles": range(10)})
    seen = []
    visit_designs(grid, most, 0, lambda at: seen.append(at) or (100 - sum(at), *at))
    assert len(set(seen)) == len(seen) == most
    assert {(0, 0), (9, 9)} <= set(seen) <= set(itertools.product(range(10), repeat=2))
