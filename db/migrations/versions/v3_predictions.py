"""Add each trial's predicted cost, and mend winners that an interrupted run left behind."""

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"

# Trials that were stored after a scope's last comparison, and are clearly faster than its winner.
CHALLENGERS = """
SELECT trial.id FROM trials AS trial JOIN trials AS best ON best.id = standings.best_id
WHERE trial.scope_id = standings.scope_id AND trial.checked AND trial.comparison_id IS NULL
  AND trial.cost < best.cost / 1.25
  AND trial.created_at > (
      SELECT max(created_at) FROM comparisons WHERE comparisons.scope_id = standings.scope_id)
"""


def upgrade() -> None:
    op.add_column("trials", sa.Column("predicted", sa.Double))
    fastest = f"{CHALLENGERS} ORDER BY trial.cost, trial.id LIMIT 1"
    op.execute(f"UPDATE standings SET best_id = ({fastest}) WHERE EXISTS ({CHALLENGERS})")
