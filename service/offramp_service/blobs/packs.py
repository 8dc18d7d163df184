"""A pack is a job's `weights.safetensors`, in which its chunks are stored as they arrive.

The object of such a chunk only says where in the pack its bytes lie. The worker adds what did not
arrive that way and publishes the pack itself, by a hard link. So a storage folder writes each byte
once, and holds it once.

A pack's name begins with a digest of the snapshot and its layout, and only checked bytes are
written. So however late or often anyone writes to a pack, no byte in it ever changes.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from offramp.snapshot.format.tensorfile import Header
from offramp_service.blobs import garbage
from offramp_service.db import schema
from offramp_service.db.database import Transaction
from offramp_service.db.model import Digest, Part
from offramp_service.db.schema import chunks, places
from offramp_service.storage import FolderStorage, MissingObject, Storage, layout


class Range(NamedTuple):
    position: int
    size: int


class Place(NamedTuple):
    """Where a chunk's bytes go, one range after the other."""

    pack: str
    ranges: list[Range]


def fingerprint(parts: Sequence[Part], header: Header) -> str:
    contents = [part.files for part in parts], header.encoded
    return hashlib.sha256(msgspec.msgpack.encode(contents, order="deterministic")).hexdigest()[:24]


def among(keys: Iterable[str], fingerprint: str) -> str | None:
    """The key of a snapshot's own pack, if one of its chunks, which have these keys, lies there."""
    names = filter(None, map(layout.pack_of, keys))
    return next((layout.pack(name) for name in names if name.startswith(fingerprint)), None)


def place_of(tx: Transaction, digest: Digest) -> Place | None:
    query = sa.select(places.c.pack, places.c.ranges).where(
        places.c.sha256 == digest.sha256, places.c.size == digest.size
    )
    row = tx.execute(query).first()
    return row and Place(row.pack, msgspec.json.decode(row.ranges, type=list[Range]))


def put(storage: FolderStorage, key: str, path: Path, place: Place) -> None:
    """Store the chunk that is in a file."""
    with path.open("rb") as file:
        pieces = ((position, file.read(size)) for position, size in place.ranges)
        storage.fill(layout.pack(place.pack), pieces)
    storage.put(key, msgspec.json.encode(place.ranges))


def get(storage: Storage, key: str) -> bytes:
    """A chunk's bytes, wherever they lie."""
    data = storage.get(key)
    if (name := layout.pack_of(key)) is None:
        return data
    try:
        ranges = msgspec.json.decode(data, type=list[Range])
    except msgspec.DecodeError:
        raise MissingObject(f"{storage.location(key)} is damaged.") from None

    def read(position: int, size: int) -> bytes:
        with closing(storage.read(layout.pack(name), position, size)) as blocks:
            return next(blocks, b"")

    return b"".join(read(*each) for each in ranges)


def stragglers(tx: Transaction, name: str, size: int) -> list[Digest]:
    """The chunks that are still needed, if they keep a pack of over twice their size."""
    needed = (chunks.c.pins > 0) | (chunks.c.lease_end > tx.now)
    query = sa.select(chunks.c.sha256, chunks.c.size).where(needed, chunks.c.key.endswith(name))
    digests = [Digest(*row) for row in tx.execute(query)]
    is_sparse = 2 * sum(digest.size for digest in digests) < size
    return digests if is_sparse and not _any(tx, places.c.pack == name) else []


def is_unused(tx: Transaction, name: str) -> bool:
    """Whether no chunk lies there, is being written there, or may yet be."""
    in_pack = (key.endswith(name) for key in (chunks.c.key, schema.garbage.c.key))
    return not any(_any(tx, each) for each in (places.c.pack == name, *in_pack))


def discard_if_unused(tx: Transaction, name: str) -> None:
    if is_unused(tx, name):
        garbage.discard(tx, layout.pack(name))


def _any(tx: Transaction, condition: sa.ColumnElement[bool]) -> bool:
    return tx.execute(sa.select(sa.exists().where(condition))).scalar_one()
