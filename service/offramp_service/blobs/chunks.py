"""Which chunks are stored, and who needs them.

An upload leases a chunk, and creating the job turns that lease into a pin. A lease that is never
used runs out. A chunk with neither is collected.

A token that is limited to some runs is a `holder`. For it, only the chunks that it has uploaded
exist, or it could have another team's bytes published by naming their digest.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from offramp_service.base.errors import Invalid
from offramp_service.blobs import garbage
from offramp_service.db.database import Transaction, batches
from offramp_service.db.model import Digest
from offramp_service.db.schema import chunk_holders, chunks
from offramp_service.db.signals import UNTIDY


def locate(tx: Transaction, digests: Iterable[Digest]) -> dict[Digest, str]:
    """The key of each chunk that is stored."""
    wanted = set(digests)
    found: dict[str, tuple[int, str]] = {}
    for batch in batches([digest.sha256 for digest in wanted]):
        query = sa.select(chunks.c.sha256, chunks.c.size, chunks.c.key).where(
            chunks.c.sha256.in_(batch), chunks.c.key.is_not(None)
        )
        found |= {sha256: (size, key) for sha256, size, key in tx.execute(query)}
    for digest in wanted:
        if digest.sha256 in found and (size := found[digest.sha256][0]) != digest.size:
            raise Invalid(f"Chunk {digest.sha256} has {size} bytes, not {digest.size}.")
    return {digest: found[digest.sha256][1] for digest in wanted if digest.sha256 in found}


def missing(tx: Transaction, digests: Sequence[Digest], holder: str | None = None) -> list[Digest]:
    stored = locate(tx, known_to(tx, holder, digests))
    return [digest for digest in digests if digest not in stored]


def known_to(tx: Transaction, holder: str | None, digests: Sequence[Digest]) -> Sequence[Digest]:
    if holder is None:
        return digests
    query = sa.select(chunk_holders.c.sha256).where(chunk_holders.c.holder == holder)
    held: set[str] = set()
    for batch in batches([digest.sha256 for digest in digests]):
        held.update(tx.execute(query.where(chunk_holders.c.sha256.in_(batch))).scalars())
    return [digest for digest in digests if digest.sha256 in held]


def lease(tx: Transaction, digests: Sequence[Digest], seconds: float) -> None:
    _update(tx, digests, **_leased(tx, seconds))


def add(
    tx: Transaction, digest: Digest, key: str, lease_seconds: float, holder: str | None = None
) -> None:
    """Record a chunk that was written under a reserved key, and lease it."""
    if holder is not None:
        tx.upsert(chunk_holders, {"sha256": digest.sha256, "holder": holder})
    if locate(tx, [digest]):
        garbage.discard(tx, key)  # Another upload was quicker.
        lease(tx, [digest], lease_seconds)
        return
    garbage.adopt(tx, key)
    row = {"sha256": digest.sha256, "size": digest.size, "key": key, "pins": 0, "leases": 1}
    row["lease_end"] = tx.now + lease_seconds
    tx.upsert(chunks, row, key=key, **_leased(tx, lease_seconds))


def pin(tx: Transaction, digests: Sequence[Digest]) -> None:
    others = chunks.c.leases > 1
    _update(
        tx,
        digests,
        pins=chunks.c.pins + 1,
        leases=sa.case((others, chunks.c.leases - 1), else_=0),
        lease_end=sa.case((others, chunks.c.lease_end), else_=0.0),
    )


def unpin(tx: Transaction, digests: Sequence[Digest]) -> None:
    _update(tx, digests, pins=chunks.c.pins - 1)
    tx.topics.add(UNTIDY)


def drop_damaged(tx: Transaction, sha256: str, key: str) -> None:
    """Count a chunk as missing, so that the next upload of it mends the jobs that pin it."""
    damaged = chunks.update().where(chunks.c.sha256 == sha256, chunks.c.key == key)
    tx.execute(damaged.values(key=None))
    garbage.discard(tx, key)


def move(tx: Transaction, digest: Digest, key: str) -> None:
    """Have a chunk's copy, written under a reserved key, take its place."""
    if old := locate(tx, [digest]).get(digest):
        garbage.adopt(tx, key)
        _update(tx, [digest], key=key)
    garbage.discard(tx, old or key)


def unused(tx: Transaction, limit: int) -> list[tuple[str, str | None]]:
    query = sa.select(chunks.c.sha256, chunks.c.key).where(
        chunks.c.pins == 0, chunks.c.lease_end <= tx.now
    )
    return [(sha256, key) for sha256, key in tx.execute(query.limit(limit))]


def collect(tx: Transaction, chunk: tuple[str, str | None]) -> None:
    sha256, key = chunk
    for table in (chunks, chunk_holders):
        tx.execute(table.delete().where(table.c.sha256 == sha256))
    garbage.discard(tx, key)


def _leased(tx: Transaction, seconds: float) -> dict[str, Any]:
    running = chunks.c.lease_end > tx.now
    return {
        "leases": sa.case((running, chunks.c.leases + 1), else_=1),
        "lease_end": tx.now + seconds,
    }


def _update(tx: Transaction, digests: Sequence[Digest], **values: Any) -> None:
    for batch in batches([digest.sha256 for digest in digests]):
        tx.execute(chunks.update().where(chunks.c.sha256.in_(batch)).values(values))
