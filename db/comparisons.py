"""Interleaved comparisons, in which the fastest trials of a scope are timed again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Connection, insert, select, update

from db import best_trials
from db.records import Scope
from db.schema import comparisons, trials
from db.sources import lock_scope
from db.trials import add_timings, cost_of


@dataclass(frozen=True)
class Comparison:
    """The timings of trials that were timed alternately, and which of them won."""

    uid: str
    run_id: int
    scope: Scope
    timings: Mapping[int, Sequence[float]]
    winner_id: int
    created_at: datetime


def add(
    connection: Connection, comparison: Comparison, *, merged: bool = False, sets_best: bool = True
) -> bool:
    """Store the comparison unless it is there already, and say whether it was new.

    One made here is the latest, whatever the clocks say. A merged one takes its place by date.
    """
    scope_id = lock_scope(connection, comparison.scope)
    if connection.scalar(select(comparisons.c.id).where(comparisons.c.uid == comparison.uid)):
        return False
    compared = connection.execute(
        select(trials.c.id, trials.c.scope_id, trials.c.status, comparisons.c.created_at)
        .outerjoin(comparisons, comparisons.c.id == trials.c.comparison_id)
        .where(trials.c.id.in_(comparison.timings))
    ).all()
    if {row.id for row in compared if row.scope_id == scope_id} != set(comparison.timings):
        raise ValueError(f"the compared trials are not all of {comparison.scope}")
    if comparison.winner_id not in comparison.timings or not all(
        map(len, comparison.timings.values())
    ):
        raise ValueError("the winner and every other compared trial must have timings")
    comparison_id = connection.execute(
        insert(comparisons).returning(comparisons.c.id),
        {
            "uid": comparison.uid,
            "scope_id": scope_id,
            "run_id": comparison.run_id,
            "winner_id": comparison.winner_id,
            "created_at": comparison.created_at,
        },
    ).scalar_one()
    for trial in compared:
        values = comparison.timings[trial.id]
        add_timings(connection, trial.id, values, comparison_id)
        if not (merged and trial.created_at and trial.created_at > comparison.created_at):
            connection.execute(
                update(trials)
                .where(trials.c.id == trial.id)
                .values(cost=cost_of(trial.status, values), comparison_id=comparison_id)
            )
    if sets_best and not merged:
        best_trials.set_best(connection, scope_id, comparison.winner_id)
        best_trials.refresh(connection, scope_id)
    return True
