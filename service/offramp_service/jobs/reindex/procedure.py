"""The steps of reindexing. Each can be repeated, so a crash or a second process does no harm."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import sqlalchemy as sa

from offramp_export.manifest import Failure
from offramp_service.blobs import chunks, garbage, snapshots
from offramp_service.blobs.reconciliation import Listing
from offramp_service.db import records, schema
from offramp_service.db.database import Database, Transaction, batches
from offramp_service.db.model import Job, State
from offramp_service.db.schema import jobs
from offramp_service.jobs import receipts
from offramp_service.jobs.lifecycle import Lifecycle, enqueue
from offramp_service.jobs.reindex import survey
from offramp_service.jobs.reindex.adoption import Adoption
from offramp_service.runs import marks
from offramp_service.storage import Storage

_BATCH = 200
_ALREADY_REMOVED = Failure(
    "already_removed",
    "The database was restored from a backup in which this job was waiting. It had ended since, "
    "and both its snapshot and its files had been removed.",
)


@dataclass
class Summary:
    adopted: int = 0
    found: int = 0
    """How many jobs without files were submitted again."""
    missing: int = 0
    """How many jobs' files were gone."""
    passed_over: dict[str, str] = field(default_factory=dict)


class Overtaken(Exception):
    """Another process has caught up first, and the storage may have changed since."""


@dataclass(frozen=True)
class Lag:
    """The generations of a database that is behind, and of its storage."""

    database: int | None
    storage: int


def generation(tx: Transaction) -> int | None:
    return tx.execute(sa.select(schema.storage.c.generation)).scalar()


@dataclass(frozen=True)
class Reindexing:
    database: Database
    storage: Storage
    lifecycle: Lifecycle
    lag: Lag | None
    """While there is one, the guard lets nobody change the storage."""

    def run(self) -> Summary:
        listing = Listing.take(self.database, self.storage)
        with self._writing() as tx:
            listing.apply(tx, storage_is_still=self.lag is not None)

        # The database is read first, so a folder that it names and the survey lacks is gone.
        owners, pinned, passing = self._known()
        found = survey.take(self.storage, owners.keys() | (set() if self.lag else passing))
        adoption = Adoption(found, self.lifecycle, is_behind=self.lag is not None)
        summary = Summary()
        summary.passed_over = {k: why for k, why in found.passed_over.items() if k not in passing}

        oldest_first = sorted(found.exports, key=lambda id: records.position(found.exports[id][0]))
        for ids in batches(oldest_first, _BATCH):
            with self._writing() as tx:
                summary.adopted += sum(adoption.adopt(tx, job_id) for job_id in ids)
        for prefixes in batches(sorted(owners.keys() - found.folders), _BATCH):
            with self._writing() as tx:
                summary.missing += sum(adoption.drop_missing(tx, owners[p], p) for p in prefixes)
        if self.lag:
            keys = listing.keys
            for some in batches(receipts.stored(self.storage), _BATCH):
                with self._writing() as tx:
                    summary.found += sum(receipts.redeem(tx, self.lifecycle, r, keys) for r in some)
            self._unite_protections(adoption, pinned)
        with self.database.read() as tx:
            runs = list(tx.execute(sa.select(schema.runs.c.name)).scalars())
        for names in batches(runs, _BATCH):
            with self._writing() as tx:
                for run in names:
                    adoption.renew_pointers(tx, run)
        if self.lag:
            self._resume(self.lag, was_restored=bool(self.lag.storage or summary.adopted))
        return summary

    def _known(self) -> tuple[dict[str, str], list[str], set[str]]:
        """The job id of each prefix, the pinned jobs, and what is being written or deleted."""
        owners: dict[str, str] = {}
        pinned, after = [], ""
        with self.database.read() as tx:
            passing = garbage.listed(tx)
            while page := records.select(tx, jobs.c.id > after, order=[jobs.c.id], limit=1000):
                owners |= {job.prefix: job.id for job in page if job.prefix}
                pinned += [job.id for job in page if job.pinned]
                passing |= {job.draft for job in page if job.draft}
                after = page[-1].id
        return owners, pinned, passing

    def _unite_protections(self, adoption: Adoption, pinned: list[str]) -> None:
        named = sorted({target.job_id for target in adoption.survey.pointers.values()})
        for ids in batches(named, _BATCH):
            with self._writing() as tx:
                for job_id in ids:
                    adoption.protect(tx, job_id)
        with self._writing() as tx:
            for job_id in pinned:  # The first release kept its pins in the database alone.
                if (job := records.find(tx, job_id)) and job.pinned:
                    marks.pin(tx, job, pinned=True)

    def _resume(self, lag: Lag, *, was_restored: bool) -> None:
        """Deal with the jobs that were under way, and let the storage be changed again."""
        with self._writing() as tx:
            for job in records.select(tx, jobs.c.state.in_([State.QUEUED, State.RUNNING])):
                if was_restored and _has_lost_chunks(tx, job):
                    self.lifecycle.abandon(tx, job, State.SKIPPED, _ALREADY_REMOVED)
                elif job.state is State.RUNNING:
                    enqueue(tx, job)
            current = lag.storage + 1
            restored = current if was_restored else None
            tx.execute(schema.storage.update().values(generation=current, restored=restored))

    @contextmanager
    def _writing(self) -> Iterator[Transaction]:
        with self.database.write() as tx:
            if self.lag and generation(tx) != self.lag.database:
                raise Overtaken
            yield tx


def _has_lost_chunks(tx: Transaction, job: Job) -> bool:
    return any(chunks.missing(tx, part.digests) for part in snapshots.load(tx, job.id))
