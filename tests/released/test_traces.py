"""Stored identities and traces mean today what they meant to the release.

A failure here is a fault in today's code. Mend that, and leave the data as it is.
"""

import functools
import json

import pytest

from db import open_store
from search_spaces.candidate import Candidate
from search_spaces.variants import Variant
from tuner.graph.identity import workload_id
from tuner.schedules.results import candidate_of
from tuner.schedules.targets import open_target
from tuner.workloads.loading import load_workload

from . import cases

PINS = cases.read_pins()
EXAMPLES = cases.DATA.parents[2] / "examples"


@functools.cache
def released_task(identity):
    """The function as the release read it, however a model is cut into tasks today."""
    return cases.task_of(PINS["tasks"][identity])


def replayed(candidate, identity, target):
    return cases.digest(candidate.replay(released_task(identity), target).mod["main"].script())


def test_each_spec_keeps_its_workload_id():
    found = {spec: load_workload(spec, {}).tasks[0].record.workload_id for spec in cases.SPECS}
    assert found == PINS["workload_ids"]


def test_each_function_keeps_its_workload_id():
    assert [workload_id(released_task(each)) for each in PINS["tasks"]] == list(PINS["tasks"])


@pytest.mark.parametrize("name", cases.DESCRIPTIONS)
def test_a_description_keeps_its_digest(name):
    shipped = name if name in ("gemmini", "vta") else str(EXAMPLES / f"{name}.toml")
    for text in (str(cases.DATA / f"{name}.toml"), shipped):
        assert open_target(text, 1).key == PINS["descriptions"][name]


def test_every_stored_trace_replays_to_the_same_function(released_db, tmp_path):
    found, variants = {}, set()
    with open_store(released_db, create=False) as store:
        for number, pin in PINS["trials"].items():
            trial, name = store.trial(int(number)), pin.split()[0]
            target = open_target(cases.located(name, tmp_path), 1)
            assert target.key == trial.scope.target
            digest = replayed(candidate_of(trial), trial.scope.workload_id, target)
            found[number] = f"{name} {digest}"
            variants.add(trial.record.variant)
        assert store.count_trials() == len(found)
    assert found == PINS["trials"]
    assert variants == {
        *("direct", "copied_operand", "winograd"),
        *("u8_offset", "dot_groups", "accelerator_tiles"),
    }


@pytest.mark.parametrize("file", cases.TRACE_FILES)
def test_a_trace_file_replays_to_the_same_functions(file):
    document, name = json.loads((cases.DATA / file).read_text()), cases.TRACE_FILES[file][0]
    target = open_target(document["target"] if name == cases.CPU else name, document["threads"])
    assert document["tasks"]
    for entry in document["tasks"]:
        candidate = Candidate(Variant(**entry["variant"]), json.dumps(entry["trace"]))
        digest = replayed(candidate, entry["workload_id"], target)
        assert f"{name} {digest}" in PINS["trials"].values()
