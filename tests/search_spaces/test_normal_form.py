"""Equal computations get the same space, however they are spelled."""

import os
import random

import pytest
import tvm
from tvm import te, topi
from tvm.s_tir.meta_schedule.testing import te_workload
from tvm.script import tirx as T

from search_spaces.cpu.contraction import ContractionSpace
from search_spaces.cpu.hardware import host_cpu
from search_spaces.cpu.target import CpuTarget
from search_spaces.errors import NotApplicable
from search_spaces.normal_form import normal_form
from search_spaces.task import Task
from search_spaces.variants import DIRECT
from tuner.graph.description import describe

# Raise it to search for faults for longer.
SEEDS = range(int(os.environ.get("TUNER_FIRST_SEED", 0)), int(os.environ.get("TUNER_SEEDS", 24)))
TARGET = CpuTarget(host_cpu(), 1)


def parsed(params, lines, constants=()):
    signature = ", ".join(f"{name}: T.Buffer({tuple(s)}, {t!r})" for name, (s, t) in params.items())
    body = "".join(f"\n    {line}" for line in lines)
    source = f"@T.prim_func(s_tir=True)\ndef main({signature}):{body}\n"
    return Task.of(tvm.script.from_source(source, {"T": T}), constants)


def inside(header, lines):
    return [header, *(f"    {line}" for line in lines)]


class Speller:
    """Writes one padded, strided convolution in TVMScript. Without `rng`, in the plainest way."""

    def __init__(self, sizes, rng=None):
        self.__dict__.update(sizes)
        self.rng = rng

    def either(self, *choices):
        return self.rng.choice(choices) if self.rng else choices[0]

    def loops(self, extents):
        """The headers, the index for each name, and the guards that short tiles need."""
        names = self.rng.sample(list(extents), len(extents)) if self.rng else list(extents)
        headers, at, guards = [], {}, []
        while names:
            name, way = names.pop(0), self.either("plain", "plain", "tiled", "fused", "shifted")
            extent = extents[name]
            if way == "fused" and names:
                inner = names.pop(0)
                headers.append(f"for {name}_ in range({extent * extents[inner]}):")
                at |= {
                    name: f"({name}_ // {extents[inner]})",
                    inner: f"({name}_ % {extents[inner]})",
                }
            elif way == "tiled" and name in "kc" and extent > 4:
                headers += [
                    f"for {name}0 in range({-(-extent // 4)}):",
                    f"for {name}1 in range(4):",
                ]
                at[name] = f"({name}0 * 4 + {name}1)"
                guards += [f"{at[name]} < {extent}"] * bool(extent % 4)
            elif way == "shifted":
                headers.append(f"for {name}_ in range(1, {extent + 1}):")
                at[name] = f"({name}_ - 1)"
            else:
                headers.append(f"for {name}_ in range({extent}):")
                at[name] = f"{name}_"
        return headers, at, guards

    def nest(self, headers, guards, lines):
        for header in reversed([*headers, *(f"if {guard}:" for guard in guards)]):
            lines = inside(header, lines)
        return lines

    def task(self):
        size, taps, pad, channels, filters = self.size, self.taps, self.pad, self.c, self.k
        padded, zero = size + 2 * pad, f"T.{self.sums}(0)"
        out = (padded - taps) // self.stride + 1
        outer, at, outer_guards = self.loops({"y": out, "x": out, "k": filters})
        inner, more, guards = self.loops({"r": taps, "s": taps, "c": channels})
        at |= more
        row, column = (f"{at[p]} * {self.stride} + {at[t]}" for p, t in ("yr", "xs"))
        is_even = not outer_guards and not guards
        channel = self.either(
            at["c"], *[f"{at['k']} // {filters} * {channels} + {at['c']}"] * is_even
        )

        def within(y, x):
            return " and ".join(f"{pad} <= {i} and {i} < {pad + size}" for i in (y, x))

        def pixel(y, x, c):
            return f"image[{y} - {pad}, {x} - {pad}, {c}]"

        before, datum = [], pixel(row, column, channel)
        padding = self.either("stage", "copy", "inline", "guard") if pad else None
        if padding in ("stage", "copy"):
            datum, blank = f"padded[{row}, {column}, {channel}]", f"T.{self.dtype}(0)"
            before = [f"padded = T.alloc_buffer(({padded}, {padded}, {channels}), {self.dtype!r})"]
            value = f"T.if_then_else({within('i', 'j')}, {pixel('i', 'j', 'n')}, {blank})"
            grid = f"for i, j, n in T.grid({padded}, {padded}, {channels}):"
            before += inside(grid, [f"padded[i, j, n] = {value if padding == 'stage' else blank}"])
        if padding == "copy":
            grid = f"for i, j, n in T.grid({size}, {size}, {channels}):"
            before += inside(grid, [f"padded[i + {pad}, j + {pad}, n] = image[i, j, n]"])
        if padding == "inline":
            datum = f"T.if_then_else({within(row, column)}, {datum}, T.{self.dtype}(0))"
        guards += [within(row, column)] * (padding == "guard")
        flipped = self.either(at["r"], f"{taps - 1} - {at['r']}")
        factors = [datum, f"weights[{flipped}, {at['s']}, {at['c']}, {at['k']}]"]
        product = " * ".join(f"T.Cast({self.sums!r}, {each})" for each in factors)
        if self.sums == self.dtype:
            product = " * ".join(factors[:: self.either(1, -1)])
        result = f"result[{at['y']}, {at['x']}, {at['k']}]"
        total = self.either(result, "total[0]")
        update = self.either(
            [f"{total} = {total} + {product}"],
            [f"{total} = {product} + {total}"],
            [f"term = {product}", f"{total} += term"],
        )
        if padding == "guard" or guards:
            update = [f"{total} += {product}"]
        body = [f"{total} = {zero}", *self.nest(inner, guards, update)]
        if total != result:
            before.append(f"total = T.alloc_buffer((1,), {self.sums!r})")
            body.append(f"{result} = {total}")
        params = {
            "image": ((size, size, channels), self.dtype),
            "weights": ((taps, taps, channels, filters), self.dtype),
            "result": ((out, out, filters), self.sums),
        }
        return parsed(params, [*before, *self.nest(outer, outer_guards, body)], [1])


def summary(space):
    """All that the search sees of a space. Which factor is written first does not matter."""
    parameters = {name: list(choices) for name, choices in space.parameters.items()}
    factors = sorted([parameters.pop("left"), parameters.pop("right")])
    return parameters, factors, round(space.estimate(next(space.first_guesses())))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_respelled_contraction_gets_the_same_space(seed, check_point):
    rng = random.Random(seed)
    taps, dtype = rng.choice([1, 3, 3]), rng.choice(["float32", "float32", "int8"])
    sizes = {"size": rng.choice([5, 7]), "c": rng.choice([6, 8]), "k": rng.choice([10, 16])}
    sizes |= {
        "taps": taps,
        "pad": rng.choice([0, taps // 2, taps // 2]),
        "stride": rng.choice([1, 2]),
    }
    sizes |= {"dtype": dtype, "sums": "int32" if dtype == "int8" else dtype}
    plain, respelled = (Speller(sizes, each).task() for each in (None, rng))
    print(respelled.func.script())
    space = ContractionSpace(respelled, TARGET)
    assert summary(space) == summary(ContractionSpace(plain, TARGET))
    assert describe(respelled).flops == describe(plain).flops
    if seed % 3 == 0:
        check_point(space, next(space.first_guesses()))


def test_what_is_already_normal_is_not_rewritten(task_of):
    for spec in ("matmul:m=8,n=8,k=8,bias=1", "conv2d:c=8,h=5,w=5,k=8,r=3,pad=1,groups=2"):
        assert normal_form(task_of(spec)).variant == DIRECT


def test_dequantization_inside_a_sum_is_seen_through(check_point):
    x, w = te.placeholder((9, 24)), te.placeholder((24, 20), "int8")
    scale, zero, k = te.placeholder((20,)), te.placeholder((20,)), te.reduce_axis((0, 24))
    y = te.compute(
        (9, 20),
        lambda i, j: te.sum(x[i, k] * ((w[k, j].astype("float32") - zero[j]) * scale[j]), k),
    )
    space = ContractionSpace(
        Task.of(te.create_prim_func([x, w, scale, zero, y]), [1, 2, 3]), TARGET
    )
    check_point(space, next(space.first_guesses()))


def transposed_by_topi(stride, taps):
    x, w = te.placeholder((1, 6, 5, 4)), te.placeholder((6, 3, taps, taps))
    return x, w, topi.nn.conv2d_transpose_nchw(x, w, [stride] * 2, 1, "float32", (1, 0))


@pytest.mark.parametrize(
    ("tensors", "products"),
    [
        (lambda: te_workload.conv2d_transpose_nhwc(1, 5, 4, 6, 3, 4, 2, 1), 5 * 4 * 6 * 3 * 16),
        (lambda: transposed_by_topi(2, 3), 5 * 4 * 6 * 3 * 9),
        (lambda: transposed_by_topi(3, 4), 5 * 4 * 6 * 3 * 16),
    ],
)
def test_inserted_zeros_are_neither_multiplied_nor_counted(tensors, products, check_point):
    task = Task.of(te.create_prim_func(tensors()), [1])
    space = ContractionSpace(task, TARGET)
    assert space.problem.contraction.anchor.work == products
    assert describe(task).flops == 2 * products
    check_point(space, next(space.first_guesses()))


@pytest.mark.parametrize(
    "lines",
    [
        ["y[0] = x[0]", "for i in range(7):", "    y[i + 1] = y[i] + x[i + 1]"],
        [
            "t = T.alloc_buffer((1,))",
            "t[0] = 0.0",
            "for i in range(8):",
            "    t[0] += x[i]",
            "    y[i] = t[0]",
        ],
        ["for i in range(8):", "    y[i] = x[i]", "for i in range(8):", "    y[i] = y[7 - i]"],
        ["for i in range(8):", "    y[i] = x[i]", "    y[0] = x[i] * 2.0"],
        ["for i in range(4):", "    y[2 * i] = x[i]"],
        [
            "for i in range(8):",
            "    y[i] = 0.0",
            "    for k in range(8):",
            "        y[i] = y[i] * 0.5 + x[k]",
        ],
    ],
)
def test_loops_whose_order_matters_have_no_normal_form(lines):
    with pytest.raises(NotApplicable):
        normal_form(parsed(dict.fromkeys("xy", ((8,), "float32")), lines))
