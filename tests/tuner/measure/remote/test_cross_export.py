"""The very file that is exported for another CPU, run under qemu-user, equals NumPy."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tuner
from db import open_store
from db.records import Scope
from search_spaces.cpu.contraction import ContractionSpace
from search_spaces.space import realize
from tuner.runtime.manifest import read_manifest
from tuner.schedules.outcomes import Outcome
from tuner.schedules.results import trial_record
from tuner.schedules.targets import open_target
from tuner.workloads.loading import load_workload

SPEC = "matmul:m=17,n=33,k=65,bias=1,dtype=int8"


def store_first_guess(db, target):
    loaded = load_workload(SPEC, {})
    (distinct,) = loaded.tasks
    space = ContractionSpace(distinct.task, target)
    point = next(iter(space.first_guesses()))
    candidate, _ = realize(space, point)
    where = {"target": target.key, "device": "board", "threads": target.threads}
    outcome = Outcome(0, "ok", candidate=candidate, timings=(1e-3,))
    record = trial_record("first_guess", "1", point, outcome, "seconds")
    with open_store(str(db), create=True) as store:
        store.add_source(loaded.source)
        run = store.start_run(
            sources=[loaded.source.key], search="random", seed=1, versions={}, **where
        )
        store.add_trial(run, Scope(distinct.record.workload_id, **where), record)


@pytest.mark.parametrize(
    ("cpu", "emulated"), [("cortex-a76", "cortex-a76"), ("sifive-u74", "rv64")]
)
def test_an_exported_library_is_right_on_its_cpu(cpu, emulated, tmp_path):
    target = open_target(cpu, 2)
    architecture = target.cpu.architecture
    compiler, emulator = f"{architecture}-linux-gnu-gcc", f"qemu-{architecture}"
    if not (shutil.which(compiler) and shutil.which(emulator)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs qemu-user and {compiler}")
    db, library = tmp_path / "tuner.db", tmp_path / "kernel.so"
    store_first_guess(db, target)
    tuner.export(SPEC, library, target=cpu, device="board", threads=2, db=db)

    draw = np.random.default_rng(0).integers
    a, b = draw(-128, 128, (17, 65), "int8"), draw(-128, 128, (65, 33), "int8")
    bias = draw(-9999, 9999, 33, "int32")
    arrays = {"a": a, "b": b, "bias": bias, "out": np.full((17, 33), 77, "int32")}
    for name, array in arrays.items():
        array.tofile(tmp_path / name)
    source = Path(__file__).with_name("run_export.c")
    subprocess.run([compiler, "-rdynamic", source, "-o", tmp_path / "run"], check=True)
    state = read_manifest(library.read_bytes(), library).state_bytes
    command = [emulator, "-cpu", emulated, "-L", f"/usr/{architecture}-linux-gnu", "./run"]
    subprocess.run([*command, library, str(state), *arrays], cwd=tmp_path, check=True, timeout=300)
    got = np.fromfile(tmp_path / "out", "int32").reshape(17, 33)
    assert np.array_equal(got, a.astype("int32") @ b + bias)
