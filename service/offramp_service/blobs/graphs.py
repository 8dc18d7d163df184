"""The index of converted graphs.

A graph comes from a submitter's code, so only jobs of the same run and the same token see it.
"""

from __future__ import annotations

from typing import NamedTuple

import sqlalchemy as sa

from offramp_service.blobs import garbage
from offramp_service.db.database import Transaction
from offramp_service.db.model import Job
from offramp_service.db.schema import graphs

_PER_RUN = 12
"""A run keeps this many, or as many as one job has brought."""
_IDLE_SECONDS = 7 * 24 * 3600


class StoredGraph(NamedTuple):
    key: str
    prefix: str


def offer(tx: Transaction, job: Job) -> list[StoredGraph]:
    """The graphs that the job may use, which are then kept for longer."""
    tx.execute(graphs.update().where(_scope(job)).values(due=tx.now + _IDLE_SECONDS))
    return _newest_first(tx, job)


def add(tx: Transaction, job: Job, graph: StoredGraph, brought: int = 1) -> None:
    """Record a graph whose files were written under a reserved prefix."""
    garbage.adopt(tx, graph.prefix)
    others = []
    for earlier in _newest_first(tx, job):
        if earlier.key == graph.key:
            drop(tx, earlier.prefix)
        else:
            others.append(earlier)
    for oldest in others[max(_PER_RUN, brought) - 1 :]:
        drop(tx, oldest.prefix)
    times = {"create_time": tx.now, "due": tx.now + _IDLE_SECONDS}
    tx.execute(graphs.insert().values(run=job.run, owner=job.owner, **graph._asdict(), **times))


def idle(tx: Transaction, limit: int) -> list[str]:
    query = sa.select(graphs.c.prefix).where(graphs.c.due <= tx.now)
    return list(tx.execute(query.limit(limit)).scalars())


def drop(tx: Transaction, prefix: str) -> None:
    tx.execute(graphs.delete().where(graphs.c.prefix == prefix))
    garbage.discard(tx, prefix)


def drop_run(tx: Transaction, run: str) -> None:
    for prefix in tx.execute(sa.select(graphs.c.prefix).where(graphs.c.run == run)).scalars().all():
        drop(tx, prefix)


def _scope(job: Job) -> sa.ColumnElement[bool]:
    return (graphs.c.run == job.run) & (graphs.c.owner == job.owner)


def _newest_first(tx: Transaction, job: Job) -> list[StoredGraph]:
    query = sa.select(graphs.c.key, graphs.c.prefix).where(_scope(job))
    return [StoredGraph(*row) for row in tx.execute(query.order_by(graphs.c.create_time.desc()))]
