"""Parts whose chunks are still on their way, from which each chunk gets its place in a pack.

An announcement is only a hint. It pins nothing, and no job depends on it.
"""

from __future__ import annotations

import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import msgspec
import sqlalchemy as sa

from offramp.errors import SnapshotError
from offramp.snapshot.format.assemble import Assembly
from offramp_service.base.errors import Invalid
from offramp_service.blobs import chunks, packs, reading, snapshots
from offramp_service.blobs.packs import Range
from offramp_service.db.database import Database, Transaction, batches
from offramp_service.db.model import Digest, Part
from offramp_service.db.schema import announcements, places
from offramp_service.storage import Storage

_MOST_RANGES = 64  # Each is a write that waits for the disk.


class _Budget:
    """For the headers of a few hundred ranks. A request must not keep the API busy for long."""

    bytes_left, reads_left = 2**25, 2**10


class _File(reading.ChunkedFile):
    def __init__(
        self, digests: Sequence[Digest], cache: reading.ChunkCache, budget: _Budget
    ) -> None:
        super().__init__(digests, cache)
        self._budget = budget

    def read(self, offset: int, length: int) -> bytes | memoryview:
        self._budget.bytes_left -= length
        self._budget.reads_left -= 1
        if min(self._budget.bytes_left, self._budget.reads_left) < 0:
            raise SnapshotError("Its headers are too large to plan a pack from.")
        return super().read(offset, length)


def announce(database: Database, storage: Storage, job_id: str, part: Part, seconds: float) -> None:
    """Once every rank is known and its headers are stored, plan the job's pack."""
    with database.write() as tx:
        row = {"job_id": job_id, "rank": part.rank, "due": tx.now + seconds}
        tx.upsert(announcements, row | {"record": msgspec.msgpack.encode(part)})
        parts = _parts(tx, job_id, part.world_size)
    with suppress(SnapshotError, Invalid, reading.DamagedChunk), ThreadPoolExecutor(1) as pool:
        cache = reading.ChunkCache(pool, partial(reading.fetch, database, storage))
        budget = _Budget()
        files = [{n: _File(each, cache, budget) for n, each in p.files.items()} for p in parts]
        if files and not (assembly := Assembly(files)).scatters:
            _plan(database, job_id, parts, assembly)


def stale(tx: Transaction, limit: int) -> list[str]:
    query = sa.select(announcements.c.job_id).where(announcements.c.due <= tx.now)
    return list(tx.execute(query.limit(limit)).scalars())


def drop(tx: Transaction, job_id: str) -> None:
    for table in (announcements, places):
        tx.execute(table.delete().where(table.c.job_id == job_id))


def _parts(tx: Transaction, job_id: str, world_size: int) -> list[Part]:
    """In order of rank. Empty unless all are announced or there, and some are still awaited."""
    query = sa.select(announcements.c.record).where(announcements.c.job_id == job_id)
    announced = [msgspec.msgpack.decode(each, type=Part) for each in tx.execute(query).scalars()]
    by_rank = {part.rank: part for part in (*announced, *snapshots.load(tx, job_id))}
    is_known = announced and by_rank.keys() == set(range(world_size))
    return [by_rank[rank] for rank in range(world_size)] if is_known else []


def _plan(database: Database, job_id: str, parts: Sequence[Part], assembly: Assembly) -> None:
    fingerprint, ranges = packs.fingerprint(parts, assembly.header), dict(_ranges(assembly))
    name = fingerprint + secrets.token_hex(6)
    with database.write() as tx:
        planned = sa.select(places.c.pack).where(places.c.job_id == job_id).limit(1)
        is_repeated = (tx.execute(planned).scalar() or "").startswith(fingerprint)
        if is_repeated or _parts(tx, job_id, len(parts)) != parts:
            return
        missing = list({each.sha256: each for each in chunks.missing(tx, list(ranges))}.values())
        if 2 * sum(digest.size for digest in missing) < assembly.header.file_size:
            return  # Its chunks would soon be moved out again.
        tx.execute(places.delete().where(places.c.job_id == job_id))
        for some in batches(missing):
            tx.execute(places.delete().where(places.c.sha256.in_([each.sha256 for each in some])))
            rows = [
                {"sha256": d.sha256, "size": d.size, "ranges": msgspec.json.encode(ranges[d])}
                for d in some
            ]
            tx.execute(places.insert().values(job_id=job_id, pack=name), rows)


def _ranges(assembly: Assembly) -> Iterator[tuple[Digest, list[Range]]]:
    """Of each chunk that holds nothing but a few stretches of the whole weights."""
    found: dict[tuple[reading.ChunkedFile, int], list[Range]] = defaultdict(list)
    for file, index, span, target in reading.moves(assembly):
        found[file, index].append(Range(target, span.stop - span.start))
    for (file, index), ranges in found.items():
        digest = file.digests[index]
        if len(ranges) <= _MOST_RANGES and sum(each.size for each in ranges) == digest.size:
            yield digest, ranges
