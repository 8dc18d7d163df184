"""Makes the database's lists of chunks and graphs agree with what the storage has."""

from __future__ import annotations

from dataclasses import dataclass

import sqlalchemy as sa

from offramp_service.blobs import garbage
from offramp_service.db import schema
from offramp_service.db.database import Database, Transaction
from offramp_service.db.schema import chunks
from offramp_service.storage import Entry, Storage, layout

_UNLISTED_SECONDS = 7 * 24 * 3600
"""Time enough to go back to a newer database, whose queued jobs may need these objects."""


@dataclass(frozen=True)
class Listing:
    expected: dict[str, str]
    """The key of each chunk that the database listed before the storage was read."""
    chunks: list[Entry]
    graphs: set[str]

    @staticmethod
    def take(database: Database, storage: Storage) -> Listing:
        with database.read() as tx:
            expected = _keys(tx)
        stored = [
            e for e in storage.entries(f"{layout.CHUNKS}/") if layout.CHUNK_KEY.fullmatch(e.key)
        ]
        graphs = (layout.GRAPH_PREFIX.match(e.key) for e in storage.entries(f"{layout.GRAPHS}/"))
        return Listing(expected, stored, {match[0] for match in graphs if match})

    @property
    def keys(self) -> dict[str, str]:
        """Of the stored chunks, by hash. Of several copies, the newest."""
        by_age = sorted(self.chunks, key=lambda entry: entry.time)
        return {_sha256(entry.key): entry.key for entry in by_age}

    def apply(self, tx: Transaction, *, storage_is_still: bool) -> None:
        """Count absent chunks as missing, and have unlisted objects collected in time."""
        present = {entry.key for entry in self.chunks}
        listed = garbage.listed(tx) | set(_keys(tx).values())
        listed |= set(tx.execute(sa.select(schema.graphs.c.prefix)).scalars())
        unlisted = (present | self.graphs) - listed
        # A chunk that was collected and sent again since a backup has another key now.
        copies = {_sha256(key): key for key in unlisted & present}
        for sha256, key in self.expected.items():
            if key not in present:
                copy = copies.get(sha256) if storage_is_still else None
                absent = chunks.update().where(chunks.c.sha256 == sha256, chunks.c.key == key)
                if tx.execute(absent.values(key=copy)).rowcount and copy:
                    unlisted.remove(copy)
        for key in unlisted:
            garbage.reserve(tx, key, _UNLISTED_SECONDS)


def _sha256(key: str) -> str:
    return key.split("/")[-1].partition(".")[0]


def _keys(tx: Transaction) -> dict[str, str]:
    query = sa.select(chunks.c.sha256, chunks.c.key).where(chunks.c.key.is_not(None))
    return {row.sha256: row.key for row in tx.execute(query)}
