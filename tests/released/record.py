"""Writes `data/` with the code of the release. The data stands for users' files: never redo it.

It is kept to show how the data was made, and as the pattern for pinning a later release:

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released/record.py
"""

import json
import os
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import cases
import tvm
from tuner.results import candidate_of
from tuner.targets import open_target

import tuner
from db import open_store
from db.records import Scope, TrialRecord
from search_spaces.space import realize
from tuner.workloads.loading import load_workload

HERE, DB = Path(), "released.db"


def tune():
    for target, space, names in cases.RUNS:
        for dims in ({}, cases.dims_of(cases.QUANTIZED)):
            if chosen := [cases.located(n, HERE) for n in names if cases.dims_of(n) == dims]:
                result = tuner.tune(
                    *chosen,
                    **{"threads": 1, "device_name": "box"} if target == cases.CPU else {},
                    target=cases.located(target, HERE),
                    space=space,
                    dims=dims,
                    trials=2 if target == cases.CPU else 3,
                    seed=1,
                    db=DB,
                )
                assert result.ok
    return result


def add_untimed(store):
    for name, spec in cases.UNTIMED:
        target, workload = open_target(name, 1), load_workload(spec, {})
        (distinct,) = workload.tasks
        space = target.spaces()[0](distinct.task, target)
        params = space.legal_points(space.first_guesses())[0]
        candidate, _ = realize(space, params)
        where = {"target": target.key, "device": "untimed", "threads": 1}
        store.add_source(workload.source)
        run = store.start_run(
            sources=[workload.source.key], search="guided", seed=1, versions={}, **where
        )
        variant = candidate.variant
        record = TrialRecord(
            *(space.name, str(space.version), params, "ok", True),
            *(variant.name, variant.version, variant.args, candidate.trace),
            timings=(1.0,),
        )
        store.add_trial(run, Scope(distinct.record.workload_id, **where), record)
        store.finish_run(run, "done")


def replay(store):
    pins = {"tasks": {}, "workload_ids": {}, "trials": {}}
    pairs = [(target, name) for target, _, names in cases.RUNS for name in names]
    for name in cases.SPECS:
        pins["workload_ids"][name] = load_workload(name, {}).tasks[0].record.workload_id
    for text, name in [*pairs, *cases.UNTIMED]:
        target = open_target(cases.located(text, HERE), 1)
        for distinct in load_workload(cases.located(name, HERE), cases.dims_of(name)).tasks:
            task, identity = distinct.task, distinct.record.workload_id
            lines = [line for line in task.original.script().splitlines() if line[:1] not in "#"]
            pinned = {"constants": sorted(task.constants), "script": lines}
            parsed = cases.task_of(pins["tasks"].setdefault(identity, pinned))
            (scope,) = [each for each in store.scopes([identity]) if each.target == target.key]
            for trial in store.leaders(scope, 9):
                # Parsing renames some variables, so the digest is of what the tests will parse.
                real, function = (
                    candidate_of(trial).replay(each, target).mod["main"] for each in (task, parsed)
                )
                tvm.ir.assert_structural_equal(real, function)
                pins["trials"][trial.id] = f"{text} {cases.digest(function.script())}"
    return pins


def export():
    results = {}
    for name in [name for target, _, names in cases.RUNS if target == cases.CPU for name in names]:
        options = {"target": cases.CPU, "dims": cases.dims_of(name), "db": DB}
        path = f"{len(results)}.so"
        tuner.export(cases.located(name, HERE), path, **options)
        library = tuner.load(path)
        results[name] = cases.summary_of(library(**cases.inputs_for(library)))
    for file, (target, name) in cases.TRACE_FILES.items():
        tuner.export(cases.located(name, HERE), file, format="trace", target=target, db=DB)
        text = json.dumps(json.loads(Path(file).read_text()))
        (cases.DATA / file).write_text(f"{text}\n")
    return results


def main():
    result = tune()
    with open_store(DB, create=False) as store:
        add_untimed(store)
        pins = replay(store)
    pins["results"] = export()
    pins["descriptions"] = {
        name: open_target(str(cases.DATA / f"{name}.toml"), 1).key for name in cases.DESCRIPTIONS
    }
    pins["tune_result"] = [cases.fields_of(result), cases.fields_of(result.tasks[0])]
    with tuner.open_database(DB) as database:
        pins["surface"] = cases.public_surface(database)
        query = "SELECT * FROM best_schedules ORDER BY trial_id"
        pins["best"] = [[row.trial_id, row.seconds, row.cycles] for row in database.sql(query)]
    (cases.DATA / "pins.json").write_text(json.dumps(pins, indent=1) + "\n")
    with closing(sqlite3.connect(DB)) as connection:
        (cases.DATA / "database.sql").write_text("\n".join(connection.iterdump()) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
