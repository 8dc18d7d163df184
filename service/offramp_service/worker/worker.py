"""The worker: takes tickets while it has a free slot, and hands jobs back when it stops."""

from __future__ import annotations

import math
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from structlog.contextvars import bound_contextvars

from offramp_export.manifest import Failure
from offramp_service.backend import Backend
from offramp_service.base.errors import Outage
from offramp_service.base.logs import log
from offramp_service.base.settings import Settings
from offramp_service.base.threads import Periodic, patiently
from offramp_service.base.versions import versions
from offramp_service.db import records
from offramp_service.db.database import Transaction, outages
from offramp_service.db.model import Job, Result
from offramp_service.db.signals import QUEUED
from offramp_service.jobs import lifecycle, workers
from offramp_service.sandbox import SandboxError
from offramp_service.worker.attempt import Attempt, Misplaced, Premature
from offramp_service.worker.claim import Claim, Halted
from offramp_service.worker.recovery import Recovery
from offramp_service.worker.resources import Resources

_SLOT_SECONDS = 2
_REST_SECONDS = 5
_HAND_BACK_SECONDS = 10

Ending = Callable[[Transaction, Job], object]
"""What to do with a job after an attempt, if it is still ours."""


class Worker:
    def __init__(self, settings: Settings, backend: Backend) -> None:
        self._settings = settings
        self._backend = backend
        self._database = backend.database
        self._resources = Resources(settings, backend)
        host = socket.gethostname()
        self._identity = workers.Identity(
            id=f"{host}-{secrets.token_hex(3)}",
            host=host,
            slots=settings.workers,
            timeout_seconds=settings.worker_timeout_seconds,
            versions=versions(),
            pool=self._resources.pool.name,
        )
        self._slots = threading.Semaphore(settings.workers)
        self._claims: dict[str, Claim] = {}
        self._draining = False
        self._cleanup = ExitStack()

    def start(self) -> None:
        for gap in self._resources.sandbox.gaps():
            log.warning("jobs are not fully confined", gap=gap)
        if self._settings.warm_start:
            self._resources.warm_up()
        recovery = Recovery(self._backend, self._identity, self._resources.pool, self._claims)

        def join() -> None:
            recovery.join()
            with outages():
                self._database.queue.consume(self._identity.id, self._identity.pool, self._take)

        patiently(join, self._settings.startup_seconds)
        self._cleanup.callback(recovery.leave)
        self._cleanup.callback(self._database.queue.stop_consuming)
        self._cleanup.enter_context(self._database.signals.listening(QUEUED, self._wake))
        interval = min(2.0, self._identity.timeout_seconds / 5)
        for task in (
            Periodic("heartbeat", interval, recovery.beat),
            Periodic("recovery", interval, recovery.rescue),
        ):
            task.start()
            self._cleanup.callback(task.stop)
        log.info("worker ready", worker=self._identity.id, slots=self._identity.slots)

    def stop(self, hurry: threading.Event) -> None:
        """Let running jobs finish, until the time for that is up or `hurry` is set."""
        self._draining = True
        if self._claims:
            seconds = self._settings.drain_seconds
            log.info("waiting for running jobs; signal again to stop now", seconds=seconds)
            self._await_idle(seconds, hurry)
        for claim in list(self._claims.values()):
            claim.halted.set()
        self._await_idle(_HAND_BACK_SECONDS, threading.Event())
        self._resources.close()
        self._cleanup.close()

    def _await_idle(self, seconds: float, hurry: threading.Event) -> None:
        deadline = time.monotonic() + seconds
        while self._claims and time.monotonic() < deadline and not hurry.wait(0.05):
            pass

    def _wake(self) -> None:
        if not self._draining and len(self._claims) < self._identity.slots:
            self._database.queue.wake(self._identity.pool)

    def _wake_soon(self) -> None:
        """DBOS counts a slot as free some moments after we return, and then waits for its poll."""
        for pause in (0.01, 0.02, 0.04, 0.08):
            time.sleep(pause)
            self._wake()

    def _take(self, ticket: str) -> None:
        """Returns only once no job's row depends on this ticket."""
        claim = Claim(self._database, ticket)
        if self._claims.setdefault(ticket, claim) is not claim:
            return
        try:
            if not self._get_slot(claim):
                self._end(claim, lifecycle.enqueue)
                return
            with ExitStack() as cleanup:
                cleanup.callback(self._slots.release)
                start = partial(claim.start, self._identity.id, self._identity.pool)
                if job := patiently(start, math.inf):
                    with bound_contextvars(job_id=job.id):
                        self._end(claim, self._attempt(job, claim, cleanup))
        finally:
            del self._claims[ticket]
            threading.Thread(target=self._wake_soon, daemon=True).start()

    def _get_slot(self, claim: Claim) -> bool:
        """False if the ticket should go back.

        DBOS has one limit for a queue, which is the largest worker's, and a worker has two queues.
        So it may get a ticket too many, and keeps that until it or another worker has room.
        """
        while not self._draining:
            if self._slots.acquire(timeout=_SLOT_SECONDS):
                return True
            with suppress(Outage), self._database.read() as tx:
                if (job := claim.held(tx)) is None or workers.has_room(tx, job.pool):
                    break
        return False

    def _attempt(self, job: Job, claim: Claim, cleanup: ExitStack) -> Ending:
        log.info("job started", run=job.run, attempt=job.attempts)
        try:
            with claim.watched():
                attempt = Attempt(self._settings, self._backend, self._resources, job, claim)
                result = attempt.run(cleanup)
        except Halted:
            if self._draining:
                return lifecycle.enqueue
            return partial(self._backend.lifecycle.put_off, why="The job's snapshot was not found.")
        except Misplaced as misplaced:
            return partial(lifecycle.pass_on, route=misplaced.route)
        except Premature as premature:
            if job.awaits:  # Its witness is not in this queue, and may take a while.
                claim.halted.wait(_REST_SECONDS)
            return partial(lifecycle.put_behind, witness=premature.witness)
        except Outage as outage:
            log.warning("job put off by an outage", reason=str(outage))
            cleanup.callback(self._await_storage, claim)
            claim.halted.wait(_REST_SECONDS * (job.setbacks + 1))
            return partial(self._backend.lifecycle.put_off, why=str(outage))
        except SandboxError as error:
            return partial(self._backend.lifecycle.lose_attempt, why=str(error), is_recovered=False)
        except Exception as error:
            log.exception("job hit a fault in the worker")
            message = f"The worker failed with {type(error).__name__}. Its log has the details."
            result = Result(Failure("internal_error", message), claim.stage)
        return partial(self._backend.lifecycle.finish, result=result)

    def _await_storage(self, claim: Claim) -> None:
        """The slot stays taken, so that a long outage does not use up its jobs' attempts."""
        with suppress(Outage):
            patiently(self._backend.storage.check, math.inf, claim.halted)

    def _end(self, claim: Claim, ending: Ending) -> None:
        def end() -> None:
            with self._database.write() as tx:
                if job := claim.held(tx):
                    ending(tx, job)
                    return
                is_known = records.find(tx, claim.job_id) or records.is_gone(tx, claim.job_id)
            if claim.draft is None:
                return
            if not is_known:  # The database was restored meanwhile, and the draft may be complete.
                self._backend.guard.reindex()
            with self._database.write() as tx:
                lifecycle.discard_draft(tx, claim.job_id, claim.draft)

        patiently(end, math.inf)
