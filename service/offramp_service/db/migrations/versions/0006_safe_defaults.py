"""Turns in the queue, diverged and released jobs, sessions, and a fence against older processes."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

# From this revision on, a process stops by itself once the database is newer than it is. Earlier
# ones do not look, so PostgreSQL refuses their writes, with an error that they take for an outage.
_FENCE = """
CREATE FUNCTION refuse_older_offramp() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('offramp.revision', true) IS NULL THEN
        RAISE 'it belongs to a newer Offramp. Upgrade this process.'
            USING ERRCODE = 'object_not_in_prerequisite_state',
            HINT = 'To write by hand, first SET offramp.revision = 0.';
    END IF;
    RETURN NULL;
END $$
"""


def upgrade() -> None:
    op.add_column("jobs", sa.Column("owner", sa.Text))
    op.add_column("jobs", sa.Column("turn", sa.BigInteger))
    op.add_column(
        "jobs", sa.Column("diverged", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.add_column("jobs", sa.Column("kept_until", sa.Double))
    op.create_index("jobs_by_turn", "jobs", ["owner", "turn"])
    op.create_index("jobs_by_run_turn", "jobs", ["run", "turn"])
    op.create_index("jobs_by_kept_until", "jobs", ["kept_until"])
    op.create_table(
        "sessions",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("due", sa.Double, nullable=False),
    )
    if op.get_bind().dialect.name == "postgresql":
        op.execute(_FENCE)
        # No job changes, no worker counts as alive, and the guard lets nothing be deleted.
        for table in ("jobs", "workers", "storage"):
            op.execute(
                f"CREATE TRIGGER fence BEFORE INSERT OR UPDATE OR DELETE ON {table} "
                "FOR EACH STATEMENT EXECUTE FUNCTION refuse_older_offramp()"
            )
