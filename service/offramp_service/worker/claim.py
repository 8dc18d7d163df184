"""A worker's claim on a job: it reports the stage, and notices when the job is taken away."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from offramp_service.base.errors import Outage
from offramp_service.base.threads import Periodic, patiently
from offramp_service.db import records
from offramp_service.db.database import Database, Transaction
from offramp_service.db.model import Job
from offramp_service.jobs import lifecycle

T = TypeVar("T")

_LOOK_SECONDS = 1
_PATIENCE_SECONDS = 60


class Halted(Exception):
    """The job was cancelled or moved, or the worker is stopping."""


class Claim:
    def __init__(self, database: Database, ticket: str) -> None:
        self._database = database
        self.ticket = ticket
        self.job_id = ""
        self.draft: str | None = None
        self.stage = "rebuild"
        self.halted = threading.Event()
        # In a thread of its own, so that a database that hangs does not hold up the job.
        self._watcher = Periodic("watcher", _LOOK_SECONDS, self._look)

    def start(self, worker: str, pool: str | None = None) -> Job | None:
        """Begin an attempt at whichever job the ticket is good for."""
        with self._database.write() as tx:
            job = lifecycle.claim(tx, self.ticket, worker, pool)
        if job:
            self.job_id, self.draft = job.id, job.draft
        return job

    def held(self, tx: Transaction) -> Job | None:
        """The job, unless it was taken away, or a restored database has it as it was before."""
        job = lifecycle.holder(tx, self.ticket)
        return job if job and job.draft == self.draft else None

    @contextmanager
    def watched(self) -> Iterator[None]:
        self._watcher.start()
        try:
            with self._database.signals.listening(self.job_id, self._watcher.wake):
                yield
        finally:
            self._watcher.stop(wait=0)

    def keep_going(self, stage: str) -> bool:
        if stage != self.stage:
            self.stage = stage
            self._watcher.wake()
        return not self.halted.is_set()

    def check(self) -> None:
        if self.halted.is_set():
            raise Halted

    def patiently(self, action: Callable[[], T]) -> T:
        """Ride out a short outage. After a long one the job goes back to the queue."""
        self.check()
        try:
            return patiently(action, _PATIENCE_SECONDS, self.halted)
        except Outage:
            self.check()
            raise

    def _look(self) -> None:
        with self._database.read() as tx:
            job = self.held(tx)
        if job is None:
            self.halted.set()
        elif job.stage != self.stage:
            with self._database.write() as tx:
                if job := self.held(tx):
                    records.update(tx, job, stage=self.stage)
