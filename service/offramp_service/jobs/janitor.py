"""Deadlines, pointer objects and garbage. Any number of janitors may work at once."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from offramp_service.base.errors import DiskFull
from offramp_service.blobs import announcements, chunks, garbage, graphs, packs, reading, snapshots
from offramp_service.db import events, records
from offramp_service.db.database import Database, Transaction, outages
from offramp_service.db.model import Digest, Job, State
from offramp_service.db.schema import jobs
from offramp_service.db.signals import UNTIDY
from offramp_service.jobs.guard import Guard
from offramp_service.jobs.lifecycle import Lifecycle, holder
from offramp_service.jobs.submission import stop_waiting
from offramp_service.runs import marks, pointer_objects, pointers, removal
from offramp_service.runs.pointers import Pointer
from offramp_service.storage import Storage, layout

T = TypeVar("T")

_BATCH = 100

_Stale = list[tuple[Pointer, Job | None]]


@dataclass(frozen=True)
class Janitor:
    database: Database
    storage: Storage
    lifecycle: Lifecycle
    guard: Guard
    event_seconds: float

    def sweep(self) -> None:
        """Do a batch of each chore, and signal if there may be more."""
        self._each(_overdue, self._expire)
        self._each(marks.lapsed, _lapse)
        self._each(chunks.unused, chunks.collect)
        self._each(announcements.stale, announcements.drop)
        self._each(graphs.idle, graphs.drop)
        self._each(partial(events.expired, seconds=self.event_seconds), events.drop)
        self._forget_tickets()
        with self.database.read() as tx:
            is_tidy = not (garbage.is_due(tx) or pointers.stale(tx))
        if is_tidy:
            self.guard.keep_watch()
            return
        # In this order, a pointer never names files that are gone.
        marked, stale = self.guard.change(lambda tx: (garbage.mark_due(tx, _BATCH), _stale(tx)))
        with suppress(DiskFull):  # Then deleting must come first.
            self._write(stale)
        self._delete(marked)
        if names := set(filter(None, map(layout.pack_of, marked))):
            self.shrink_packs(names)

    def shrink_packs(self, among: Container[str] | None = None) -> None:
        """A few chunks that never change must not keep a whole model's weights."""
        for entry in self.storage.entries(f"{layout.PACKS}/"):
            match = layout.PACK_KEY.fullmatch(entry.key)
            if match and (among is None or match["pack"] in among):
                self._shrink(match["pack"], entry.size)

    def write_pointers(self) -> None:
        """Bring the storage's pointers up to date now, without waiting for a sweep."""
        self._write(self.guard.change(_stale))

    def _each(
        self, find: Callable[[Transaction, int], Sequence[T]], act: Callable[[Transaction, T], None]
    ) -> None:
        with self.database.read() as tx:
            if not find(tx, 1):
                return
        with self.database.write() as tx:
            for item in find(tx, _BATCH):
                act(tx, item)
            tx.topics.add(UNTIDY)

    def _expire(self, tx: Transaction, job: Job) -> None:
        if job.state is State.PENDING:
            stop_waiting(tx, self.lifecycle, job)
        elif job.spec.dry_run and not job.is_protected:
            removal.delete(tx, job)
        else:
            snapshots.give_up(tx, job)

    def _forget_tickets(self) -> None:
        with outages():
            tickets = self.database.queue.used(_BATCH)
        if not tickets:
            return
        with self.database.write() as tx:
            for ticket in tickets:
                if job := holder(tx, ticket):
                    self.lifecycle.put_off(tx, job, "A worker dropped the job.")
            if len(tickets) == _BATCH:
                tx.topics.add(UNTIDY)
        with outages():
            self.database.queue.forget(tickets)

    def _delete(self, keys: list[str]) -> None:
        for key in keys:
            self.storage.delete(key)
        if keys:
            with self.database.write() as tx:
                garbage.forget(tx, keys)
                if len(keys) == _BATCH:
                    tx.topics.add(UNTIDY)

    def _shrink(self, name: str, size: int) -> None:
        with self.database.read() as tx:
            is_unused, stragglers = packs.is_unused(tx, name), packs.stragglers(tx, name, size)
        if is_unused:
            self.guard.change(partial(packs.discard_if_unused, name=name))
        with suppress(DiskFull):
            for digest in stragglers[:_BATCH]:
                with suppress(reading.DamagedChunk):
                    self._move_out(digest)

    def _move_out(self, digest: Digest) -> None:
        key = layout.new_chunk(digest.sha256)
        data = reading.fetch(self.database, self.storage, digest)
        with self.database.write() as tx:
            garbage.reserve(tx, key)
        self.storage.put(key, data)
        with self.database.write() as tx:
            chunks.move(tx, digest, key)

    def _write(self, stale: _Stale) -> None:
        for pointer, job in stale:
            key = layout.pointer(pointer.run, pointer.name)
            if job:
                self.storage.put(key, pointer_objects.encode(job, pointer.history))
            elif pointer.job_id is None:
                self.storage.delete(key)
            with self.database.write() as tx:
                pointers.note_written(tx, pointer)


def _overdue(tx: Transaction, limit: int) -> list[Job]:
    return records.select(tx, jobs.c.due <= tx.now, limit=limit)


def _lapse(tx: Transaction, job: Job) -> None:
    removal.apply_retention(tx, marks.end_grace(tx, job))


def _stale(tx: Transaction) -> _Stale:
    return [(each, records.find(tx, each.job_id or "")) for each in pointers.stale(tx)]
