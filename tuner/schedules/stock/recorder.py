"""Stores schedules that came from stock TVM, each once, under runs that start when needed."""

import contextlib
from dataclasses import replace
from importlib import metadata

from db import DatabaseError, Store
from db.records import Params, Scope, SourceRecord, TrialRecord
from search_spaces.candidate import Candidate
from tuner.schedules.outcomes import Outcome
from tuner.schedules.results import trial_record
from tuner.schedules.stock.conversion import FAILED_SECONDS, SPACE_VERSION, trace_digest

_LIBRARIES = ("schedule-tuner", "apache-tvm", "apache-tvm-ffi")


def checked_trial(space: str, candidate: Candidate, outcome: Outcome) -> TrialRecord:
    params: Params = {"trace": trace_digest(candidate), "checked": True}
    outcome = replace(outcome, candidate=candidate)
    return trial_record(space, SPACE_VERSION, params, outcome, "seconds")


def unchecked_trial(space: str, candidate: Candidate, seconds: tuple[float, ...]) -> TrialRecord:
    """`seconds` are as MetaSchedule stores them, which keeps no reason for a failure."""
    params = {"trace": trace_digest(candidate)}
    record = TrialRecord(space, SPACE_VERSION, params, "ok", False, trace=candidate.trace)
    if seconds and all(0 < each < FAILED_SECONDS for each in seconds):
        return replace(record, timings=seconds)
    return replace(record, status="run_error", error="MetaSchedule could not build or run it")


class Recorder:
    """A writer of stock schedules into the database, with one run for each scope.

    `search` is what `tuner db runs` shows for these runs.
    """

    def __init__(self, store: Store, search: str) -> None:
        self._store, self._search = store, search
        self._runs: dict[Scope, int] = {}
        self._known: dict[tuple[Scope, str], set[str]] = {}

    def add(self, source: SourceRecord, scope: Scope, record: TrialRecord) -> bool:
        """False if it was stored already."""
        space = scope, record.space, record.space_version
        if (scope, record.space) not in self._known:
            stored = self._store.trials(*space)
            self._known[scope, record.space] = {_key(trial.record) for trial in stored}
        if _key(record) in self._known[scope, record.space]:
            return False
        run_id = self._run(source, scope)
        if not self._store.claim(run_id, *space, record.params):
            return False
        self._store.add_trial(run_id, scope, record)
        return True

    def finish(self, *, interrupted: bool = False) -> None:
        # Every trial is stored by now, so a database that has gone away loses nothing.
        with contextlib.suppress(DatabaseError):
            while self._runs:
                self._store.finish_run(
                    self._runs.popitem()[1], "interrupted" if interrupted else "done"
                )

    def _run(self, source: SourceRecord, scope: Scope) -> int:
        if scope not in self._runs:
            self._store.add_source(source)
            self._runs[scope] = self._store.start_run(
                sources=[source.key],
                target=scope.target,
                device=scope.device,
                threads=scope.threads,
                search=self._search,
                seed=None,
                versions={name: metadata.version(name) for name in _LIBRARIES},
            )
        return self._runs[scope]


def _key(record: TrialRecord) -> str:
    return repr(sorted(record.params.items()))
