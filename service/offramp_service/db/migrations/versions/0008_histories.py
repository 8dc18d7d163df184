"""The history of each alias."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("pointers", sa.Column("history", sa.LargeBinary))
