"""What the cost model learns from across tasks: each trial's features and its estimate's error."""

import hashlib
import json
from collections.abc import Mapping

from sqlalchemy import Connection, select

from db.backend import upsert
from db.records import Sample, Scope
from db.schema import samples, trials


def topic_of(scope: Scope, space: str, space_version: str) -> str:
    """The key under which tasks share samples: their space, and their scope without the task."""
    text = json.dumps([scope.target, scope.device, scope.threads, space, space_version])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def add(connection: Connection, topic: str, by_trial: Mapping[int, Sample]) -> None:
    rows = [
        {"trial_id": i, "topic": topic, "features": list(each.features), "error": each.error}
        for i, each in by_trial.items()
    ]
    if rows:
        connection.execute(upsert(connection, samples).on_conflict_do_nothing(), rows)


def latest(connection: Connection, topic: str, limit: int) -> list[list[Sample]]:
    """The newest samples, grouped by task and run, since only those share a scale."""
    query = (
        select(samples.c.features, samples.c.error, trials.c.scope_id, trials.c.run_id)
        .join_from(samples, trials)
        .where(samples.c.topic == topic, trials.c.status == "ok")
        .order_by(samples.c.trial_id.desc())
        .limit(limit)
    )
    series: dict[tuple[int, int], list[Sample]] = {}
    for features, error, scope_id, run_id in connection.execute(query):
        series.setdefault((scope_id, run_id), []).append(Sample(tuple(features), error))
    return list(series.values())
