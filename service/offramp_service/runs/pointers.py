"""`RUN@NAME`: the job that each name stands for, and whether the storage says so yet."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from offramp_service.db import events, records
from offramp_service.db.database import Transaction
from offramp_service.db.schema import pointers
from offramp_service.db.signals import UNTIDY


class Pointer(NamedTuple):
    run: str
    name: str
    job_id: str | None
    history: bytes | None = None
    """See `aliases`."""

    @property
    def is_public(self) -> bool:
        """Whether users know it as `RUN@NAME`. The others are described in `marks`."""
        return "/" not in self.name


def target(tx: Transaction, run: str, name: str) -> str | None:
    query = sa.select(pointers.c.job_id).where(pointers.c.run == run, pointers.c.name == name)
    return tx.execute(query).scalar()


def history(tx: Transaction, run: str, name: str) -> bytes | None:
    return _find(tx, run, name).history


def point(tx: Transaction, run: str, name: str, job_id: str | None, reason: str = "") -> None:
    if (before := _find(tx, run, name)).job_id == job_id:
        return
    _store(
        tx, pointer := Pointer(run, name, job_id, before.history if job_id else None), stale=True
    )
    if pointer.is_public:
        job = records.find(tx, job_id or "")
        events.record(tx, run, events.Change("alias.moved", job, name, before.job_id or "", reason))


def keep_history(tx: Transaction, run: str, name: str, history: bytes) -> None:
    _store(tx, _find(tx, run, name)._replace(history=history), stale=True)


def rewrite(tx: Transaction, pointer: Pointer) -> None:
    """Have its object written again, though it names the same job."""
    _store(tx, pointer, stale=True)


def of_runs(tx: Transaction, runs: Sequence[str]) -> list[Pointer]:
    return _select(tx, pointers.c.run.in_(runs) & pointers.c.job_id.is_not(None))


def stale(tx: Transaction) -> list[Pointer]:
    return _select(tx, pointers.c.stale == sa.true())


def note_written(tx: Transaction, written: Pointer) -> None:
    """Note what the storage has, which is stale unless it is what the database says by now."""
    run, name = written.run, written.name
    wanted = _find(tx, run, name)
    if wanted == written and wanted.job_id is None:
        tx.execute(pointers.delete().where(pointers.c.run == run, pointers.c.name == name))
    else:
        _store(tx, wanted, stale=wanted != written)


def _find(tx: Transaction, run: str, name: str) -> Pointer:
    found = _select(tx, (pointers.c.run == run) & (pointers.c.name == name))
    return found[0] if found else Pointer(run, name, None)


def _store(tx: Transaction, pointer: Pointer, *, stale: bool) -> None:
    tx.upsert(pointers, {**pointer._asdict(), "stale": stale})
    if stale:
        tx.topics.add(UNTIDY)


def _select(tx: Transaction, condition: sa.ColumnElement[bool]) -> list[Pointer]:
    query = sa.select(*(pointers.c[field] for field in Pointer._fields)).where(condition)
    return [Pointer(*row) for row in tx.execute(query)]
