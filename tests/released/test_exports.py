"""The release's database exports, and its libraries load, with the results that it gave."""

import json
import os
import platform
import subprocess
import sys

import pytest

import tuner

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
    subprocess.run(
        [sys.executable, "-c", EXPORT_WITH_THE_RELEASE, *arguments],
        cwd=release_checkout,
        env=os.environ | {"PYTHONPATH": str(release_checkout)},
        check=True,
    )
    model, matmul = (tuner.load(release_checkout / f"{number}.so") for number in range(2))
    assert [result_of(model), result_of(matmul)] == [PINS["results"][name] for name in names]
    inputs = cases.inputs_for(matmul)
    bound = matmul.bind(b=inputs["b"], bias=inputs["bias"])
    assert cases.summary_of(bound(inputs["a"])) == PINS["results"][cases.MATMUL]
