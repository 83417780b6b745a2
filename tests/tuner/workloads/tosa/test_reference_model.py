"""TOSA operators and models against the TOSA reference model, which TUNER_TOSA_TOOLS locates."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tuner.workloads.loading import load_workload

NAMES = {"int8": "i8", "int16": "i16", "int32": "i32", "float32": "f32", "bool": "i1"}
seeds, few = st.integers(0, 2**31), settings(max_examples=8)


@pytest.fixture(scope="module")
def tools():
    if not (folder := os.environ.get("TUNER_TOSA_TOOLS")):
        reason = "set TUNER_TOSA_TOOLS to the bin folder of an environment that has tosa-tools"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return Path(folder).absolute()


@pytest.fixture(scope="module")
def matches_reference(tools, tmp_path_factory, evaluated, random_inputs):
    folder = tmp_path_factory.mktemp("tosa")

    def call(tool, *arguments):
        done = subprocess.run(
            [tools / tool, *arguments], cwd=folder, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr

    def check(text, *inputs, ours=None, run=evaluated):
        """`ours` is the same model in another spelling."""
        (folder / "model.mlir").write_text(text)
        workload = load_workload(ours or folder / "model.mlir", {})
        inputs = inputs or random_inputs(workload)
        found = run(workload, *inputs)
        names = [f"TosaInput_{i}" for i in range(len(inputs))]
        results = [f"TosaOutput_{i}" for i in range(len(found))]
        for name, x in zip(names, inputs, strict=True):
            np.save(folder / name, x)
        description = {"tosa_file": "model.tosa", "ifm_name": names, "ofm_name": results}
        description["ifm_file"] = [f"{name}.npy" for name in names]
        description["ofm_file"] = [f"{name}.npy" for name in results]
        (folder / "desc.json").write_text(json.dumps(description))
        call("tosa-translate", "--serialize", "model.mlir", "-o", "model.tosa")
        call("tosa_reference_model", "--test_desc", "desc.json")
        for result, file in zip(found, description["ofm_file"], strict=True):
            tolerance = 1e-5 * (result.dtype.kind == "f")
            np.testing.assert_allclose(result, np.load(folder / file), tolerance, tolerance)
        return workload

    return check


class Function:
    """Writes the newest spelling. A value is (name, type), and an array is a constant."""

    def __init__(self, seed):
        self.rng, self.parameters, self.lines = np.random.default_rng(seed), [], []

    def values(self, shape, dtype="int8"):
        limits = np.iinfo(dtype)
        return self.rng.integers(limits.min, limits.max + 1, shape, dtype)

    def input(self, shape, dtype="int8"):
        self.parameters.append((f"%x{len(self.parameters)}", self.type(shape, dtype)))
        return self.parameters[-1]

    def type(self, shape, dtype):
        return f"tensor<{''.join(f'{n}x' for n in shape)}{NAMES[str(dtype)]}>"

    def op(self, name, operands, attributes, shape, dtype="int8"):
        names, types = zip(*map(self._operand, operands), strict=True)
        head = f"tosa.{name} {', '.join(names)} {attributes} : ({', '.join(types)})"
        return self._line(head, self.type(shape, dtype))

    def rescale(self, x, shape, shifts, mode="DOUBLE", zeros=(0, 0), types=("int32", "int8")):
        multipliers = self.rng.integers(2**30, 2**31, len(shifts), "int32")
        zeros = [np.array([zero], dtype) for zero, dtype in zip(zeros, types, strict=True)]
        flags = (
            f"scale32(true) rounding_mode<{mode}_ROUND> per_channel({str(len(shifts) > 1).lower()})"
        )
        flags += " input_unsigned(false) output_unsigned(false)"
        return self.op("rescale", [x, multipliers, np.int8(shifts), *zeros], flags, shape, types[1])

    def text(self, *results):
        names, types = (", ".join(part) for part in zip(*results, strict=True))
        parameters = ", ".join(map(": ".join, self.parameters))
        head = f"func.func @main({parameters}) -> ({types}) {{"
        return "\n".join([head, *self.lines, f"return {names} : {types}", "}"])

    def _operand(self, x):
        if isinstance(x, list):
            head = f"tosa.const_shape values(dense<{x}> : tensor<{len(x)}xindex>) : ()"
            return self._line(head, f"!tosa.shape<{len(x)}>")
        if isinstance(x, np.ndarray):
            kind = self.type(x.shape, x.dtype)
            return self._line(
                f'tosa.const values(dense<"0x{x.tobytes().hex()}"> : {kind}) : ()', kind
            )
        return x

    def _line(self, head, kind):
        self.lines.append(f"%{len(self.lines)} = {head} -> {kind}")
        return f"%{len(self.lines) - 1}", kind


@few
@given(seeds, st.booleans(), st.sampled_from(["SINGLE", "DOUBLE"]))
def test_convolutions(matches_reference, seed, is_depthwise, mode):
    f, shape = Function(seed), (2, 5, 9, 6)
    name, sizes = ("depthwise_conv2d", (3, 2, 3, 2)) if is_depthwise else ("conv2d", (6, 3, 2, 3))
    operands = [f.input((2, 9, 8, 3)), f.values(sizes), f.values(6, "int16").astype("int32")]
    window = "pad([0, 2, 1, 2]) stride([2, 1]) dilation([1, 2]) acc_type(i32)"
    sums = f.op(name, [*operands, f.values(1), f.values(1)], window, shape, "int32")
    y = f.rescale(sums, shape, f.rng.integers(37, 42, 6), mode, (0, f.values(())))
    y = f.op("clamp", [y], "min_val(-100 : i8) max_val(120 : i8)", shape)
    matches_reference(f.text(y, sums))


@few
@given(seeds, st.sampled_from(["SINGLE", "DOUBLE"]), st.sampled_from(["int8", "int16", "int32"]))
def test_rescale(matches_reference, seed, mode, target):
    f, shape = Function(seed), (256, 8)
    results = [
        f.rescale(
            f.input(shape, source), shape, f.rng.integers(*shifts, 8), mode, zeros, (source, target)
        )
        for source, shifts, zeros in (
            ("int8", (12, 36), (f.values(()), 5 * (target == "int8"))),
            ("int16", (28, 44), (0, 0)),
            ("int32", (30, 36), (0, 0)),
        )
    ]
    matches_reference(f.text(*results))


@few
@given(seeds, st.sampled_from(["add", "sub"]), st.sampled_from(["SINGLE", "DOUBLE"]))
def test_a_sum_of_rescaled_bytes_is_one_task(matches_reference, seed, name, mode):
    f, shape = Function(seed), (256, 256)
    terms = [
        f.rescale(f.input(shape), shape, [12], mode, (f.values(()), 0), ("int8", "int32"))
        for _ in "ab"
    ]
    total = f.rescale(f.op(name, terms, "", shape, "int32"), shape, [50], mode, (0, 7))
    pairs = np.meshgrid(*[np.arange(-128, 128, dtype="int8")] * 2)
    assert len(matches_reference(f.text(total), *pairs).tasks) == 1


@few
@given(seeds)
def test_products_pooling_and_tables(matches_reference, seed):
    f = Function(seed)
    a, b, image = f.input((2, 5, 7)), f.input((2, 7, 3)), f.input((1, 7, 6, 4))
    window, pooled = "kernel([3, 2]) stride([2, 1]) pad([1, 1, 0, 1])", (1, 4, 6, 4)
    results = [
        f.op("matmul", [a, right, f.values(1), f.values(1)], "", (2, 5, 3), "int32")
        for right in (b, f.values((2, 7, 3)))
    ]
    table = f.values(513, "int16") // 2
    results += [
        f.op("avg_pool2d", [image, f.values(1), f.values(1)], f"{window} acc_type(i32)", pooled),
        f.op("max_pool2d", [image], window, pooled),
        f.op("table", [a, f.values(256)], "", (2, 5, 7)),
        f.op("table", [f.input((99,), "int16"), table], "", (99,), "int32"),
        f.op("negate", [a, f.values(1), f.values(1)], "", (2, 5, 7)),
    ]
    matches_reference(f.text(*results))


@few
@given(seeds)
def test_elementwise_operators_and_moves(matches_reference, seed):
    f, shape = Function(seed), (4, 6)
    a, b = f.input(shape, "int32"), f.input((1, 6), "int32")
    places = f.rng.integers(0, 20, shape, "int32")

    def op(name, operands, attributes="", shape=shape, dtype="int32"):
        return f.op(name, operands, attributes, shape, dtype)

    names = ("add", "sub", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor")
    results = [op(name, [a, b]) for name in names]
    results += [op(name, [a]) for name in ("abs", "clz", "bitwise_not")]
    results += [op(f"logical_{side}_shift", [a, places]) for side in ("left", "right")]
    results += [op("arithmetic_right_shift", [a, places], f"round({r})") for r in ("true", "false")]
    results += [op("mul", [a, b, np.int8([shift])]) for shift in (0, 5)]
    results += [op(f"reduce_{how}", [a], "axis(0)", (1, 6)) for how in ("sum", "max", "min")]
    results += [op("cast", [a], dtype=dtype) for dtype in ("int8", "float32")]
    results += [
        op("select", [op("greater", [a, b], dtype="bool"), a, places]),
        op("pad", [a, [1, 0, 2, 1], np.int32([9])], shape=(5, 9)),
        op("slice", [a, [1, 2], [2, 3]], shape=(2, 3)),
        op("concat", [a, b], "axis(0)", (5, 6)),
        op("reverse", [a], "axis(1)"),
        op("tile", [b, [3, 2]], shape=(3, 12)),
        op("reshape", [op("transpose", [a], "perms([1, 0])", (6, 4)), [3, 8]], shape=(3, 8)),
    ]
    matches_reference(f.text(*results))


def test_float_layers(matches_reference):
    f, shape, zero = Function(0), (1, 4, 4, 2), np.float32([0])
    weights = [f.rng.standard_normal(sizes, "float32") for sizes in ((2, 3, 3, 3), 2)]
    window = "pad([1, 1, 1, 1]) stride([1, 1]) dilation([1, 1]) acc_type(f32)"
    x = f.op(
        "conv2d", [f.input((1, 4, 4, 3), "float32"), *weights, zero, zero], window, shape, "float32"
    )
    window = "kernel([2, 2]) stride([1, 1]) pad([1, 0, 0, 1]) acc_type(f32)"
    x = f.op("avg_pool2d", [x, zero, zero], window, shape, "float32")
    x = f.op("clamp", [x], "min_val(0.5 : f32) max_val(0x7F800000 : f32)", shape, "float32")
    names = ("ceil", "erf", "exp", "floor", "log", "reciprocal", "rsqrt", "sigmoid", "tanh")
    matches_reference(f.text(*(f.op(name, [x], "", shape, "float32") for name in names)))


@pytest.mark.parametrize("name", ["kws_int8", "kws_int8_newest_syntax", "resnet8_int8"])
def test_real_models(matches_reference, tools, test_data, name):
    folder = test_data / "models" / "tosa"
    if name == "resnet8_int8":
        command = [tools / "tosa-translate", "--deserialize", folder / f"{name}.tosa"]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    else:
        text = (folder / "kws_int8_newest_syntax.mlir").read_text().replace("?", "1")
        text = re.sub(r"dense<\[-1,", "dense<[1,", text)
    matches_reference(text, ours=folder / f"{name}.mlir")


@pytest.mark.parametrize("mode", ["PROPAGATE", "IGNORE"])
def test_nan_and_infinity(matches_reference, run_lowered, mode):
    f, shape, nan = Function(0), (1, 4, 4, 2), f"nan_mode<{mode}>"
    x, y = f.input(shape, "float32"), f.input(shape, "float32")
    bounds = "min_val(-1.0 : f32) max_val(2.0 : f32)"
    widest = "min_val(0xFF800000 : f32) max_val(0x7F800000 : f32)"
    window = "kernel([1, 2]) stride([1, 2]) pad([0, 0, 0, 0])"
    results = [
        *(f.op("clamp", [x], f"{each} {nan}", shape, "float32") for each in (bounds, widest)),
        *(f.op(name, [x, y], nan, shape, "float32") for name in ("maximum", "minimum")),
        *(
            f.op(name, [x], f"axis(3) {nan}", (1, 4, 4, 1), "float32")
            for name in ("reduce_max", "reduce_min")
        ),
        f.op("max_pool2d", [x], f"{window} {nan}", (1, 4, 2, 2), "float32"),
    ]
    values = np.float32([np.nan, -np.inf, np.inf, 0.5])
    pairs = np.stack(np.meshgrid(values, values), -1)[None]
    matches_reference(f.text(*results), pairs, pairs[..., ::-1].copy(), run=run_lowered)
