import re

import pytest
from tvm import s_tir, sym, te, tirx, topi

from search_spaces import ir
from search_spaces.cpu.contraction import ContractionSpace
from search_spaces.cpu.hardware import host_cpu, parse_cpu
from search_spaces.cpu.target import CpuTarget
from search_spaces.errors import NotApplicable, Rejected
from search_spaces.space import realize
from search_spaces.task import Task

HOST = CpuTarget(host_cpu(), threads=1)


def first_guess(task, target=HOST):
    space = ContractionSpace(task, target)
    return space, next(iter(space.first_guesses()))


def assembly(task, cpu):
    target = CpuTarget(parse_cpu(cpu), threads=1)
    _, program = realize(*first_guess(task, target))
    return target.build({"kernel": program.kernel}).inspect_source("asm")


def dense(layout, dtype="int8"):
    a = te.placeholder((24, 64), dtype)
    b = te.placeholder((64, 48) if layout == "kn" else (48, 64), dtype)
    k = te.reduce_axis((0, 64))

    def product(i, j):
        weight = b[k, j] if layout == "kn" else b[j, k]
        return te.sum(a[i, k].astype("int32") * weight.astype("int32"), k)

    return Task.of(te.create_prim_func([a, b, te.compute((24, 48), product)]), [1])


@pytest.mark.parametrize("sizes", ["m=1,n=1000,k=512", "m=17,n=33,k=65", "m=127,n=509,k=251"])
def test_odd_shapes_are_right_and_vectorized(sizes, task_of, check_point):
    task = task_of(f"matmul:{sizes}")
    check_point(*first_guess(task))
    counts = re.findall(r"vfmadd\d+(ps|ss)", assembly(task, "haswell"))
    assert counts.count("ps") > counts.count("ss")


@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [("skylake-avx512", r"vfmadd.*%zmm2\d"), ("haswell", r"vfmadd.*%ymm"), ("cortex-a76", r"fmla")],
)
def test_lanes_and_registers_come_from_the_target(cpu, instruction, task_of):
    assert re.search(instruction, assembly(task_of("matmul:m=96,n=192,k=64"), cpu))


@pytest.mark.parametrize("layout", ["kn", "nk"])
@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [
        ("cascadelake", r"vpdpbusd.*%zmm"),
        ("alderlake", r"vpdpbusd.*%ymm"),
        ("skylake-avx512", r"vpmaddwd.*%zmm"),
        ("znver3", r"vpmaddwd.*%ymm"),
        ("cortex-a76", r"sdot"),
    ],
)
def test_int8_is_tensorized(cpu, instruction, layout):
    assert re.search(instruction, assembly(dense(layout), cpu))


@pytest.mark.parametrize("spec", ["matmul:m=5,n=21,k=30", "conv2d:c=5,h=6,w=7,k=18,r=3,pad=1"])
def test_the_unsigned_offset_is_corrected_exactly(spec, task_of, check_point):
    """VNNI's rewrite is run without its instruction, so that any CPU can check it."""
    task = task_of(f"{spec},dtype=int8")
    space, point = first_guess(task, CpuTarget(parse_cpu("cascadelake"), threads=1))
    assert space.variant(point).name == "u8_offset"
    space.target, space.schedule = HOST, lambda builder, params: None
    check_point(space, point)


def test_the_same_tensor_twice(check_point):
    x = te.placeholder((2, 20, 24))
    check_point(*first_guess(Task.of(te.create_prim_func([x, topi.nn.batch_matmul(x, x)]))))


@pytest.mark.parametrize("side_first", [True, False])
def test_an_epilogue_may_read_another_stage(side_first, check_point):
    a, b = te.placeholder((20, 24)), te.placeholder((24, 16))
    terms = [topi.sum(a, axis=1, keepdims=True), topi.matmul(a, b)][:: 1 if side_first else -1]
    check_point(*first_guess(Task.of(te.create_prim_func([a, b, terms[0] + terms[1]]), [1])))


def test_an_operand_that_is_copied_may_have_other_readers(check_point):
    a, b = te.placeholder((24, 24)), te.placeholder((24, 24))
    space, point = first_guess(Task.of(te.create_prim_func([a, b, topi.matmul(a, b) + a * b])))
    for axes in space.parameters["axes"]:
        check_point(
            space, space.normalize({**point, "axes": axes, "left": "block", "right": "block"})
        )


@pytest.mark.parametrize("sizes", ["n=1100,k=1024", "n=2050,k=1024,dtype=int8"])
def test_the_next_panel_of_large_weights_can_be_prefetched(sizes, task_of, check_point):
    space, point = first_guess(task_of(f"matmul:m=25,{sizes}"))
    blocks = {"axes": "0x1", "rows": 4, "order": "columns", "row_block": 8, "column_block": 8}
    module = check_point(space, space.normalize({**point, **blocks, "prefetch": True}))
    assert "llvm.prefetch" in module.inspect_source("ll")


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("sizes", ["n=10,k=256", "n=50,k=201,bias=1", "n=64,k=100,const_b=0"])
def test_the_first_guess_prefetches_the_rows_of_a_tall_input(sizes, threads, task_of, check_point):
    rows = host_cpu().l2_bytes // 100 + 1
    space, point = first_guess(task_of(f"matmul:m={rows},{sizes}"), CpuTarget(host_cpu(), threads))
    assert "llvm.prefetch" in check_point(space, point).inspect_source("ll")


def test_the_pixels_of_a_large_image_are_prefetched(task_of, check_point):
    height = host_cpu().l2_bytes // 5000 + 1
    space, point = first_guess(task_of(f"conv2d:c=72,h={height},w=37,k=24,r=1,layout=nhwc,relu=1"))
    assert "llvm.prefetch" in check_point(space, point).inspect_source("ll")


def test_an_input_that_the_cache_holds_is_not_prefetched(task_of):
    space, point = first_guess(task_of("matmul:m=60,n=10,k=256"))
    assert not space.normalize({**point, "order": "rows", "prefetch": True})["prefetch"]


def test_short_sums_get_a_smaller_tile_than_long_ones(task_of):
    target = CpuTarget(parse_cpu("znver3"), threads=1)
    short, long = (first_guess(task_of(f"matmul:m=1200,n=96,k={k}"), target)[1] for k in (16, 128))
    assert short["rows"] * short["vectors"] < long["rows"] * long["vectors"]


def test_pointwise_groups_go_through_a_large_image_once(task_of):
    task = task_of("conv2d:c=64,h=60,w=80,k=64,r=1,groups=4,layout=nhwc")
    _, point = first_guess(task, CpuTarget(parse_cpu("znver3"), threads=1))
    assert point["order"] == "rows" and point["row_block"] * point["rows"] <= 32


def test_weights_are_packed_outside_the_kernel(task_of):
    _, program = realize(*first_guess(task_of("conv2d:c=16,h=8,w=8,k=32,r=3,bias=1")))
    assert (program.prepare_inputs, program.kernel_inputs) == ((1,), (0, 2))


def test_a_tile_larger_than_the_registers_is_rejected_unbuilt(task_of):
    space, point = first_guess(task_of("matmul:m=64,n=256,k=64"))
    with pytest.raises(Rejected, match="registers"):
        space.check({**point, "rows": 14, "vectors": 4})


def test_it_says_why_it_does_not_apply(task_of):
    with pytest.raises(NotApplicable, match="no block is a sum of products"):
        ContractionSpace(task_of("add:m=8,n=8"), HOST)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_split_by_rows_is_one_parallel_loop_with_even_shares(dtype, task_of, check_point):
    task = task_of(f"conv2d:c=16,h=14,w=14,k=64,r=3,pad=1,layout=nhwc,dtype={dtype}")
    space, guess = first_guess(task, CpuTarget(host_cpu(), threads=2))
    by_channels = {"axes": "2x3", "order": "columns", "vectors": 1, "column_block": 1}
    point = space.normalize({**guess, **by_channels, "left": "whole", "row_block": 1024})
    split = space.split_by_rows(point)
    assert split != point and space.split_by_rows(split) == split
    (blocks,) = re.findall(
        r"T\.parallel\((?:T.int64\()?(\d+)", realize(space, split)[1].kernel.script()
    )
    assert split["left"] == "block" and int(blocks) % 2 == 0
    check_point(space, split)
    assert ContractionSpace(task, HOST).split_by_rows({**point, "parallel": False}) is None


def test_a_split_by_rows_takes_all_groups_of_a_band_together(task_of, check_point):
    task = task_of("conv2d:c=32,h=8,w=8,k=64,r=3,groups=4,layout=nhwc")
    space = ContractionSpace(task, CpuTarget(host_cpu(), threads=2))
    point = {**next(space.first_guesses()), "axes": "2x3", "order": "columns", "row_block": 3}
    split = space.split_by_rows(point)
    assert split["order"] == "rows"
    (nest,) = ir.statements_of(realize(space, split)[1].kernel.body.block.body)
    group, row, *_ = ir.collect(nest, s_tir.SBlockRealize)[-1].iter_values
    ends = {loop.loop_var: loop.extent - 1 for loop in ir.collect(nest, tirx.For)}
    ends[nest.loop_var] = nest.extent // 2 - 1  # where the first thread stops
    assert [int(sym.Analyzer().simplify(ir.substitute(at, ends))) for at in (group, row)] == [3, 2]
    check_point(space, split)


def test_a_matrix_whose_rows_share_cache_sets_is_copied_in_narrow_panels(task_of):
    task = task_of("matmul:m=512,n=512,k=512,const_b=0")
    _, guess = first_guess(task, CpuTarget(parse_cpu("haswell"), threads=1))
    assert guess["right"] == "block" and guess["column_block"] <= 2
