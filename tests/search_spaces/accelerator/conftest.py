import functools
import tomllib
from pathlib import Path

import pytest

from search_spaces.accelerator.description import Description
from search_spaces.accelerator.reading import presets
from search_spaces.accelerator.target import AcceleratorTarget
from search_spaces.space import realize
from search_spaces.task import Task
from tuner.checking.host_arrays import check_program
from tuner.checking.reference import expect, make_inputs
from tuner.exporting.program_check import Built, functions_of
from tuner.measure.accelerator.library import AcceleratorLibrary
from tuner.measure.accelerator.toolchain import Toolchain
from tuner.schedules.spaces import SpaceOptions
from tuner.workloads.loading import load_workload

STRICT = ("gcc", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror")


class Machine:
    """An accelerator with its simulator. Any warning from the C compiler is an error."""

    def __init__(self, table):
        self.description = Description.model_validate(table)
        self.target = AcceleratorTarget(self.description)

    @staticmethod
    def preset_table(name):
        return tomllib.loads(presets()[name].read_text())

    @functools.cached_property
    def toolchain(self):
        return Toolchain.with_simulator(STRICT, self.description)

    def select(self, workload):
        task = workload if isinstance(workload, Task) else load_workload(workload, {}).tasks[0].task
        return SpaceOptions.parse("auto", self.target).select([task], self.target)[0]

    def space(self, workload):
        return next(iter(self.select(workload).chosen.values()))

    @staticmethod
    def any_point(space, random):
        choices = space.parameters.items()
        points = [{name: random.choice(each) for name, each in choices} for _ in range(99)]
        return space.legal_points(points)[0]

    def run(self, space, params, inputs=None):
        """The simulated cycles of a point and its outputs, which must equal the reference's."""
        _, program = realize(space, params)
        library = AcceleratorLibrary(self.toolchain.library(functions_of([program])))
        cycles = []
        module = {
            name: lambda *tensors, name=name: cycles.append(library.cost(name, tensors))
            for name in functions_of([program])
        }
        inputs = inputs or make_inputs(space.task, 7)
        expected = expect(space.task, inputs)
        outputs = check_program(program, Built(module, 0, program).function, inputs, expected)
        return cycles[-1], list(outputs.values())


@pytest.fixture(scope="session")
def machine():
    return Machine


@pytest.fixture(scope="session")
def gemmini():
    return Machine(Machine.preset_table("gemmini"))


@pytest.fixture(scope="session")
def vta():
    return Machine(Machine.preset_table("vta"))


@pytest.fixture(scope="session")
def rocc():
    return Machine(Machine.preset_table("gemmini-rocc"))


@pytest.fixture(scope="session")
def npu():
    return Machine(tomllib.loads((Path(__file__).parents[3] / "examples/npu.toml").read_text()))
