import numpy as np
import pytest
import tvm

from search_spaces import ir
from search_spaces.space import realize
from tuner.checking.arrays import GuardedArray
from tuner.checking.reference import expect, make_inputs
from tuner.workloads.loading import load_workload


@pytest.fixture(scope="session")
def task_of():
    def load(workload):
        (distinct,) = load_workload(workload, {}).tasks
        return distinct.task

    return load


@pytest.fixture(scope="session")
def check_point():
    """Asserts that a point, replayed from its stored form, computes what NumPy does."""

    def check(space, params):
        task, target = space.task, space.target
        candidate, _ = realize(space, params)
        program = candidate.program(task, target)
        inputs = make_inputs(task, seed=0)
        expected = expect(task, inputs)
        arrays = {i: GuardedArray.holding(a) for i, a in {**inputs, **expected.poison}.items()}
        prepared = [
            tvm.runtime.tensor(np.full(ir.shape_of(buffer), 77, ir.dtype_of(buffer)))
            for buffer in program.prepared
        ]
        functions = {"kernel": program.kernel} | ({"prepare": program.prepare} if prepared else {})
        module = target.build(functions)
        if prepared:
            module["prepare"](*(arrays[i].tensor for i in program.prepare_inputs), *prepared)
        module["kernel"](
            *(arrays[i].tensor for i in program.kernel_inputs),
            *prepared,
            *(arrays[i].tensor for i in program.outputs),
        )
        outputs = {i: arrays[i].array for i in program.outputs}
        assert expected.mismatch(outputs, error_factor=candidate.variant.error_factor) is None
        assert not any(array.breach() for array in arrays.values())
        return module

    return check
