"""Matmuls and convolutions on chips with rows, at first guesses and at random points."""

import random
import tomllib
from pathlib import Path

import pytest

from search_spaces.space import realize
from tuner.report.accelerator_use import accelerator_use

EXAMPLES = Path(__file__).parents[3] / "examples"
MATMUL = "matmul:m=37,n=70,k=50,bias=1,dtype=int8"
PADDED = "conv2d:c=20,h=9,w=19,k=40,r=3,pad=1,layout=nhwc,dtype=int8"
FIRST = "conv2d:c=3,h=19,w=37,k=24,r=5,pad=2,stride=2,bias=1,relu=1,dtype=int8"
DEPTHWISE = "conv2d:c=40,h=9,w=7,k=40,groups=40,r=3,pad=2,dilation=2,layout=nhwc,dtype=int8"
STRIDED = "conv2d:c=40,h=9,w=7,k=40,r=1,stride=2,n=2,layout=nhwc,dtype=int8"
BATCHED = "matmul:batch=3,m=5,n=20,k=33,const_b=0,dtype=int8"

#: VTA's form: whole vectors, a tile of weights in one row, and no partial tile.
VECTORS = tomllib.loads((EXAMPLES / "dma_conv_vectors.toml").read_text())
VECTORS["memory"]["weights"]["row_bytes"] = 256
VECTORS["instruction"] = [
    {"kind": "gemm", "shape": [1, 16, 16], "input_dtype": "int8", "output_dtype": "int32"}
    | {"transposed_b": True, "cycles": 1, "function": "gemm", "args": ["out", "a", "b"]},
    {"kind": "fill", "shape": [4, 16], "output_dtype": "int32"}
    | {"cycles": 1, "function": "reset", "args": ["out"]},
]

#: Addresses in bytes, an oblong array with no stride, a granule, and one fence for everything.
PLAIN = tomllib.loads("""
format = 2
memory.scratchpad = { size = "8KiB", holds = ["input", "weight"] }
memory.sums = { size = "2KiB", holds = ["output"] }
fence = { function = "wait", args = [] }
[[instruction]]
kind = "gemm"
shape = [4, 16, 8]
input_dtype = "int8"
output_dtype = "int32"
cycles = 4
function = "multiply"
args = ["out", "a", "b", "rows", "accumulate"]
[dma]
bytes_per_cycle = 8
max_rows = 5
granule = { address = 8, size = 8, stride = 8 }
[[dma.load]]
operands = ["input", "weight"]
function = "load"
args = ["dst", "src", "rows", "row_bytes", "src_stride_bytes", "dst_stride"]
[[dma.store]]
operands = ["output"]
function = "store"
args = ["dst", "src", "columns"]
""")


@pytest.fixture(scope="module")
def chips(machine, rocc, npu):
    dot = tomllib.loads((EXAMPLES / "dma_conv_vectors.toml").read_text())
    tables = {"vectors": VECTORS, "plain": PLAIN, "dot": dot}
    return {"rocc": rocc, "npu": npu} | {name: machine(table) for name, table in tables.items()}


@pytest.mark.parametrize(
    ("chip", "spec"),
    [
        *(("rocc", spec) for spec in (MATMUL, FIRST, DEPTHWISE, STRIDED, BATCHED)),
        *(("npu", spec) for spec in (PADDED,)),
        *((chip, spec) for chip in ("vectors", "plain") for spec in (MATMUL, PADDED)),
        ("dot", "conv2d:c=20,h=7,w=6,k=5,r=3,pad=1,stride=2,bias=1,relu=1"),
    ],
)
def test_the_first_guess_and_a_random_point_are_right(chips, chip, spec):
    space = chips[chip].space(spec)
    assert space.name == "accelerator_layers"
    guessed, _ = chips[chip].run(space, next(iter(space.first_guesses())))
    assert guessed < 1.2 * chips[chip].run(space, chips[chip].any_point(space, random.Random(0)))[0]


def test_a_convolution_comes_near_the_peak_and_near_its_estimate(rocc):
    space = rocc.space("conv2d:c=64,h=14,w=14,k=64,r=3,pad=1,layout=nhwc,dtype=int8")
    point, peak = next(iter(space.first_guesses())), 14 * 14 * 9 * 64 * 64 / 256
    cycles, _ = rocc.run(space, point)
    assert peak < cycles < 1.2 * peak
    assert space.estimate(point) == pytest.approx(cycles, rel=0.15)


def test_a_first_layer_packs_pixels_into_a_row(rocc):
    space = rocc.space("conv2d:c=3,h=32,w=64,k=16,r=5,pad=2,layout=nhwc,dtype=int8")
    point = next(iter(space.first_guesses()))
    assert point["pack"]
    assert rocc.run(space, point)[0] < 0.6 * 32 * 64 * 25


def test_another_dtype_is_refused_by_name(rocc):
    (reason,) = rocc.select("matmul:m=8,n=8,k=8").refused.values()
    assert reason.startswith("its dtypes are float32 and float32 to float32, not int8")


def test_a_report_can_profile_a_kernel_whose_host_does_arithmetic_too(rocc):
    space = rocc.space(FIRST)
    point = next(iter(space.first_guesses()))
    use = accelerator_use(rocc.description, realize(space, point)[1].kernel)
    assert use.cycles == rocc.run(space, point)[0]
    assert all(0 < share < 1 for share in use.busy.values())
    assert all(0 < used <= size for used, size in use.memories.values())
