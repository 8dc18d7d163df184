"""Series, a run's history, and the storage's generation.

Records are read as plain dictionaries, so that this stays right when the structs change.
"""

import hashlib
import math
import time
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from alembic import op
from msgspec import msgpack

revision = "0002"
down_revision = "0001"

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    add("jobs", launch=sa.Text, clock_micros=sa.BigInteger, series=sa.Text)
    add("jobs", loss=sa.Double, ticket=sa.Text)
    add("tombstones", run=NAME, submit_micros=sa.BigInteger)
    add("storage", generation=sa.BigInteger, restored=sa.BigInteger)
    op.drop_index("tombstones_by_due")
    with op.batch_alter_table("tombstones") as tombstones:
        tombstones.drop_column("due")
    op.create_table(
        "series",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("run", NAME, nullable=False),
        sa.Column("record", sa.LargeBinary, nullable=False),
    )
    convert_records()
    op.create_index("jobs_by_launch", "jobs", ["run", "launch", "clock_micros"])
    op.create_index("jobs_by_series", "jobs", ["series", "state", "submit_micros", "id"])
    op.create_index("jobs_by_loss", "jobs", ["series", "loss", "submit_micros", "id"])
    op.create_index("jobs_by_ticket", "jobs", ["ticket"])
    op.create_index("tombstones_by_run", "tombstones", ["run", "submit_micros", "job_id"])
    op.create_index("series_by_run", "series", ["run"])


def add(table: str, **columns: Any) -> None:
    for name, kind in columns.items():
        op.add_column(table, sa.Column(name, kind))


def convert_records() -> None:
    """The jobs of one run that share a policy become one series."""
    execute, now = op.get_bind().execute, time.time_ns() // 1000
    series: dict[tuple[str, str], dict[str, Any]] = {}
    for table, key, columns in (("jobs", "id", job_columns), ("tombstones", "job_id", history)):
        for batch in batches(table, key):
            rows = []
            for job in batch:
                if job["submit_micros"] > now:  # A clock that was ahead would hold `latest`.
                    job["submit_micros"] = int(job["create_time"] * 1e6)
                if not job["spec"].get("dry_run"):
                    job["series"] = join(series, job)
                row = columns(job) | {"submit_micros": job["submit_micros"]}
                rows.append(row | {"record": msgpack.encode(job), key: job["id"]})
            changes = ", ".join(f"{name} = :{name}" for name in rows[0] if name != key)
            execute(sa.text(f"UPDATE {table} SET {changes} WHERE {key} = :{key}"), rows)
    for (run, name), record in series.items():
        row = {"id": name, "run": run, "record": msgpack.encode(record)}
        execute(sa.text("INSERT INTO series (id, run, record) VALUES (:id, :run, :record)"), row)
    execute(sa.text("UPDATE runs SET policy_micros = 0 WHERE policy_micros > :now"), {"now": now})


def batches(table: str, key: str) -> Iterator[list[dict[str, Any]]]:
    query = sa.text(
        f"SELECT {key}, record FROM {table} WHERE record IS NOT NULL AND {key} > :after "
        f"ORDER BY {key} LIMIT 1000"
    )
    after = ""
    while rows := op.get_bind().execute(query, {"after": after}).all():
        yield [msgpack.decode(record) for _, record in rows]
        after = rows[-1][0]


def job_columns(job: dict[str, Any]) -> dict[str, Any]:
    policy = job["spec"].get("policy", {})
    value = job["spec"].get("metrics", {}).get(policy.get("monitor"), math.nan)
    return {
        "launch": "",
        "clock_micros": job["spec"].get("submit_micros"),
        "series": job.get("series"),
        "loss": None if math.isnan(value) else -value if policy.get("maximize") else value,
        "ticket": job.get("ticket"),
    }


def history(job: dict[str, Any]) -> dict[str, Any]:
    job["removal"] = "retention"
    job["warnings"] = job["warnings"][:-1]  # The last said so, which `removal` now does.
    return {"run": job["spec"]["run"]}


def join(series: dict[tuple[str, str], dict[str, Any]], job: dict[str, Any]) -> str:
    run, policy = job["spec"]["run"], job["spec"].get("policy", {})
    name = hashlib.sha256(msgpack.encode((run, policy), order="sorted")).hexdigest()[:24]
    micros, step = job["submit_micros"], job["spec"].get("step")
    fresh = {"id": name, "run": run, "policy": policy, "first_micros": micros, "last_micros": 0}
    record = series.setdefault((run, name), fresh)
    record["first_micros"] = min(record["first_micros"], micros)
    if step is not None:
        record["first_step"] = min(record.get("first_step", step), step)
    if micros >= record["last_micros"]:
        record |= {"last_micros": micros, "last_step": step}
    return name
