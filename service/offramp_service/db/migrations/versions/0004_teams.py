"""Events, webhooks, the web page's key, and the chunks of tokens that are limited to runs."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_Name = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "chunk_holders",
        sa.Column("sha256", _Name, primary_key=True),
        sa.Column("holder", sa.Text, primary_key=True),
    )
    op.create_table(
        "events",
        sa.Column("sequence", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("nonce", sa.Text, nullable=False),
        sa.Column("time", sa.Double, nullable=False),
        sa.Column("run", _Name, nullable=False),
        sa.Column("record", sa.LargeBinary, nullable=False),
    )
    op.create_index("events_by_time", "events", ["time"])
    op.create_table(
        "receivers",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("sequence", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "secrets",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("value", sa.Text, nullable=False),
    )
