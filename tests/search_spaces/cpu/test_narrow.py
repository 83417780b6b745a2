"""Matmuls of packed weights equal NumPy at any point, and keep their weights packed."""

import math
import random
import re

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import te

from search_spaces import ir
from search_spaces.cpu.contraction import ContractionSpace
from search_spaces.cpu.hardware import host_cpu, parse_cpu
from search_spaces.cpu.narrow import NarrowSpace
from search_spaces.cpu.target import CpuTarget
from search_spaces.errors import NotApplicable
from search_spaces.space import realize
from search_spaces.task import Task
from tuner.search.points import Points

HOST = CpuTarget(host_cpu(), threads=2)
KINDS = [
    *("nibbles", "nibbles_with_zeros", "words", "bytes"),
    *("blocks", "blocks_with_zeros", "byte_blocks", "seven_bits", "signed_seven_bits"),
]


def first_program(task, target):
    space = NarrowSpace(task, target)
    return realize(space, next(space.first_guesses()))[1]


@pytest.mark.parametrize("sizes", [(1, 40, 96, 32), (11, 21, 75, 16)])
@pytest.mark.parametrize("kind", KINDS)
def test_the_first_guess_and_a_random_point_are_right(kind, sizes, narrow_task, check_point):
    space = NarrowSpace(narrow_task(kind, *sizes), HOST)
    check_point(space, next(space.first_guesses()))
    check_point(space, next(Points(space).unseen(set(), random.Random(f"{kind}{sizes}"))))


@pytest.mark.parametrize("step", [16, 32])
@pytest.mark.parametrize("kind", ["nibbles", "blocks", "seven_bits"])
def test_threads_share_the_copy_of_many_rows(kind, step, narrow_task, check_point):
    space = NarrowSpace(narrow_task(kind, 503, 3, 256), HOST)
    check_point(space, {**next(space.first_guesses()), "step": step, "parallel": True})


@pytest.mark.parametrize("kind", ["blocks_with_zeros", "seven_bits"])
def test_all_points_pack_the_weights_alike(kind, narrow_task):
    space = NarrowSpace(narrow_task(kind, 3, 37, 75), HOST)
    points = (
        {**next(space.first_guesses()), "vectors": v, "step": s} for v, s in ((1, 8), (2, 32))
    )
    assert tvm_ffi.structural_equal(*(realize(space, point)[1].prepare for point in points))


def test_the_library_holds_half_a_byte_for_each_weight(narrow_task):
    program = first_program(narrow_task("words", 4, 192, 256), HOST)
    sizes = [
        math.prod(ir.shape_of(each)) * ir.bytes_per_element(ir.dtype_of(each))
        for each in program.prepared
    ]
    assert sizes == [192 * 256 // 2, 192 * 256 // 32 * 2]
    assert len(program.kernel_inputs) == 2  # the data and the bias


@pytest.mark.parametrize("kind", ["seven_bits", "signed_seven_bits"])
def test_sums_are_exact_at_the_ends_of_both_ranges(kind, narrow_task):
    task = narrow_task(kind, 16, 256, 8)
    program, limits = first_program(task, HOST), np.iinfo(ir.dtype_of(task.func.params[0]))
    bits = np.arange(256) >> np.arange(8)[:, None] & 1
    w = np.where(bits, 64, -64).astype("int8")
    x = np.where(bits.T[::17], limits.max, limits.min).astype(limits.dtype)
    module = HOST.build({"prepare": program.prepare, "kernel": program.kernel})
    prepared = [tvm.runtime.empty(ir.shape_of(b), ir.dtype_of(b)) for b in program.prepared]
    module["prepare"](tvm.runtime.tensor(w), *prepared)
    out = tvm.runtime.empty((16, 256), "int32")
    module["kernel"](*map(tvm.runtime.tensor, (x, np.zeros(256, "int32"))), *prepared, out)
    assert np.array_equal(out.numpy(), x.astype("int32") @ w)


def test_weights_whose_bound_is_too_wide_are_left_to_another_space(narrow_task):
    with pytest.raises(NotApplicable, match="between -64 and 64"):
        NarrowSpace(narrow_task("full_range", 4, 16, 32), HOST)


def test_a_sum_over_blocks_with_a_batch_and_a_transposed_result(check_point):
    x, w = te.placeholder((2, 5, 3, 16), "float32"), te.placeholder((3, 16, 24), "uint8")
    scales, zeros = (te.placeholder((3, 24), "float32") for _ in range(2))
    b, e = te.reduce_axis((0, 3)), te.reduce_axis((0, 16))

    def total(n, j, i):
        weight = scales[b, j] * (w[b, e, j].astype("float32") - zeros[b, j])
        return te.sum(weight * x[n, i, b, e], [b, e])

    func = te.create_prim_func([x, w, scales, zeros, te.compute((2, 24, 5), total)])
    space = NarrowSpace(Task.of(func, [1, 2, 3]), HOST)
    check_point(space, next(space.first_guesses()))


@pytest.mark.parametrize("kind", ["blocks", "seven_bits"])
@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [
        ("znver3", "vpmaddubsw"),
        ("skylake-avx512", "vpmaddubsw"),
        ("alderlake", "vpdpbusd"),
        ("znver4", "vpdpbusd"),
        ("cortex-a76", "sdot"),
    ],
)
def test_bytes_are_multiplied_by_the_instruction_of_each_cpu(cpu, instruction, kind, narrow_task):
    target = CpuTarget(parse_cpu(cpu), threads=1)
    program = first_program(narrow_task(kind, 8, 16, 32), target)
    assert f"\t{instruction}\t" in target.build({"f": program.kernel}).inspect_source("s")


@pytest.mark.parametrize("rows", [1, 19])
@pytest.mark.parametrize("sums", ["float32", None])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_are_converted_in_registers_and_summed_in_float32(dtype, sums, rows, check_point):
    x, w, k = (
        te.placeholder((rows, 64), dtype),
        te.placeholder((64, 24), dtype),
        te.reduce_axis((0, 64)),
    )

    def total(i, j):
        return te.sum(x[i, k].astype(sums or dtype) * w[k, j].astype(sums or dtype), k)

    func = te.create_prim_func([x, w, te.compute((rows, 24), total)])
    space = ContractionSpace(Task.of(func, [1]), HOST)
    point = next(space.first_guesses())
    code = check_point(space, point).inspect_source("ll")
    assert set(re.findall(r"fmuladd\.v\d+(\w+)", code)) == {"f32"}
    assert [ir.dtype_of(each) for each in realize(space, point)[1].prepared] == [dtype]


@pytest.mark.parametrize("space_type", [NarrowSpace, ContractionSpace])
@pytest.mark.parametrize("order", ["columns", "rows"])
def test_the_result_may_be_summarized_in_the_same_task(space_type, order, check_point):
    x, w = te.placeholder((21, 32), "uint8"), te.placeholder((32, 75), "int8")
    k, row = te.reduce_axis((0, 32)), te.reduce_axis((0, 21))

    def term(i, j):
        return x[i, k].astype("int32") * te.max(te.min(w[k, j].astype("int32"), 64), -64)

    sums = te.compute((21, 75), lambda i, j: te.sum(term(i, j), k))
    y = te.compute((21, 75), lambda i, j: sums[i, j].astype("float32"))
    peaks = te.compute((75,), lambda j: te.max(y[row, j], row))
    space = space_type(Task.of(te.create_prim_func([x, w, y, peaks]), [1]), HOST)
    point = {**next(space.first_guesses()), "order": order, "row_block": 8, "parallel": True}
    check_point(space, space.normalize(point))
