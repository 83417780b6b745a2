"""Any point of any CPU space, on random shapes, equals NumPy."""

import os
import random

import pytest
import tvm
import tvm_ffi
from tvm import te, tirx, topi

from search_spaces import ir
from search_spaces.cpu.hardware import host_cpu, parse_cpu
from search_spaces.cpu.target import CpuTarget
from search_spaces.errors import NotApplicable
from search_spaces.task import Task
from tuner.search.points import Points

# Raise it to search for faults for longer.
SEEDS = range(int(os.environ.get("TUNER_FIRST_SEED", 0)), int(os.environ.get("TUNER_SEEDS", 12)))


class Emulated(CpuTarget):
    """Schedules for AVX-512 with VNNI, and runs here with its instruction spelled out."""

    def build(self, functions):
        def spelled_out(call):
            if ir.call_name(call) != "call_llvm_pure_intrin":
                return call
            sums, *factors = list(call.args)[-3:]
            assert [ir.dtype_of(each) for each in factors] == ["uint8x64", "int8x64"]
            products = factors[0].astype("int32x64") * factors[1].astype("int32x64")
            return sum((tirx.Shuffle([products], list(range(i, 64, 4))) for i in range(4)), sums)

        plain = tvm_ffi.structural_map(dict(functions), (tvm.ir.Call, spelled_out))
        return CpuTarget(host_cpu(), self.threads).build(plain)


def matmul(rng):
    m, n, k = (rng.choice([1, 2, 7, 16, 17, 33, 48, 65, 200]) for _ in range(3))
    flags = {name: rng.randint(0, 1) for name in ("bias", "relu", "const_b")}
    batch, dtype = rng.choice([1, 1, 3]), rng.choice(["float32", "int8"])
    return spec("matmul", m=m, n=n, k=k, batch=batch, dtype=dtype, **flags)


def conv(rng):
    groups = rng.choice([1, 1, 1, 2, 5, 19])
    c, k = (groups * rng.choice([1] if groups > 5 else [1, 3, 8, 20]) for _ in range(2))
    r, s = rng.choice([(1, 1), (3, 3), (3, 3), (5, 2), (1, 3)])
    dilation = rng.choice([1, 1, 2])
    return spec(
        "conv2d",
        c=c,
        k=k,
        r=r,
        s=s,
        groups=groups,
        dilation=dilation,
        **{
            name: rng.randint(1, 14) + (size - 1) * dilation
            for name, size in zip("hw", (r, s), strict=True)
        },
        **{name: rng.randint(0, 1) for name in ("bias", "relu")},
        n=rng.choice([1, 1, 2]),
        stride=rng.choice([1, 1, 2, 3]),
        pad=rng.choice([0, 1, 1, 2]),
        layout=rng.choice(["nchw", "nhwc"]),
        dtype=rng.choice(["float32", "float32", "int8"]),
    )


def winograd_conv(rng):
    sizes = {name: rng.randint(3, 14) for name in "hw"}
    channels = {name: rng.choice([16, 19, 32, 45]) for name in "ck"}
    flags = {name: rng.randint(0, 1) for name in ("pad", "bias", "relu")}
    layout = rng.choice(["nchw", "nhwc"])
    return spec("conv2d", n=rng.randint(1, 2), r=3, layout=layout, **sizes, **channels, **flags)


def transposed_matmul(rng):
    batch, m, n, k = rng.randint(1, 3), *(rng.choice([1, 5, 16, 37]) for _ in range(3))
    orders = [rng.sample(axes, 3) for axes in ("bik", "bkj", "bij")]
    sizes = {"b": batch, "i": m, "j": n, "k": k}
    a, b = (te.placeholder([sizes[axis] for axis in order]) for order in orders[:2])
    depth = te.reduce_axis((0, k))

    def product(*indices):
        at = dict(zip(orders[2], indices, strict=True), k=depth)
        left, right = (
            x[tuple(at[axis] for axis in o)] for x, o in zip((a, b), orders, strict=False)
        )
        return te.sum(left * right, depth)

    result = te.compute([sizes[axis] for axis in orders[2]], product)
    result = rng.choice([result, topi.sigmoid(result), topi.transpose(topi.nn.relu(result))])
    return Task.of(create(rng, a, b, result), rng.choice([[], [0], [1]]))


def plain_operator(rng):
    shape = [rng.choice(sizes) for sizes in ([1, 2], [3, 8, 20], [5, 9, 16], [4, 17, 70])]
    x, y = te.placeholder(shape), te.placeholder(shape)
    axis, layout = rng.randrange(4), rng.choice(["NCHW", "NHWC"])
    window = {"kernel": (3, 3), "dilation": (1, 1), "layout": layout}
    window |= {"stride": [rng.randint(1, 2)] * 2, "padding": [rng.randint(0, 1)] * 4}
    result = rng.choice(
        [
            lambda: topi.tanh(x) * topi.exp(y) + topi.erf(x),
            lambda: topi.transpose(x, rng.sample(range(4), 4)),
            lambda: topi.concatenate([x, y], axis),
            lambda: topi.nn.pad(x, [0, 1, 0, 2], [0, 0, 3, 1]),
            lambda: topi.nn.softmax(x, axis),
            lambda: topi.sum(x * y, rng.sample(range(4), rng.randint(1, 4))),
            lambda: topi.max(x, axis, keepdims=True) - y,
            lambda: topi.nn.pool2d(x, pool_type="max", **window),
            lambda: topi.nn.pool2d(x, pool_type="avg", **window),
            lambda: topi.flip(x, axis),
            lambda: topi.cast(topi.cast(x * 20.0, "int8"), "int32"),
            lambda: topi.where(topi.greater(x, y), x, topi.reshape(topi.transpose(y), shape)),
            lambda: te.compute(shape, lambda *at: tirx.sigmoid(x[at] * 40)),
        ]
    )()
    return Task.of(create(rng, x, y, result))


def create(rng, *tensors):
    return te.create_prim_func(tensors, index_dtype_override=rng.choice(["int32", "int64"]))


def spec(op, **sizes):
    return f"{op}:" + ",".join(f"{name}={value}" for name, value in sizes.items())


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("family", "spaces"),
    [
        (matmul, ["contraction", "stagewise"]),
        (conv, ["contraction", "stagewise"]),
        (winograd_conv, ["winograd"]),
        (transposed_matmul, ["contraction", "stagewise"]),
        (plain_operator, ["stagewise"]),
        (plain_operator, ["fused", "stagewise"]),
        (plain_operator, ["metaschedule"]),
    ],
    ids=lambda value: getattr(value, "__name__", None) or value[0],
)
def test_a_random_point_is_right(family, spaces, seed, task_of, check_point):
    rng = random.Random(f"{family.__name__} {seed}")
    workload = family(rng)
    task = task_of(workload) if isinstance(workload, str) else workload
    older = parse_cpu("x86-64-v2") if host_cpu().architecture == "x86_64" else host_cpu()
    kinds = [(CpuTarget, host_cpu()), (CpuTarget, older), (Emulated, parse_cpu("cascadelake"))]
    kind, cpu = kinds[seed % 3]
    target = kind(cpu, threads=rng.randint(1, 2))
    space = first_that_applies(spaces, task, target)
    points = [next(Points(space).unseen(set(), rng)), *space.first_guesses()]
    print(workload if isinstance(workload, str) else task.func.script(), cpu.key)
    for point in points[: rng.randint(1, 2)]:
        print(point)
        check_point(space, point)


def first_that_applies(names, task, target):
    *others, last = (kind for kind in target.spaces() if kind.name in names)
    for kind in others:
        try:
            return kind(task, target)
        except NotApplicable:
            continue
    return last(task, target)
