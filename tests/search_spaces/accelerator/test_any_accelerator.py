"""Any legal point, for any shape and any description, computes what NumPy does."""

import math
import random

import numpy as np
import pytest

from tuner.checking.reference import make_inputs
from tuner.search.points import Points

PADS = ["pad_top", "pad_bottom", "pad_left", "pad_right"]
ROLES = ["input", "weight", "output"]


def random_description(rng):
    def some(*names):
        return [name + rng.choice(["", "_bytes"]) * ("stride" in name) for name in names if flip()]

    def flip():
        return rng.random() < 0.6

    def call(function, *args, **rest):
        args = [*args, *[3] * (rng.random() < 0.2)]
        return {"function": function, "args": rng.sample(args, len(args)), **rest}

    def sizes(count):
        shape = [rng.choice([1, 2, 3, 4, 8]) for _ in range(count)]
        return shape if math.prod(shape) > 1 else sizes(count)

    narrow, wide = rng.choice([("int8", "int32"), ("int8", "int32"), ("float32", "float32")])
    types = {"input_dtype": narrow, "output_dtype": wide, "cycles": rng.randint(1, 9)}
    strides = ["out_stride", "a_stride", "b_stride"]
    kind, overwrites = rng.choice(["gemm", "gemm", "gemm", "dot", "window"]), some("accumulate")
    if kind == "gemm":
        args = some(*strides, "rows", "columns", "depth")
        facts = {"kind": "gemm", "shape": sizes(3), "transposed_b": flip()}
    elif kind == "dot":
        args, facts = some("depth"), {"kind": "dot", "shape": sizes(1)}
    else:
        args = ["a_stride", "a_plane_stride", *some("b_stride", "b_plane_stride")]
        facts = {"kind": "dot", "shape": [rng.choice([1, 2, 4]), 3, 3]}
    add = {"kind": "elementwise", "op": "add", "shape": sizes(2)}
    fill = {"kind": "fill", "shape": sizes(2), "output_dtype": wide, "cycles": 2}
    table = {
        "instruction": [
            call("mac", "out", "a", "b", *args, *overwrites, **facts, **types, latency=5),
            call("rows", "out", "a", "b", *some(*strides, "rows", "columns"), **add, **types),
            call("box_0", "out", *some("rows", "columns", "out_stride"), **fill),
        ],
        "host": {"integer_type": rng.choice(["int", "uint32_t", "size_t"])},
    }
    if rng.random() < 0.15:
        return table
    groups = rng.choice([[ROLES], [ROLES[:2], ROLES[2:]], [[role] for role in ROLES]])
    table["memory"] = {
        f"m{i}": {
            "size": rng.choice([1200, 2048, 16384]),
            "alignment": rng.choice([1, 16, 64]),
            "holds": roles,
            "id": 5 - i,
        }
        for i, roles in enumerate(groups)
    }
    dma = {"bytes_per_cycle": rng.choice([0.5, 4, 16]), "latency": rng.choice([0, 50])}
    dma |= {"contiguous_rows": flip(), "max_padding": rng.choice([0, 1, 15])}
    dma |= {"max_rows": rng.choice([1, 3, 16])} if flip() else {}
    dma |= {"max_row_bytes": rng.choice([4, 10, 64])} if flip() else {}
    common = ["dst", "src", "memory", "element_bytes", rng.choice(["columns", "row_bytes"])]
    common += [] if dma["contiguous_rows"] else ["column_stride"]
    for name, roles, pads in (("load", ROLES[:2], dma["max_padding"]), ("store", ROLES[2:], 0)):
        args = [*common, *some("rows", "src_stride", "dst_stride"), *PADS * bool(pads)]
        dma[name] = [call(name, *args, operands=roles)]
    fence = call("sync", *["waiter", "signaller"] * flip())
    return table | {"dma": dma, "fence": fence}


def random_case(rng, instruction):
    """An op spec, its multiplications, and NumPy's way to compute it."""
    dtype = instruction["input_dtype"]
    kind = "conv" if len(instruction["shape"]) == 3 and instruction["kind"] == "dot" else ""
    has_window, kind = bool(kind), kind or rng.choice(["matmul", "conv", "conv", "add"])
    m, n, k = (rng.choice([1, 2, 5, 8, 13, 24]) for _ in range(3))
    if kind == "add":
        return f"add:m={m},n={n},dtype={dtype}", 0, np.add
    if kind == "matmul":
        batch = rng.choice([1, 1, 3])
        spec = f"matmul:m={m},n={n},k={k},batch={batch},const_b={rng.randint(0, 1)},dtype={dtype}"
        return spec, batch * m * n * k, np.matmul
    r, s = (3, 3) if has_window else (rng.randint(1, 4), rng.randint(1, 3))
    stride, pad = rng.choice([1, 1, 2, 3]), rng.choice([0, 1, 2])
    dilation, layout = 1 if has_window else rng.choice([1, 1, 2]), rng.choice(["nchw", "nhwc"])
    h, w = (dilation * (taps - 1) + rng.randint(1, 9) for taps in (r, s))
    batch = rng.choice([1, 1, 2])

    def convolve(x, weights):
        x = x if layout == "nchw" else x.transpose(0, 3, 1, 2)
        x = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
        reach = [dilation * (taps - 1) + 1 for taps in (r, s)]
        windows = np.lib.stride_tricks.sliding_window_view(x, reach, (2, 3))
        windows = windows[:, :, ::stride, ::stride, ::dilation, ::dilation]
        return np.einsum(f"ncyxrs,kcrs->{'nkyx' if layout == 'nchw' else 'nyxk'}", windows, weights)

    spec = f"conv2d:n={batch},c={k},h={h},w={w},k={n},r={r},s={s},stride={stride},pad={pad}"
    pixels = math.prod(
        (e + 2 * pad - dilation * (t - 1) - 1) // stride + 1 for e, t in ((h, r), (w, s))
    )
    products = batch * pixels * n * k * r * s
    return f"{spec},dilation={dilation},layout={layout},dtype={dtype}", products, convolve


def check_random_points(machine, table, rng, cases):
    instruction, tensorized = table["instruction"][0], 0
    for _ in range(cases):
        spec, products, compute = random_case(rng, instruction)
        space = machine.space(spec)
        point = next(Points(space).unseen((), rng), None) or next(iter(space.first_guesses()))
        print(spec, point)
        inputs = make_inputs(space.task, rng.randrange(99))
        cycles, (result,) = machine.run(space, point, inputs)
        wide = np.int64 if result.dtype == np.int32 else np.float64
        wanted = compute(*(inputs[i].astype(wide) for i in sorted(inputs)))
        np.testing.assert_allclose(result, wanted, rtol=0, atol=0 if wide is np.int64 else 1e-3)
        if space.name != "accelerator_host":
            tensorized += 1
            assert cycles >= products * instruction["cycles"] / math.prod(instruction["shape"])
            if "dma" in table:
                assert cycles >= result.nbytes / table["dma"]["bytes_per_cycle"]
    return tensorized


@pytest.mark.parametrize("seed", range(14))
def test_a_random_accelerator_computes_random_shapes(machine, seed):
    rng = random.Random(seed)
    table = random_description(rng)
    print(table)
    assert check_random_points(machine(table), table, rng, 4)


@pytest.mark.parametrize("name", ["gemmini", "vta"])
def test_a_preset_computes_random_shapes(request, machine, name):
    preset = request.getfixturevalue(name)
    assert check_random_points(preset, machine.preset_table(name), random.Random(1), 10)
