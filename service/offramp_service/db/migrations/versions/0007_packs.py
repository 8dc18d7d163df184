"""The places of chunks in packs. No worker fetches an announced job any more."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

_Name = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.drop_column("announcements", "worker")
    op.drop_column("announcements", "world_size")
    op.create_table(
        "places",
        sa.Column("sha256", _Name, primary_key=True),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("job_id", _Name, nullable=False),
        sa.Column("pack", sa.Text, nullable=False),
        sa.Column("ranges", sa.LargeBinary, nullable=False),
    )
    op.create_index("places_by_job", "places", ["job_id"])
