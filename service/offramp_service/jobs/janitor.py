"""Deadlines, pointer objects and garbage. Any number of janitors may work at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec

from offramp_service.base.errors import DiskFull
from offramp_service.blobs import chunks, garbage, graphs, snapshots
from offramp_service.db import records
from offramp_service.db.database import Database, Transaction, outages
from offramp_service.db.model import Job, State
from offramp_service.db.queue import job_of
from offramp_service.db.schema import jobs
from offramp_service.db.signals import UNTIDY
from offramp_service.jobs.lifecycle import Lifecycle, held
from offramp_service.jobs.submission import stop_waiting
from offramp_service.runs import pointers, ranking
from offramp_service.storage import Storage, layout

T = TypeVar("T")

_BATCH = 100
_POINTER_FORMAT = 1


class Janitor:
    def __init__(self, database: Database, storage: Storage, lifecycle: Lifecycle) -> None:
        self._database = database
        self._storage = storage
        self._lifecycle = lifecycle

    def sweep(self) -> None:
        """Do a batch of each chore, and signal if there may be more."""
        self._each(_overdue, self._expire)
        self._each(chunks.unused, chunks.collect)
        self._each(graphs.idle, graphs.drop)
        self._each(ranking.forgettable, ranking.forget)
        self._forget_tickets()
        # In this order, a pointer never names files that are gone.
        marked = self._mark_due()
        with suppress(DiskFull):  # Then deleting must come first.
            self._write_pointers()
        self._delete(marked)

    def _each(
        self, find: Callable[[Transaction, int], Sequence[T]], act: Callable[[Transaction, T], None]
    ) -> None:
        with self._database.read() as tx:
            if not find(tx, 1):
                return
        with self._database.write() as tx:
            for item in find(tx, _BATCH):
                act(tx, item)
            tx.topics.add(UNTIDY)

    def _expire(self, tx: Transaction, job: Job) -> None:
        if job.state is State.PENDING:
            stop_waiting(tx, self._lifecycle, job)
        elif job.spec.dry_run and not job.is_protected:
            ranking.delete(tx, job)
        else:
            snapshots.give_up(tx, job)

    def _forget_tickets(self) -> None:
        with outages():
            tickets = self._database.queue.used(_BATCH)
        if not tickets:
            return
        with self._database.write() as tx:
            for ticket in tickets:
                if job := held(tx, job_of(ticket), ticket):
                    self._lifecycle.lose_attempt(tx, job, "A worker dropped it.")
            if len(tickets) == _BATCH:
                tx.topics.add(UNTIDY)
        with outages():
            self._database.queue.forget(tickets)

    def _mark_due(self) -> list[str]:
        with self._database.read() as tx:
            if not garbage.is_due(tx):
                return []
        with self._database.write() as tx:
            return garbage.mark_due(tx, _BATCH)

    def _delete(self, keys: list[str]) -> None:
        for key in keys:
            self._storage.delete(key)
        if keys:
            with self._database.write() as tx:
                garbage.forget(tx, keys)
                if len(keys) == _BATCH:
                    tx.topics.add(UNTIDY)

    def _write_pointers(self) -> None:
        with self._database.read() as tx:
            stale = [(each, records.find(tx, each.job_id or "")) for each in pointers.stale(tx)]
        for pointer, job in stale:
            key = layout.pointer(pointer.run, pointer.name)
            if job:
                self._storage.put(key, _pointer_object(job))
            elif pointer.job_id is None:
                self._storage.delete(key)
            with self._database.write() as tx:
                pointers.note_written(tx, pointer)


def _overdue(tx: Transaction, limit: int) -> list[Job]:
    return records.select(tx, jobs.c.due <= tx.now, limit=limit)


def _pointer_object(job: Job) -> bytes:
    contents = {
        "format": _POINTER_FORMAT,
        "job_id": job.id,
        "run": job.run,
        "step": job.spec.step,
        # Beside the pointer, so that a copy of the run's folder works wherever it is put.
        "folder": (job.prefix or "").split("/")[-2],
        "files": {name: msgspec.structs.asdict(digest) for name, digest in job.artifacts.items()},
    }
    return msgspec.json.format(msgspec.json.encode(contents)) + b"\n"
