"""A program written against the release finds every name, argument, flag and column."""

import dataclasses
import re

import tuner
from tuner.tuning.summary import TaskResult, TuneResult

from . import cases

PINS = cases.read_pins()


def test_nothing_public_is_gone(released_db):
    with tuner.open_database(released_db) as database:
        today = cases.public_surface(database)
    assert sorted(PINS["surface"].keys() - today.keys()) == []
    for name, released in PINS["surface"].items():
        # A required argument may have become optional.
        gone = [each for each in released if not {each, f"{each}="} & set(today[name])]
        newly_required = [
            each for each in today[name] if re.fullmatch(r"\d+:\w+", each) and each not in released
        ]
        assert (name, gone, newly_required) == (name, [], [])


def test_the_result_of_tune_keeps_its_fields():
    for released, kind in zip(PINS["tune_result"], (TuneResult, TaskResult), strict=True):
        assert set(released) <= {*dir(kind), *(field.name for field in dataclasses.fields(kind))}
