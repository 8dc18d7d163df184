"""The parts of a job's snapshot, which pin their chunks for as long as the job holds them."""

from __future__ import annotations

import hashlib

import msgspec
import sqlalchemy as sa

from offramp_service.blobs import chunks, garbage
from offramp_service.db import records
from offramp_service.db.database import Transaction, batches
from offramp_service.db.model import Job, Part
from offramp_service.db.schema import members, parts
from offramp_service.storage import layout


def add(tx: Transaction, job: Job, part: Part, fingerprint: str) -> None:
    chunks.pin(tx, part.digests)
    tx.execute(
        parts.insert().values(
            job_id=job.id,
            rank=part.rank,
            nonce=part.nonce,
            fingerprint=fingerprint,
            record=msgspec.msgpack.encode(part),
        )
    )


def earlier(tx: Transaction, job: Job, rank: int) -> tuple[str, str] | None:
    """The nonce and the fingerprint with which this rank's part arrived, if it has."""
    query = sa.select(parts.c.nonce, parts.c.fingerprint).where(
        parts.c.job_id == job.id, parts.c.rank == rank
    )
    row = tx.execute(query).first()
    return row and (row.nonce, row.fingerprint)


def load(tx: Transaction, job_id: str) -> list[Part]:
    """In order of rank. Empty once the snapshot is given up."""
    query = sa.select(parts.c.record).where(parts.c.job_id == job_id, parts.c.record.is_not(None))
    found = tx.execute(query.order_by(parts.c.rank)).scalars()
    return [msgspec.msgpack.decode(record, type=Part) for record in found]


def nonces(tx: Transaction, job: Job) -> dict[int, str]:
    query = sa.select(parts.c.rank, parts.c.nonce).where(parts.c.job_id == job.id)
    return {row.rank: row.nonce for row in tx.execute(query.order_by(parts.c.rank))}


def give_up(tx: Transaction, job: Job) -> Job:
    for part in load(tx, job.id):
        chunks.unpin(tx, part.digests)
    garbage.discard(tx, layout.receipts(job.id))
    tx.execute(parts.update().where(parts.c.job_id == job.id).values(record=None))
    return records.update(tx, job, holds_snapshot=False, due=None)


def join_team(tx: Transaction, job: Job) -> bool:
    """Record that the senders of a whole job belong together. False if they are known not to.

    A restart can split a job so that no rank sends twice: rank 0 before it, rank 1 after. The
    run's other jobs reveal that: there, the same nonce of rank 0 came with another one of rank 1.
    """
    senders = nonces(tx, job)
    if job.world_size == 1 or not all(senders.values()):
        return True
    team = hashlib.sha256(msgspec.msgpack.encode(senders)).hexdigest()
    known: set[str] = set()
    for batch in batches(list(senders.values())):
        query = members.select().where(
            members.c.run == job.run,
            members.c.nonce.in_(batch),
            members.c.world_size == job.world_size,
        )
        known |= {row.team for row in tx.execute(query) if senders[row.rank] == row.nonce}
    if not known:
        common = {"run": job.run, "world_size": job.world_size, "team": team}
        rows = [{"rank": rank, "nonce": nonce, **common} for rank, nonce in senders.items()]
        tx.execute(members.insert(), rows)
    return known <= {team}
