"""Which workers are alive. DBOS does not notice one that dies."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import msgspec

from offramp_service.db import records
from offramp_service.db.database import Transaction
from offramp_service.db.model import Job, State
from offramp_service.db.schema import jobs, workers

_LISTED_SECONDS = 600
"""How long a dead worker is still shown."""


class Identity(msgspec.Struct, frozen=True):
    id: str
    host: str
    slots: int
    timeout_seconds: float
    versions: dict[str, str]
    pool: str = ""


@dataclass(frozen=True)
class Heartbeat:
    worker: Identity
    time: float
    age: float

    @property
    def alive(self) -> bool:
        return self.age < self.worker.timeout_seconds

    @property
    def forgettable(self) -> bool:
        return self.age > self.worker.timeout_seconds + _LISTED_SECONDS


def beat(tx: Transaction, worker: Identity) -> None:
    """Commits by itself, in a transaction for reading: a heartbeat must not wait for its turn."""
    tx.check_revision()
    record = msgspec.msgpack.encode(worker)
    tx.upsert(workers, {"id": worker.id, "heartbeat_time": tx.now, "record": record})
    tx.connection.commit()


def heartbeats(tx: Transaction) -> list[Heartbeat]:
    return [
        Heartbeat(
            msgspec.msgpack.decode(row.record, type=Identity),
            row.heartbeat_time,
            tx.now - row.heartbeat_time,
        )
        for row in tx.execute(workers.select().order_by(workers.c.id)).all()
    ]


def running(tx: Transaction) -> list[Job]:
    return records.select(tx, jobs.c.state == State.RUNNING.value)


def has_room(tx: Transaction, pool: str | None) -> bool:
    """Whether a worker that takes from this queue has a free slot."""
    busy = Counter(job.worker for job in running(tx))
    return any(
        each.alive and pool in (None, each.worker.pool) and busy[each.worker.id] < each.worker.slots
        for each in heartbeats(tx)
    )


def forget(tx: Transaction, worker_id: str) -> None:
    tx.execute(workers.delete().where(workers.c.id == worker_id))
