"""Reading and writing a job's row."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import msgspec
import sqlalchemy as sa

from offramp_service.base.errors import NotFound
from offramp_service.db.database import Transaction
from offramp_service.db.model import BEST, LATEST, Job, State
from offramp_service.db.schema import job_logs, jobs, pointers, tombstones

_decode = msgspec.msgpack.Decoder(Job).decode
_BY_ID = sa.select(jobs.c.record).where(jobs.c.id == sa.bindparam("id"))
_BY_POINTER = (
    sa.select(jobs.c.record)
    .join(pointers, pointers.c.job_id == jobs.c.id)
    .where(pointers.c.run == sa.bindparam("run"), pointers.c.name == sa.bindparam("name"))
)

Position = tuple[int, str]
"""A job's place in the order of submission."""


class Retired(NotFound):
    """Retention removed the job not long ago. `job` says how it ended."""

    def __init__(self, job: Job) -> None:
        super().__init__(
            f"Job {job.id} succeeded, and was then removed under the keep_best and keep_last of "
            f"the run {job.run!r}. Pin a job or give it an alias to keep it."
        )
        self.job = job


def find(tx: Transaction, job_id: str) -> Job | None:
    record = tx.execute(_BY_ID, {"id": job_id}).scalar()
    return None if record is None else _decode(record)


def resolve(tx: Transaction, reference: str) -> Job:
    """The job named by an id or by `RUN@NAME`."""
    run, at, name = reference.partition("@")
    if not at:
        if job := find(tx, reference):
            return job
        tombstone = tx.execute(tombstones.select().where(tombstones.c.job_id == reference)).first()
        if tombstone and tombstone.record:
            raise Retired(_decode(tombstone.record))
        raise NotFound(f"Job {reference} was deleted." if tombstone else f"There is no job {run}.")
    if record := tx.execute(_BY_POINTER, {"run": run, "name": name}).scalar():
        return _decode(record)
    lacking = {
        LATEST: "no successful job",
        BEST: "no best job. That takes a `monitor`, and a successful job with that metric",
    }
    raise NotFound(f"The run {run!r} has {lacking.get(name, f'no alias {name!r}')}.")


def select(
    tx: Transaction, *conditions: sa.ColumnElement[bool], limit: int | None = None
) -> list[Job]:
    query = sa.select(jobs.c.record).where(*conditions).limit(limit)
    return [_decode(record) for record in tx.execute(query).scalars()]


def page(
    tx: Transaction,
    run: str,
    states: Collection[State],
    newest_first: bool,
    after: Position | None,
    size: int,
) -> list[Job]:
    order = (jobs.c.submit_micros, jobs.c.id)
    query = sa.select(jobs.c.record).where(jobs.c.dry_run == sa.false())
    if run:
        query = query.where(jobs.c.run == run)
    if states:
        query = query.where(jobs.c.state.in_([state.value for state in states]))
    if after:
        position = sa.tuple_(*order)
        query = query.where(position < after if newest_first else position > after)
    query = query.order_by(*(column.desc() if newest_first else column for column in order))
    return [_decode(record) for record in tx.execute(query.limit(size)).scalars()]


def row(job: Job) -> dict[str, Any]:
    return {
        "id": job.id,
        "run": job.run,
        "state": job.state.value,
        "dry_run": job.spec.dry_run,
        "submit_micros": job.submit_micros,
        "queue_time": job.queue_time,
        "due": job.due,
        "record": msgspec.msgpack.encode(job),
    }


def insert(tx: Transaction, job: Job) -> None:
    tx.execute(jobs.insert(), row(job))


def update(tx: Transaction, job: Job, **changes: Any) -> Job:
    """Store the job with the changes, and return it so."""
    job = msgspec.structs.replace(job, **changes)
    values = row(job)
    tx.execute(jobs.update().where(jobs.c.id == values.pop("id")), values)
    return job


def read_log(tx: Transaction, job_id: str) -> str:
    text = tx.execute(sa.select(job_logs.c.text).where(job_logs.c.job_id == job_id)).scalar()
    return bytes(text or b"").decode()


def write_log(tx: Transaction, job_id: str, text: str) -> None:
    tx.upsert(job_logs, {"job_id": job_id, "text": text.encode(errors="replace")})


def backlog(tx: Transaction) -> tuple[dict[State, int], float]:
    """How many jobs are in each state that is not final, and the longest wait in the queue."""
    counts = {state: 0 for state in State if not state.is_final}
    waited = 0.0
    for state, count, since in tx.execute(
        sa.select(jobs.c.state, sa.func.count(), sa.func.min(jobs.c.queue_time))
        .where(jobs.c.state.in_([state.value for state in counts]))
        .group_by(jobs.c.state)
    ).all():
        counts[State(state)] = count
        if state == State.QUEUED:
            waited = max(0.0, tx.now - since)
    return counts, waited
