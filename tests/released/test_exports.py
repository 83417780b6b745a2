"""The release's database exports, and its libraries load, with the results that it gave."""

import json
import os
import platform
import re
import subprocess
import sys

import onnx
import pytest
from typer.testing import CliRunner

import tuner
from tuner.cli.main import app
from tuner.workloads.loading import load_workload

from . import cases

PINS = cases.read_pins()
# Every trace is replayed in test_traces.py. An export takes seconds, so only some are exported.
ON_ACCELERATORS = {target: names[-1] for target, _, names in cases.RUNS if target != cases.CPU}
ON_THE_CPU = [name for name in PINS["results"] if name not in (cases.MATMUL, cases.INT8_CONV)]
EXPORT_WITH_THE_RELEASE = """
import os, sys, tuner
assert os.path.samefile(os.path.dirname(tuner.__path__[0]), "."), tuner.__file__
for number, workload in enumerate(sys.argv[3:]):
    tuner.export(workload, f"{number}.so", target=sys.argv[1], db=sys.argv[2])
"""
TUNE_WITH_THE_RELEASE = """
import os, sys, tuner
assert os.path.samefile(os.path.dirname(tuner.__path__[0]), "."), tuner.__file__
assert tuner.tune(*sys.argv[2:], trials=2, threads=1, db=sys.argv[1]).ok
"""
# The first keeps none of the release's tasks, and the second keeps its last product.
CUT_ANEW = {
    "pool": """(float[1,4,6,6] x) => (float[1,4,5,5] y) { y = MaxPool<kernel_shape=[2,2]>(x) }""",
    "attend": """(float[1,2,8,8] x, float[1,2,8,8] v, float[32,3] w) => (float[4,3] y) {
        p = AveragePool<kernel_shape=[2,1], strides=[2,1]>(x)
        q = Concat<axis=2>(p, p)
        scores = MatMul(q, x)
        shares = Softmax(scores)
        seen = MatMul(shares, v)
        rows = Constant<value=int64[2] {4,32}>()
        flat = Reshape(seen, rows)
        y = MatMul(flat, w)
    }""",
}
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the traces are for x86-64")


@pytest.fixture
def export(released_db, tmp_path):
    def run(target, name, output, **options):
        result = tuner.export(
            cases.located(name, tmp_path),
            tmp_path / output,
            target=cases.located(target, tmp_path),
            dims=cases.dims_of(name),
            db=released_db,
            **options,
        )
        # A model may come to be cut into other tasks, but a spec is always the same function.
        assert name in (cases.MODEL, cases.QUANTIZED) or all(task.trial for task in result.tasks)
        return result

    return run


@pytest.fixture
def release_checkout(tmp_path):
    command = ["git", "archive", cases.RELEASE, "tuner", "search_spaces", "db"]
    try:
        archive = subprocess.check_output(command, cwd=cases.DATA.parents[2])
    except (OSError, subprocess.CalledProcessError):
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"this clone lacks the commit {cases.RELEASE}; run: git fetch --unshallow")
    (folder := tmp_path / "release").mkdir()
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


def run_in(checkout, program, *arguments):
    subprocess.run(
        [sys.executable, "-c", program, *arguments],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(checkout)},
        check=True,
    )


def result_of(library):
    return cases.summary_of(library(**cases.inputs_for(library)))


def test_the_database_lists_the_same_winners(released_db):
    with tuner.open_database(released_db) as database:
        winners = sorted([row.trial_id, row.seconds, row.cycles] for row in database.best())
        assert winners == PINS["best"]
        assert len(database.trials()) == len(PINS["trials"])


@on_x86
@pytest.mark.parametrize("name", ON_THE_CPU)
def test_a_library_from_stored_traces_gives_the_same_results(name, export):
    library = tuner.load(export(cases.CPU, name, "kernel.so").path)
    assert result_of(library) == PINS["results"][name]


@pytest.mark.parametrize(("target", "name"), ON_ACCELERATORS.items())
def test_stored_tiles_export_as_c_that_passes_its_check(target, name, export):
    assert export(target, name, "out").not_run is None


@on_x86
def test_a_stored_vnni_trace_builds(export):
    code = export("cascadelake", cases.INT8_MATMUL, "kernel.so").path
    assert "vpdpbusd" in subprocess.check_output(["objdump", "-d", code], text=True)


def test_a_trace_file_is_written_as_it_was(export):
    written = export(*cases.TRACE_FILES["vta_trace.json"], "trace.json", format="trace").path
    assert json.loads(written.read_text()) == json.loads(
        (cases.DATA / "vta_trace.json").read_text()
    )


@on_x86
def test_libraries_that_the_release_built_load_and_run(release_checkout, released_db, tmp_path):
    names = [cases.MODEL, cases.MATMUL]
    arguments = [cases.CPU, released_db, *(cases.located(name, tmp_path) for name in names)]
    run_in(release_checkout, EXPORT_WITH_THE_RELEASE, *arguments)
    model, matmul = (tuner.load(release_checkout / f"{number}.so") for number in range(2))
    assert [result_of(model), result_of(matmul)] == [PINS["results"][name] for name in names]
    inputs = cases.inputs_for(matmul)
    bound = matmul.bind(b=inputs["b"], bias=inputs["bias"])
    assert cases.summary_of(bound(inputs["a"])) == PINS["results"][cases.MATMUL]


def test_a_model_that_is_cut_anew_exports_and_names_its_new_tasks(release_checkout, tmp_path):
    paths, db = [tmp_path / f"{name}.onnx" for name in CUT_ANEW], tmp_path / "old.db"
    for path, text in zip(paths, CUT_ANEW.values(), strict=True):
        onnx.save(onnx.parser.parse_model(f'<ir_version:8, opset_import:["":17]> g {text}'), path)
    run_in(release_checkout, TUNE_WITH_THE_RELEASE, db, *paths)
    with tuner.open_database(db) as database:
        stored = {row.workload_id for row in database.best()}
    for path, keeps_some in zip(paths, (False, True), strict=True):
        records = [each.record for each in load_workload(path, {}).tasks]
        new = [record.label for record in records if record.workload_id not in stored]
        assert new and (len(new) < len(records)) == keeps_some
        words = ["export", path, "--db", db, "-o", path.with_suffix(".so")]
        lines = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout
        assert re.findall(r"No tuned schedule, so .* is used: (.*)", lines) == new
        assert "agrees with onnxruntime" in lines
