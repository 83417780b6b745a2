import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from tvm import relax

import tuner
from search_spaces.accelerator.templating import driver_header
from tuner.errors import InputError
from tuner.schedules.targets import open_target

SPEC = "conv2d:c=20,h=9,w=7,k=24,r=3,pad=1,stride=2,bias=1,relu=1,dtype=int8"
FILES = ["Makefile", "conv.c", "conv.h", "driver.h", "sim.c", "test_conv.c"]


def make_test(folder, *settings):
    return subprocess.run(
        ["make", "-sC", folder, "test", *settings], capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    db = tmp_path_factory.mktemp("c") / "tuner.db"
    (task,) = tuner.tune(SPEC, target="gemmini", trials=4, db=db).tasks
    assert (task.device, task.failures, task.seconds) == ("sim-v1", 0, None)
    folder = db.parent / "out"
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    assert tuner.export(SPEC, folder, target="gemmini", name="conv", db=db).format == "c"
    return db, folder, task


def test_the_folder_passes_its_test_with_the_tuned_cycles_under_sanitizers(tuned):
    _, folder, task = tuned
    assert sorted(path.name for path in folder.iterdir()) == sorted([*FILES, "notes.txt"])
    flags = "CFLAGS=-Werror -fsanitize=address,undefined -fno-sanitize-recover=all"
    result = make_test(folder, flags)
    assert (result.returncode, result.stderr) == (0, "")
    assert f"conv_packed: passed in {task.cycles:.0f} simulated cycles" in result.stdout


def test_the_kernel_needs_only_the_driver(tuned, tmp_path):
    command = ["gcc", "-O2", "-c", tuned[1] / "conv.c", "-o", tmp_path / "conv.o"]
    subprocess.run(command, check=True)
    needed = subprocess.check_output(["nm", "-uj", tmp_path / "conv.o"], text=True).split()
    assert {name for name in needed if not re.match("mem|_", name)} == {
        f"gemmini_{name}" for name in ("gemm", "mvin", "mvout", "wait")
    }


def test_it_runs_on_riscv64(tuned):
    tools = ("riscv64-linux-gnu-gcc", "qemu-riscv64")
    if not all(map(shutil.which, tools)) and not os.environ.get("CI"):
        pytest.skip("needs gcc-riscv64-linux-gnu and qemu-user")
    settings = f"CC={tools[0]}", f"RUN={tools[1]}", "LDFLAGS=-static", "CFLAGS=-Werror"
    result = make_test(tuned[1], *settings)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("gemmini_wait(TUNER_COMPUTE, TUNER_LOAD);", "", "missing fence"),
        ("return a > b ? a : b;", "return a < b ? a : b;", "elements are wrong"),
    ],
)
def test_the_self_test_can_fail(tuned, tmp_path, old, new, complaint):
    folder = shutil.copytree(tuned[1], tmp_path / "out")
    (folder / "conv.c").write_text((folder / "conv.c").read_text().replace(old, new))
    result = make_test(folder, "CFLAGS=-O0")
    assert result.returncode != 0
    assert complaint in result.stdout


def test_a_file_of_the_users_is_not_replaced(tuned, tmp_path):
    (tmp_path / "driver.h").write_text("mine")
    with pytest.raises(InputError, match="is there already"):
        tuner.export(SPEC, tmp_path, format="c", db=tuned[0])
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("driver.h", "mine")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "so"}, "is for CPU targets; give --format c"),
        ({"name": "sim"}, "a name that C or the generated code uses"),
        ({"name": "gemmini_gemm"}, "taken by the driver"),
    ],
)
def test_bad_options_write_nothing(tuned, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        tuner.export(SPEC, tmp_path / "out", db=tuned[0], **{"target": "gemmini", **options})
    assert not list(tmp_path.iterdir())


def test_a_whole_model_is_one_function_with_its_weights_inside(tmp_path):
    rng, builder = np.random.default_rng(0), relax.BlockBuilder()
    weights = [rng.integers(-128, 128, shape, "int8") for shape in ((40, 24), (24, 10))]
    value = x = relax.Var("x", relax.TensorType((3, 40), "int8"))
    with builder.function("main", [x]):
        for each in weights:
            sums = builder.emit(relax.op.matmul(value, relax.const(each), out_dtype="int32"))
            value = builder.emit(relax.op.astype(sums, "int8"))
        builder.emit_func_output(value)
    options = {"target": "vta", "db": tmp_path / "tuner.db"}
    tasks = tuner.tune(builder.get(), trials=2, **options).tasks
    assert [task.space for task in tasks].count("accelerator_contraction") == 2
    tuner.export(builder.get(), tmp_path, **options)

    given = rng.integers(-128, 128, (3, 40), "int8")
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "kernel.h"\n'
        "int main(void) { int8_t x[120], y[30]; if (!fread(x, 120, 1, stdin)) return 1;\n"
        "kernel(x, y); return !fwrite(y, 30, 1, stdout); }\n"
    )
    strict = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    subprocess.run(["gcc", *strict, "main.c", "kernel.c", "sim.c"], cwd=tmp_path, check=True)
    result = subprocess.check_output([tmp_path / "a.out"], input=given.tobytes())
    assert result == (given @ weights[0] @ weights[1]).tobytes()


def test_export_says_that_nothing_runs_on_a_driver_that_does_nothing(tmp_path):
    header = driver_header(open_target("gemmini", 1).accelerator)
    (tmp_path / "idle.c").write_text(
        "#include <stdint.h>\n" + "{}\n".join(re.findall(r"void gemmini_\w+\(.*\)", header)) + "{}"
    )
    spec, options = "matmul:m=16,n=16,k=16,dtype=int8", {"target": "gemmini", "db": tmp_path / "db"}
    tuner.tune(spec, driver=tmp_path / "idle.c", trials=3, **options)
    result = tuner.export(spec, tmp_path / "out", **options)
    assert not result.tasks[0].tuned
    assert result.notes[0] == "Nothing runs on the accelerator."
    assert "every trial on the accelerator failed (wrong: 256 of 256" in result.notes[1]
