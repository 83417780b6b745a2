import random

import numpy as np
import pytest
from tvm import te, tirx, topi

from search_spaces.errors import Rejected
from search_spaces.space import Baseline, realize
from tuner.checking.reference import make_inputs

CONV = "conv2d:c=64,h=56,w=56,k=64,r=3,pad=1,dtype=int8"


def first_guess(space):
    return next(iter(space.first_guesses()))


@pytest.mark.parametrize(
    ("spec", "products"),
    [
        ("matmul:m=128,n=768,k=768,dtype=int8", 128 * 768 * 768),
        (f"{CONV},layout=nhwc", 56 * 56 * 64 * 64 * 9),
    ],
)
def test_the_first_guess_is_near_the_peak_of_gemmini(gemmini, spec, products):
    space = gemmini.space(spec)
    guesses = list(space.first_guesses())
    cycles, _ = gemmini.run(space, guesses[0])
    assert 0.9 <= products / 256 / cycles < 1
    assert space.estimate(guesses[0]) == pytest.approx(cycles, rel=0.05)
    assert space.largest_tile() in guesses[:2]


def test_double_buffering_hides_the_dma(gemmini):
    space = gemmini.space("matmul:m=128,n=128,k=256,dtype=int8")
    point = {**space.largest_tile(), "block_rows": 2, "block_columns": 4, "block_depth": 4}
    single, double = (
        gemmini.run(space, point | {f"double_{name}": on for name in ("a", "b", "out")})[0]
        for on in (False, True)
    )
    assert double < 0.7 * single


def test_the_hosts_work_is_counted(gemmini):
    plain, fused = (
        gemmini.space(f"matmul:m=32,n=48,k=16,dtype=int8{e}") for e in ("", ",bias=1,relu=1")
    )
    point = first_guess(plain)
    assert gemmini.run(fused, point)[0] - gemmini.run(plain, point)[0] == 32 * 48
    assert gemmini.run(Baseline(plain.task, gemmini.target), {})[0] == 32 * 48 * 16


def test_the_formula_rejects_just_the_points_that_overflow(machine):
    table = machine.preset_table("vta")
    for memory in table["memory"].values():
        memory["size"] = 4096
    small = machine(table)
    space = small.space("conv2d:c=40,h=11,w=13,k=40,r=3,pad=1,stride=2,dtype=int8")
    rng, verdicts = random.Random(0), set()
    for _ in range(25):
        point = {name: rng.choice(each) for name, each in space.parameters.items()}
        try:
            small.target.build({"kernel": realize(space, point)[1].kernel})
            fits = True
        except Rejected as reason:
            assert "bytes of memory" in str(reason)
            fits = False
        assert space.fits(point) == fits
        verdicts.add(fits)
    assert verdicts == {False, True}


@pytest.mark.parametrize("size", [8, 32])
def test_another_array_size_needs_only_its_file(machine, size):
    table = machine.preset_table("gemmini")
    table["instruction"] = [table["instruction"][0] | {"shape": [size] * 3, "cycles": size}]
    table["instruction"][0]["preload_cycles"] = size
    table["dma"] |= {"bytes_per_cycle": 2 * size, "request_cycles": 0}
    other = machine(table)
    space = other.space("matmul:m=256,n=128,k=1024,dtype=int8")
    assert 0.85 < 256 * 128 * 1024 / size**2 / other.run(space, first_guess(space))[0] < 1


@pytest.mark.parametrize("preset", ["gemmini", "vta"])
def test_a_quantized_layer_is_exact(request, preset):
    """It pads with a zero point that is not 0, and rescales in int64."""
    x, w = te.placeholder((1, 6, 7, 5), "int8", "x"), te.placeholder((20, 3, 3, 5), "int8", "w")
    scale = te.placeholder((20,), "int32", "scale")
    padded = topi.nn.pad(x, [0, 1, 1, 0], pad_value=tirx.const(-128, "int8"))
    r, s, c = (te.reduce_axis((0, extent)) for extent in (3, 3, 5))
    sums = te.compute(
        (1, 3, 4, 20),
        lambda n, i, j, k: te.sum(
            padded[n, 2 * i + r, 2 * j + s, c].astype("int32") * w[k, r, s, c].astype("int32"),
            [r, s, c],
        ),
    )

    def rescale(*at):
        shifted = (sums[at].astype("int64") * scale[at[3]].astype("int64") + 2**39) >> 40
        return tirx.max(tirx.min(shifted, 127), -128).astype("int8")

    machine = request.getfixturevalue(preset)
    space = machine.space(te.create_prim_func([x, w, scale, te.compute(sums.shape, rescale)]))
    assert space.name == "accelerator_contraction"
    inputs = {**make_inputs(space.task, 3), 2: np.arange(20, dtype="int32") * 10**8}
    _, (result,) = machine.run(space, first_guess(space), inputs)
    image = np.pad(
        inputs[0].astype("int64"), [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=-128
    )
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (1, 2))[:, ::2, ::2]
    exact = np.einsum("nyxcrs,krsc->nyxk", windows, inputs[1].astype("int64")) * inputs[2]
    assert np.array_equal(result, np.clip((exact + 2**39) >> 40, -128, 127))
    assert len(np.unique(result)) > 50


@pytest.mark.parametrize("preset", ["gemmini", "vta"])
def test_a_dense_layer_and_a_square_are_tensorized(request, preset):
    machine = request.getfixturevalue(preset)
    a, b = te.placeholder((19, 19), "int8", "a"), te.placeholder((35, 19), "int8", "b")
    for inputs, second in (([a, b], b), ([a], a)):
        space = machine.space(
            te.create_prim_func([*inputs, topi.nn.dense(a, second, out_dtype="int32")])
        )
        assert space.name == "accelerator_contraction"
        machine.run(space, first_guess(space))


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (
            "matmul:m=8,n=8,k=8",
            "dtypes are float32 and float32 to float32, not int8 and int8 to int32",
        ),
        ("conv2d:c=8,h=8,w=8,k=8,r=3,groups=8,dtype=int8", "no dimension of channels"),
        ("conv2d:c=8,h=8,w=8,k=8,r=3,groups=2,dtype=int8", "dimension 1 of an operand of shape"),
        (
            "conv2d:c=8,h=40,w=4000,k=8,r=1,s=1200,stride=2,dtype=int8",
            "of memory scratchpad, which has 262,144",
        ),
    ],
)
def test_a_refusal_names_what_is_at_fault(gemmini, spec, reason):
    selection = gemmini.select(spec)
    assert reason in next(iter(selection.refused.values()))
    assert [choice.name for choice in selection.chosen] == ["accelerator_host"]


def test_remarks_name_the_stride_that_costs_a_repacking(gemmini):
    remarks = "\n".join(gemmini.space(CONV).remarks())
    assert "tensorized with gemmini_gemm (16x16x16) over dimensions of 56x64x64" in remarks
    assert "the input has a stride of 3136" in remarks
