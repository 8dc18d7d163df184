"""Parts whose chunks are still on their way, which lets a worker begin to fetch them.

An announcement is only a hint. It pins nothing, and no job depends on it.
"""

from __future__ import annotations

import msgspec
import sqlalchemy as sa

from offramp_service.blobs import snapshots
from offramp_service.db import schema
from offramp_service.db.database import Transaction
from offramp_service.db.model import Part
from offramp_service.db.schema import announcements
from offramp_service.db.signals import ANNOUNCED

_KEPT_SECONDS = 3600


def add(tx: Transaction, job_id: str, part: Part) -> None:
    row = {"job_id": job_id, "rank": part.rank, "world_size": part.world_size, "worker": None}
    row |= {"record": msgspec.msgpack.encode(part), "due": tx.now + _KEPT_SECONDS}
    tx.upsert(announcements, row)
    tx.topics.add(ANNOUNCED)


def unattended(tx: Transaction) -> str | None:
    """The newest job of which every part is announced or there, and that no worker fetches."""
    told, stored = announcements.c, schema.parts.c
    ranks = sa.union(
        sa.select(told.job_id, told.rank),
        sa.select(stored.job_id, stored.rank).where(stored.job_id.in_(sa.select(told.job_id))),
    ).subquery()
    known = sa.select(sa.func.count()).where(ranks.c.job_id == told.job_id).scalar_subquery()
    query = (
        sa.select(told.job_id)
        .where(told.world_size == known)
        .group_by(told.job_id)
        .having(sa.func.count(told.worker) == 0)
        .order_by(sa.func.max(told.due).desc())
    )
    return tx.execute(query.limit(1)).scalar()


def attend(tx: Transaction, job_id: str, worker: str) -> list[Part]:
    """Note who fetches the job, and return its parts in order of rank."""
    of_job = announcements.c.job_id == job_id
    tx.execute(announcements.update().where(of_job).values(worker=worker))
    records = tx.execute(sa.select(announcements.c.record).where(of_job)).scalars()
    announced = [msgspec.msgpack.decode(record, type=Part) for record in records]
    by_rank = {part.rank: part for part in (*announced, *snapshots.load(tx, job_id))}
    return [by_rank[rank] for rank in sorted(by_rank)]


def fetcher(tx: Transaction, job_id: str) -> str | None:
    query = sa.select(sa.func.max(announcements.c.worker)).where(announcements.c.job_id == job_id)
    return tx.execute(query).scalar()


def stale(tx: Transaction, limit: int) -> list[str]:
    query = sa.select(announcements.c.job_id).where(announcements.c.due <= tx.now)
    return list(tx.execute(query.limit(limit)).scalars())


def drop(tx: Transaction, job_id: str) -> None:
    tx.execute(announcements.delete().where(announcements.c.job_id == job_id))
