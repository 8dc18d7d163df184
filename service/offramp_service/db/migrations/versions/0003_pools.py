"""Pools of workers that are alike."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("pool", sa.Text))
    op.create_table(
        "pools",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("seen_time", sa.Double, nullable=False),
        sa.Column("record", sa.LargeBinary, nullable=False),
    )
