"""The first schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    create(
        "jobs",
        key={"id": NAME},
        required={
            "run": NAME,
            "state": sa.Text,
            "dry_run": sa.Boolean,
            "submit_micros": sa.BigInteger,
            "record": sa.LargeBinary,
        },
        optional={"score": sa.Double, "queue_time": sa.Double, "due": sa.Double},
        time=["submit_micros", "id"],
        state=["state", "submit_micros", "id"],
        run=["run", "submit_micros", "id"],
        run_state=["run", "state", "dry_run", "submit_micros", "id"],
        score=["run", "score", "submit_micros", "id"],
        run_due=["run", "due"],
        due=["due"],
    )
    create(
        "parts",
        key={"job_id": NAME, "rank": sa.Integer},
        required={"nonce": sa.Text, "fingerprint": sa.Text},
        optional={"record": sa.LargeBinary},
    )
    create("job_logs", key={"job_id": NAME}, required={"text": sa.LargeBinary})
    create(
        "tombstones",
        key={"job_id": NAME},
        required={},
        optional={"record": sa.LargeBinary, "due": sa.Double},
        due=["due"],
    )
    create(
        "runs",
        key={"name": NAME},
        required={"policy": sa.LargeBinary, "policy_micros": sa.BigInteger},
    )
    create(
        "pointers",
        key={"run": NAME, "name": NAME},
        required={"stale": sa.Boolean},
        optional={"job_id": NAME},
        stale=["stale"],
    )
    create(
        "members",
        key={"run": NAME, "nonce": sa.Text, "rank": sa.Integer, "world_size": sa.Integer},
        required={"team": sa.Text},
    )
    create(
        "chunks",
        key={"sha256": NAME},
        required={
            "size": sa.BigInteger,
            "pins": sa.Integer,
            "leases": sa.Integer,
            "lease_end": sa.Double,
        },
        optional={"key": sa.Text},
        use=["pins", "lease_end"],
    )
    create(
        "graphs",
        key={"run": NAME, "owner": sa.Text, "key": sa.Text},
        required={"prefix": sa.Text, "create_time": sa.Double, "due": sa.Double},
        due=["due"],
    )
    create("garbage", key={"key": sa.Text}, required={"due": sa.Double}, due=["due"])
    create("storage", key={"id": sa.Text}, required={})
    create(
        "workers",
        key={"id": NAME},
        required={"heartbeat_time": sa.Double, "record": sa.LargeBinary},
    )


def create(
    table: str,
    key: dict[str, Any],
    required: dict[str, Any],
    optional: dict[str, Any] | None = None,
    **indexes: list[str],
) -> None:
    op.create_table(
        table,
        *(sa.Column(name, kind, primary_key=True) for name, kind in key.items()),
        *(sa.Column(name, kind, nullable=False) for name, kind in required.items()),
        *(sa.Column(name, kind) for name, kind in (optional or {}).items()),
    )
    for name, columns in indexes.items():
        op.create_index(f"{table}_by_{name}", table, columns)
