"""Which trial is the best of its scope, and which is the baseline that speed-ups refer to.

The table `standings` holds both, in one row for each scope.
"""

from collections.abc import Collection

from sqlalchemy import ColumnElement, Connection, and_, func, select, update

from db.records import BASELINE_SPACE
from db.schema import comparisons, standings, timings, trials

# Only trials that are ok have a cost.
CAN_WIN = and_(trials.c.checked, trials.c.cost.is_not(None))
# A reading from another moment must be this much lower to unseat the winner of a comparison.
_CLEARLY_FASTER = 1.25


def set_best(connection: Connection, scope_id: int, trial_id: int | None) -> None:
    connection.execute(
        update(standings).where(standings.c.scope_id == scope_id).values(best_id=trial_id)
    )


def refresh(connection: Connection, scope_id: int) -> None:
    """Take account of new or failed trials."""
    best_id = connection.scalar(
        select(trials.c.id)
        .join_from(standings, trials, trials.c.id == standings.c.best_id)
        .where(standings.c.scope_id == scope_id, CAN_WIN)
    )
    if best_id is None:
        best_id = next_best(connection, scope_id)
    else:
        best_id = _challenger(connection, scope_id, best_id, CAN_WIN) or best_id
    baselines = select(trials.c.id, trials.c.created_at).where(
        trials.c.scope_id == scope_id, trials.c.space == BASELINE_SPACE, trials.c.status == "ok"
    )
    # Ordered here: given ORDER BY, a planner may prefer an index that walks the whole scope.
    newest = max(connection.execute(baselines), key=lambda row: row.created_at, default=None)
    connection.execute(
        update(standings)
        .where(standings.c.scope_id == scope_id)
        .values(best_id=best_id, baseline_id=newest.id if newest else None)
    )


def reconcile(connection: Connection, scope_id: int, their_best_id: int | None) -> None:
    """After a merge, choose between our winner and the other database's.

    The later comparison cannot simply count, as it may not have included the other side's winner.
    So a winner that has not been beaten since is preferred, then one that has been compared at
    all, and between equals the faster.
    """
    ours = connection.scalar(select(standings.c.best_id).where(standings.c.scope_id == scope_id))
    best_id = connection.scalar(
        select(trials.c.id)
        .outerjoin(comparisons, comparisons.c.id == trials.c.comparison_id)
        .where(trials.c.id.in_([ours, their_best_id]), CAN_WIN)
        .order_by(
            func.coalesce(comparisons.c.winner_id == trials.c.id, False).desc(),
            comparisons.c.id.is_(None),
            trials.c.cost,
            trials.c.uid,
        )
        .limit(1)
    )
    set_best(connection, scope_id, best_id)
    refresh(connection, scope_id)


def next_best(
    connection: Connection, scope_id: int, exclude_variants: Collection[str] = ()
) -> int | None:
    """The trial that is best when the scope's own cannot be used."""
    eligible = and_(CAN_WIN, trials.c.variant.not_in(exclude_variants))
    if runner_up := _runner_up(connection, scope_id, eligible):
        return _challenger(connection, scope_id, runner_up, eligible) or runner_up
    return _fastest(connection, scope_id, eligible)


def _challenger(
    connection: Connection, scope_id: int, best_id: int, eligible: ColumnElement[bool]
) -> int | None:
    """The fastest trial that no comparison has yet had the chance to judge, if it beats the best.

    A run may end at any moment, and what it found since its last comparison must not be lost.
    """
    best = connection.execute(
        select(trials.c.cost, trials.c.comparison_id, trials.c.unit).where(trials.c.id == best_id)
    ).one()
    is_noisy = best.comparison_id is not None and best.unit == "seconds"
    beats_it = trials.c.cost < best.cost / (_CLEARLY_FASTER if is_noisy else 1)
    compared_since = select(comparisons.c.id).where(
        comparisons.c.scope_id == scope_id, comparisons.c.created_at >= trials.c.created_at
    )
    unjudged = and_(trials.c.comparison_id.is_(None), ~compared_since.exists())
    return _fastest(connection, scope_id, and_(eligible, beats_it, unjudged))


def _runner_up(connection: Connection, scope_id: int, eligible: ColumnElement[bool]) -> int | None:
    """The best trial of the latest comparison that still has one that can win."""
    return connection.scalar(
        select(trials.c.id)
        .select_from(comparisons)
        .join(timings, timings.c.comparison_id == comparisons.c.id)
        .join(trials, trials.c.id == timings.c.trial_id)
        .where(comparisons.c.scope_id == scope_id, eligible)
        .order_by(
            comparisons.c.created_at.desc(),
            (comparisons.c.winner_id == trials.c.id).desc(),
            trials.c.cost,
        )
        .limit(1)
    )


def _fastest(connection: Connection, scope_id: int, eligible: ColumnElement[bool]) -> int | None:
    return connection.scalar(
        select(trials.c.id)
        .where(trials.c.scope_id == scope_id, eligible)
        .order_by(trials.c.cost, trials.c.id)
        .limit(1)
    )
