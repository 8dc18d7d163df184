"""The tables. A change here needs a revision under `migrations/versions`.

Times are seconds since the epoch by the database's clock. A `record` is a struct of `model` in
MessagePack, which unlike JSON can hold a metric that is NaN.
"""

from __future__ import annotations

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    false,
)

REVISION = "0008"

metadata = MetaData()

_Name = Text().with_variant(Text(collation="C"), "postgresql")  # Sorts as it does in SQLite.

# The columns beside `record` repeat those of its fields that queries go by.
jobs = Table(
    "jobs",
    metadata,
    Column("id", _Name, primary_key=True),
    Column("run", _Name, nullable=False),
    Column("state", Text, nullable=False),
    Column("dry_run", Boolean, nullable=False),
    Column("submit_micros", BigInteger, nullable=False),
    Column("score", Double),  # Under the run's policy, for a job that can be its best.
    Column("queue_time", Double),
    Column("due", Double),
    Column("record", LargeBinary, nullable=False),
    Column("launch", Text),
    Column("clock_micros", BigInteger),  # The time of submission, by the submitter's clock.
    Column("series", Text),
    Column("loss", Double),  # The score under the job's own policy.
    Column("ticket", Text),
    Column("pool", Text),  # The one whose queue has the job, or whose worker runs it.
    Column("owner", Text),
    Column("turn", BigInteger),  # While it is queued.
    Column("diverged", Boolean, nullable=False, server_default=false()),
    Column("kept_until", Double),
    Index("jobs_by_time", "submit_micros", "id"),
    Index("jobs_by_state", "state", "submit_micros", "id"),
    Index("jobs_by_run", "run", "submit_micros", "id"),
    Index("jobs_by_run_state", "run", "state", "dry_run", "submit_micros", "id"),
    Index("jobs_by_score", "run", "score", "submit_micros", "id"),
    Index("jobs_by_run_due", "run", "due"),
    Index("jobs_by_due", "due"),
    Index("jobs_by_launch", "run", "launch", "clock_micros"),
    Index("jobs_by_series", "series", "state", "submit_micros", "id"),
    Index("jobs_by_loss", "series", "loss", "submit_micros", "id"),
    Index("jobs_by_ticket", "ticket"),
    Index("jobs_by_turn", "owner", "turn"),
    Index("jobs_by_run_turn", "run", "turn"),
    Index("jobs_by_kept_until", "kept_until"),
)

parts = Table(
    "parts",
    metadata,
    Column("job_id", _Name, primary_key=True),
    Column("rank", Integer, primary_key=True),
    Column("nonce", Text, nullable=False),
    Column("fingerprint", Text, nullable=False),
    Column("record", LargeBinary),  # Null once the snapshot is given up.
)

# See `blobs.announcements`.
announcements = Table(
    "announcements",
    metadata,
    Column("job_id", _Name, primary_key=True),
    Column("rank", Integer, primary_key=True),
    Column("record", LargeBinary, nullable=False),
    Column("due", Double, nullable=False),
)

# Where a chunk that is yet to arrive will lie. See `blobs.packs`.
places = Table(
    "places",
    metadata,
    Column("sha256", _Name, primary_key=True),
    Column("size", BigInteger, nullable=False),
    Column("job_id", _Name, nullable=False),
    Column("pack", Text, nullable=False),
    Column("ranges", LargeBinary, nullable=False),
    Index("places_by_job", "job_id"),
)

job_logs = Table(
    "job_logs",
    metadata,
    Column("job_id", _Name, primary_key=True),
    Column("text", LargeBinary, nullable=False),
)

# The ids of jobs that are gone. Those that were not deleted by hand are their runs' history.
tombstones = Table(
    "tombstones",
    metadata,
    Column("job_id", _Name, primary_key=True),
    Column("record", LargeBinary),
    Column("run", _Name),
    Column("submit_micros", BigInteger),
    Index("tombstones_by_run", "run", "submit_micros", "job_id"),
)

series = Table(
    "series",
    metadata,
    Column("id", Text, primary_key=True),
    Column("run", _Name, nullable=False),
    Column("record", LargeBinary, nullable=False),
    Index("series_by_run", "run"),
)

runs = Table(
    "runs",
    metadata,
    Column("name", _Name, primary_key=True),
    Column("policy", LargeBinary, nullable=False),
    Column("policy_micros", BigInteger, nullable=False),
)

# The aliases of each run, with `latest` and `best`, and the other marks of `runs.marks`.
pointers = Table(
    "pointers",
    metadata,
    Column("run", _Name, primary_key=True),
    Column("name", _Name, primary_key=True),
    Column("job_id", _Name),  # Null until the pointer's object is removed too.
    Column("stale", Boolean, nullable=False),
    Column("history", LargeBinary),  # An alias's moves, as JSON.
    Index("pointers_by_stale", "stale"),
)

# The training processes that have completed a sharded job together share a `team`.
members = Table(
    "members",
    metadata,
    Column("run", _Name, primary_key=True),
    Column("nonce", Text, primary_key=True),
    Column("rank", Integer, primary_key=True),
    Column("world_size", Integer, primary_key=True),
    Column("team", Text, nullable=False),
)

chunks = Table(
    "chunks",
    metadata,
    Column("sha256", _Name, primary_key=True),
    Column("size", BigInteger, nullable=False),
    Column("key", Text),  # Null if the object turned out to be damaged.
    Column("pins", Integer, nullable=False),
    Column("leases", Integer, nullable=False),
    Column("lease_end", Double, nullable=False),
    Index("chunks_by_use", "pins", "lease_end"),
)

# Which tokens have shown, by uploading it, that they have a chunk. Only for those limited to runs.
chunk_holders = Table(
    "chunk_holders",
    metadata,
    Column("sha256", _Name, primary_key=True),
    Column("holder", Text, primary_key=True),
)

graphs = Table(
    "graphs",
    metadata,
    Column("run", _Name, primary_key=True),
    Column("owner", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("prefix", Text, nullable=False),
    Column("create_time", Double, nullable=False),
    Column("due", Double, nullable=False),
    Index("graphs_by_due", "due"),
)

garbage = Table(
    "garbage",
    metadata,
    Column("key", Text, primary_key=True),
    Column("due", Double, nullable=False),
    Index("garbage_by_due", "due"),
)

# One row, about the storage that holds this database's objects.
storage = Table(
    "storage",
    metadata,
    Column("id", Text, primary_key=True),  # As in the storage's marker.
    Column("generation", BigInteger),  # See `jobs.guard`. Null until the storage has been indexed.
    Column("restored", BigInteger),  # The generation at which this database last had to catch up.
)

workers = Table(
    "workers",
    metadata,
    Column("id", _Name, primary_key=True),
    Column("heartbeat_time", Double, nullable=False),
    Column("record", LargeBinary, nullable=False),
)

pools = Table(
    "pools",
    metadata,
    Column("name", Text, primary_key=True),
    Column("seen_time", Double, nullable=False),
    Column("record", LargeBinary, nullable=False),
)

events = Table(
    "events",
    metadata,
    Column("sequence", BigInteger, primary_key=True, autoincrement=False),
    Column("nonce", Text, nullable=False),
    Column("time", Double, nullable=False),
    Column("run", _Name, nullable=False),
    Column("record", LargeBinary, nullable=False),
    Index("events_by_time", "time"),
)

# For each webhook, the last event whose delivery has been queued.
receivers = Table(
    "receivers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("sequence", BigInteger, nullable=False),
)

# Who is signed in to the web page.
sessions = Table(
    "sessions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("due", Double, nullable=False),
)

# Random values that all the processes of a service share.
secrets = Table(
    "secrets",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
)
