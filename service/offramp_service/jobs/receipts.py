"""What the storage holds of a job before it has files: each part's request, as it was accepted.

A client deletes its copy once it has the server's answer. So a database that is restored or lost
submits these again. A job's receipts go with its snapshot.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import msgspec

from offramp_service.base.errors import Conflict, Outage
from offramp_service.base.logs import log
from offramp_service.blobs import chunks, garbage, snapshots
from offramp_service.db import records
from offramp_service.db.database import Database, Transaction
from offramp_service.db.model import Job
from offramp_service.jobs import submission
from offramp_service.jobs.lifecycle import Lifecycle
from offramp_service.jobs.submission import Upload
from offramp_service.storage import MissingObject, Storage, layout

_SHARD_SECONDS = 1800
"""The wait for a sharded job's other parts, which a worker's settings do not have."""


class Receipt(msgspec.Struct, frozen=True):
    """A stored record, with those of its `Upload`: only add fields."""

    upload: Upload
    submit_micros: int


def keep(database: Database, storage: Storage, job: Job, upload: Upload) -> None:
    """Store the receipt of a part that a guarded change has just taken."""
    if job.spec.dry_run or upload.part.skip_reason or not job.holds_snapshot or job.removal:
        return
    prefix, receipt = layout.receipts(job.id), Receipt(upload, job.submit_micros)
    storage.put(f"{prefix}{upload.part.rank}", msgspec.msgpack.encode(receipt))
    with database.read() as tx:
        now = records.find(tx, job.id)
        has_part = now and (snapshots.earlier(tx, now, upload.part.rank) or not now.holds_snapshot)
        if not (has_part or records.is_gone(tx, job.id)):
            raise Outage("The database was restored while the job was being created.")
    if now is None or not now.holds_snapshot:  # Its receipts may have gone before this one came.
        with database.write() as tx:
            garbage.discard(tx, prefix)


def stored(storage: Storage) -> list[Receipt]:
    """Oldest first."""

    def read() -> Iterator[Receipt]:
        for entry in storage.entries(f"{layout.RECEIPTS}/"):
            with suppress(MissingObject, msgspec.DecodeError):
                yield msgspec.msgpack.decode(storage.get(entry.key), type=Receipt)

    return sorted(read(), key=lambda each: (each.submit_micros, each.upload.part.rank))


def redeem(
    tx: Transaction, lifecycle: Lifecycle, receipt: Receipt, keys: Mapping[str, str]
) -> bool:
    """Submit the part again, and return whether its job was unknown.

    `keys` has the storage's chunks by their hash. Nobody may be deleting from the storage.
    """
    upload = receipt.upload
    known = records.find(tx, upload.job_id)
    is_wanted = known.holds_snapshot if known else not records.is_gone(tx, upload.job_id)
    missing = chunks.missing(tx, upload.part.digests)
    if not is_wanted or any(digest.sha256 not in keys for digest in missing):
        garbage.discard(tx, layout.receipts(upload.job_id))
        return False
    for digest in missing:
        garbage.spare(tx, keys[digest.sha256])
        garbage.reserve(tx, keys[digest.sha256])
        chunks.add(tx, digest, keys[digest.sha256], _SHARD_SECONDS)
    age = max(0.0, tx.now - receipt.submit_micros / 1e6)
    again = replace(upload, upload_seconds=age, may_send_code=True, holder=None)
    with suppress(Conflict):
        submission.submit(tx, lifecycle, again, _SHARD_SECONDS)
    if known is None:
        tx.afterwards(lambda: log.info("job found again", job_id=upload.job_id))
    return known is None
