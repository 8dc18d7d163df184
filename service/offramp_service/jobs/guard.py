"""Keeps a database that is out of date from deleting or overwriting anything.

The database and the storage's marker each hold a generation. Whoever is about to accept a job, to
write an export or a pointer, or to delete an object, first raises the database's and then copies it
to the marker. So a database with a lower one than the marker's is a backup, and has missed some
change. It must catch up with the storage before it may make another.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import msgspec

from offramp_service.base.errors import DiskFull
from offramp_service.base.logs import log
from offramp_service.db import schema
from offramp_service.db.database import Database, Transaction
from offramp_service.jobs.lifecycle import Lifecycle
from offramp_service.jobs.reindex.procedure import (
    Lag,
    Overtaken,
    Reindexing,
    Summary,
    generation,
)
from offramp_service.storage import Storage
from offramp_service.storage.base import Marker

T = TypeVar("T")


class Guard:
    def __init__(self, database: Database, storage: Storage, lifecycle: Lifecycle) -> None:
        self._database = database
        self._storage = storage
        self._lifecycle = lifecycle
        self._catching_up = threading.Lock()

    def change(self, decide: Callable[[Transaction], T]) -> T:
        """Decide on a change of the storage, in a transaction of a database that is up to date."""
        while True:
            marker = self._storage.marker()
            with self._database.write() as tx:
                current = generation(tx)
                if current is not None and current >= marker.generation:
                    decision = decide(tx)
                    tx.execute(schema.storage.update().values(generation=current + 1))
                    break
            self.catch_up()
        self._mark(marker, current + 1)
        return decision

    def catch_up(self) -> Summary | None:
        """Reindex if the database is behind the storage, and else return None."""
        if self._lag() is None:
            return None
        with self._catching_up, suppress(Overtaken):
            if lag := self._lag():
                if lag.database is not None:
                    log.warning("the database is behind the storage")
                return self._reindex(lag)
        return None

    def reindex(self) -> Summary:
        """Look through the whole storage, even if there is no sign that the database is behind."""
        return self.catch_up() or self._reindex(None)

    def keep_watch(self) -> None:
        """Catch up, and mend a marker that a slow process has set back."""
        # In this order: the marker is copied from the database, which can only have risen since.
        marker = self._storage.marker()
        with self._database.read() as tx:
            current = generation(tx)
        if current is None or current < marker.generation:
            self.catch_up()
        elif current > marker.generation:
            self._mark(marker, current)

    def _lag(self) -> Lag | None:
        stored = self._storage.marker().generation
        with self._database.read() as tx:
            current = generation(tx)
        return Lag(current, stored) if current is None or current < stored else None

    def _mark(self, marker: Marker, current: int) -> None:
        with suppress(DiskFull):  # Deleting must go on, since only that makes room.
            self._storage.mark(msgspec.structs.replace(marker, generation=current))

    def _reindex(self, lag: Lag | None) -> Summary:
        found = Reindexing(self._database, self._storage, self._lifecycle, lag).run()
        if found != Summary():
            counts = {"adopted": found.adopted, "found": found.found, "missing": found.missing}
            log.warning("storage reindexed", **counts, passed_over=len(found.passed_over))
        return found
