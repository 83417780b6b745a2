"""Kernels for CPUs that this machine is not, run under qemu-user, equal NumPy."""

import functools
import os
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm

from search_spaces import ir
from search_spaces.cpu.contraction import ContractionSpace
from search_spaces.cpu.hardware import parse_cpu
from search_spaces.cpu.narrow import NarrowSpace
from search_spaces.cpu.target import CpuTarget
from search_spaces.space import realize
from tuner.checking.reference import expect, make_inputs
from tuner.measure.remote.linker import Linker
from tuner.search.points import Points

# LLVM's name for a CPU, and qemu's for one that has no more instructions than it.
CPUS = {
    "cortex-a76": "cortex-a76",
    "cortex-a53": "cortex-a53",
    "sifive-u74": "rv64",
    "nehalem": "Nehalem",
}
WORKLOADS = [
    "matmul:m=17,n=33,k=65,bias=1,relu=1",
    "conv2d:c=5,h=9,w=7,k=19,r=3,pad=1,stride=2,bias=1",
    "matmul:m=17,n=33,k=65,bias=1,dtype=int8",
    "conv2d:c=6,h=5,w=7,k=10,r=3,pad=1,layout=nhwc,dtype=int8",
]


@pytest.fixture(scope="session")
def caller_for(tmp_path_factory):
    @functools.cache
    def build(architecture):
        compiler = f"{architecture}-linux-gnu-gcc"
        if not (shutil.which(compiler) and shutil.which(f"qemu-{architecture}")):
            missing = pytest.fail if os.environ.get("CI") else pytest.skip
            missing(f"needs qemu-user and {compiler}")
        program = tmp_path_factory.mktemp(architecture) / "call"
        source = Path(__file__).with_name("call_function.c")
        command = [compiler, "-rdynamic", source, "-o", program, "-Wl,--no-as-needed", "-lm"]
        subprocess.run(command, check=True)
        return program, Linker((compiler,))

    return build


@pytest.fixture
def emulate(caller_for, tmp_path):
    def call(target, func, arrays):
        """The arrays as they are after the call."""
        architecture = target.cpu.architecture
        program, linker = caller_for(architecture)
        (tmp_path / "library.so").write_bytes(linker(target, "f", func))
        command = [f"qemu-{architecture}", "-cpu", CPUS[target.cpu.name]]
        command += ["-L", f"/usr/{architecture}-linux-gnu", program, "./library.so", "__tvm_ffi_f"]
        for i, array in enumerate(arrays):
            array.tofile(tmp_path / str(i))
            kind = tvm.DataType(str(array.dtype))
            command.append(" ".join(map(str, [i, int(kind.type_code), kind.bits, *array.shape])))
        subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
        return [
            np.fromfile(tmp_path / str(i), array.dtype).reshape(array.shape)
            for i, array in enumerate(arrays)
        ]

    return call


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("cpu", CPUS)
def test_the_first_guess_and_a_random_point_are_right(cpu, workload, task_of, emulate):
    space = ContractionSpace(task_of(workload), CpuTarget(parse_cpu(cpu), threads=2))
    drawn = next(Points(space).unseen(set(), random.Random(cpu + workload)))
    check_points(space, [next(iter(space.first_guesses())), drawn], emulate)


@pytest.mark.parametrize("kind", ["blocks_with_zeros", "byte_blocks", "seven_bits"])
@pytest.mark.parametrize("cpu", CPUS)
def test_packed_weights_are_right(cpu, kind, narrow_task, emulate):
    space = NarrowSpace(narrow_task(kind, 5, 9, 44), CpuTarget(parse_cpu(cpu), threads=1))
    check_points(space, [next(space.first_guesses())], emulate)


def check_points(space, points, emulate):
    task, target = space.task, space.target
    inputs = make_inputs(task, seed=0)
    expected = expect(task, inputs)
    for point in points:
        candidate, program = realize(space, point)
        prepared = [np.full(ir.shape_of(each), 77, ir.dtype_of(each)) for each in program.prepared]
        if program.prepare is not None:
            constants = [inputs[i] for i in program.prepare_inputs]
            prepared = emulate(target, program.prepare, constants + prepared)[len(constants) :]
        arrays = [*(inputs[i] for i in program.kernel_inputs), *prepared]
        after = emulate(target, program.kernel, [*arrays, *expected.poison.values()])
        outputs = dict(zip(expected.poison, after[len(arrays) :], strict=True))
        assert expected.mismatch(outputs, error_factor=candidate.variant.error_factor) is None


@pytest.mark.parametrize(("cpu", "has_it"), [("cortex-a76", True), ("cortex-a53", False)])
def test_int8_uses_the_arm_dot_product_where_there_is_one(cpu, has_it, task_of):
    target = CpuTarget(parse_cpu(cpu), threads=1)
    space = ContractionSpace(task_of(WORKLOADS[2]), target)
    _, program = realize(space, next(iter(space.first_guesses())))
    assert ("\tsdot\t" in target.build({"f": program.kernel}).inspect_source("s")) == has_it
