import itertools
import re
from types import SimpleNamespace

import numpy as np
import pytest
import tvm

from search_spaces.cpu.dot_products import dot_product_of
from tuner.errors import InputError
from tuner.measure import timing
from tuner.report import peak
from tuner.schedules.targets import open_target


def test_the_loop_does_every_multiply_add_that_is_counted_and_in_registers():
    func = peak._loop(1, 12, "float32", 8, lambda total, other: total * other + other)
    target = open_target("haswell", 1).tvm_target
    code = tvm.tirx.build(func.with_attr("global_symbol", "main"), target).inspect_source("asm")
    operands = re.findall(r"vfmadd\w+\s+(.*)", code)
    assert len({each.split()[-1] for each in operands}) == 12
    assert not [each for each in operands if "(" in each]


def test_the_peak_is_the_counted_operations_over_the_quickest_call(monkeypatch):
    # Each reading is later than the one before by the next of these, so some call takes 1/256 s.
    clock = itertools.accumulate(itertools.cycle([1 / 64, 1 / 256, 1 / 32, 1 / 128, 1 / 64]))
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    target = open_target("host", 1)
    instructions = target.cpu.registers * 3 // 4 * peak._ROUNDS
    measured, dot = peak._measure(target), dot_product_of(target.cpu)
    assert measured.fp32 == 256 * instructions * 2 * (target.cpu.vector_bytes // 4)
    assert measured.int8 == (dot and 256 * instructions * 2 * dot.lanes * dot.group)


def test_every_thread_does_every_round_that_is_counted():
    func = peak._loop(2, 3, "int32", 4, lambda accumulator, other: accumulator + other)
    target = open_target("host", 2).tvm_target
    values = tvm.runtime.tensor(np.ones((2, 16), "int32"))
    tvm.tirx.build(func.with_attr("global_symbol", "main"), target)["main"](values)
    assert values.numpy().tolist() == [[1 + peak._ROUNDS] * 12 + [1] * 4] * 2


@pytest.mark.parametrize("target", ["gemmini", "generic-rv64"])
def test_none_is_made_up_for_another(target):
    with pytest.raises(InputError, match="cannot be measured"):
        peak.measure_peak(open_target(target, 1))
