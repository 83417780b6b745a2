import re

import pytest
import tvm

from tuner.errors import InputError
from tuner.report import peak
from tuner.schedules.targets import open_target


def test_the_loop_does_every_multiply_add_that_is_counted_and_in_registers():
    func = peak._loop(1, 12, "float32", 8, lambda sums, other: sums * other + other)
    target = open_target("haswell", 1).tvm_target
    code = tvm.tirx.build(func.with_attr("global_symbol", "main"), target).inspect_source("asm")
    operands = re.findall(r"vfmadd\w+\s+(.*)", code)
    assert len({each.split()[-1] for each in operands}) == 12
    assert not [each for each in operands if "(" in each]


def test_a_peak_is_measured_for_this_machine():
    measured = peak.measure_peak(open_target("host", 1))
    assert 0 < measured.fp32 < 1e13
    assert measured.int8 is None or 0 < measured.int8 < 1e14


@pytest.mark.parametrize("target", ["gemmini", "generic-rv64"])
def test_none_is_made_up_for_another(target):
    with pytest.raises(InputError, match="cannot be measured"):
        peak.measure_peak(open_target(target, 1))
