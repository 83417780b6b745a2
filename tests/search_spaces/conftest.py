import numpy as np
import pytest
import tvm
from tvm import te

from search_spaces import ir
from search_spaces.space import realize
from search_spaces.task import Task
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


@pytest.fixture(scope="session")
def narrow_task():
    """Matmuls of narrow weights with a bias, spelled as users of several formats would."""

    def build(kind, m, n, k, block=32):
        def constant(name, dtype, *shape):
            constants.append(te.placeholder(shape, dtype, name))
            return constants[-1]

        constants, blocks, r = [], -(-k // block), te.reduce_axis((0, k), "r")
        data_type = {"seven_bits": "uint8", "signed_seven_bits": "int8", "blocks": "int8"}
        data_type |= {"byte_blocks": "int8", "blocks_with_zeros": "int8", "full_range": "uint8"}
        inputs = [x := te.placeholder((m, k), data_type.get(kind, "float32"), "x")]
        if "seven_bits" in kind or kind == "full_range":
            w, limit = constant("w", "int8", k, n), 65 if kind == "full_range" else 64

            def term(i, j):
                weight = te.max(te.min(w[r, j].astype("int32"), limit), -limit)
                return x[i, r].astype("int32") * weight
        else:
            scales = constant("scales", "float16" if kind == "words" else "float32", n, blocks)
            if kind == "words":  # eight weights of a column in each int32, as GPTQ packs them
                w = constant("w", "uint32", -(-k // 8), n)

                def code(j, c):
                    return (w[c // 8, j] >> (c % 8 * 4).astype("uint32") & 15).astype("int32") - 7
            elif "byte" in kind:
                w = constant("w", "int8", n, k)

                def code(j, c):
                    return w[j, c]
            else:
                w = constant("w", "uint8", n, -(-k // 2))
                zeros = constant("zeros", "uint8", n, -(-blocks // 2)) if "zeros" in kind else None

                def nibble(packed, j, c):
                    return packed[j, c // 2].astype("int32") >> c % 2 * 4 & 15

                def code(j, c):
                    return nibble(w, j, c) - (8 if zeros is None else nibble(zeros, j, c // block))

            def element(j, c):
                return code(j, c).astype("float32") * scales[j, c // block].astype("float32")

            weights = te.compute((n, k), element, "dequantize")
            if x.dtype == "int8":
                inputs.append(steps := te.placeholder((m, blocks), "float32", "steps"))

            def term(i, j):
                datum = x[i, r].astype("float32")
                return (datum * steps[i, r // block] if x.dtype == "int8" else datum) * weights[
                    j, r
                ]

        sums = te.compute((m, n), lambda i, j: te.sum(term(i, j), r), "sums")
        bias = constant("bias", str(sums.dtype), n)
        out = te.compute((m, n), lambda i, j: sums[i, j] + bias[j], "out")
        func = te.create_prim_func([*inputs, *constants, out])
        return Task.of(func, range(len(inputs), len(inputs) + len(constants)))

    return build
