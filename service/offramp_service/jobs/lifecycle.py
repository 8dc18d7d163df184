"""A job's way from the queue to a final state."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from msgspec.structs import replace

from offramp_export.manifest import Failure
from offramp_service.base import metrics
from offramp_service.base.errors import WrongState
from offramp_service.base.logs import log
from offramp_service.blobs import garbage, snapshots
from offramp_service.db import events, records, schema
from offramp_service.db.database import Transaction
from offramp_service.db.model import Job, Result, State
from offramp_service.db.schema import jobs
from offramp_service.jobs import scheduling
from offramp_service.jobs.pools import AWAITED_SECONDS, Route
from offramp_service.runs import pointers, ranking, removal
from offramp_service.runs.pointers import Pointer
from offramp_service.storage import layout

_DAY = 24 * 3600
_SUPERSEDED = Failure(
    "superseded",
    "Newer or better jobs succeeded while this one waited, so keep_best and keep_last would have "
    "removed it at once.",
)


def enqueue(tx: Transaction, job: Job, **changes: Any) -> Job:
    """Queue a job. Whoever was running it loses it."""
    garbage.discard(tx, job.draft)
    tx.topics.add(job.id)
    tx.afterwards(lambda: log.info("job queued", job_id=job.id, run=job.run))
    return records.update(
        tx,
        job,
        state=State.QUEUED,
        stage="queue",
        ticket=tx.enqueue(job.id, job.run, changes.get("pool", job.pool)),
        queue_time=job.queue_time if job.state is State.QUEUED else tx.now,
        error=None,
        finish_time=None,
        due=None,
        worker=None,
        draft=None,
        **changes,
    )


def pass_on(tx: Transaction, job: Job, route: Route) -> Job:
    """Give a job that has only been looked at to another pool. That counts as no attempt."""
    untouched = replace(job, state=State.QUEUED, draft=None)
    waits = (
        f"No worker that runs has what this job needs. It waits up to {AWAITED_SECONDS} s for one "
        f"like those that did, with Python {route.pool.python}."
    )
    return enqueue(
        tx,
        untouched,
        pool=route.pool.name,
        awaits_pool=route.is_absent,
        attempts=job.attempts - 1,
        warnings=(waits,) if route.is_absent else (),
    )


def put_behind(tx: Transaction, job: Job, witness: str) -> Job:
    """Let the job on which this one's proof depends go first. That counts as no attempt."""
    untouched = replace(job, state=State.QUEUED, draft=None)
    return enqueue(tx, untouched, awaits=witness, attempts=job.attempts - 1)


def retry(tx: Transaction, job: Job) -> Job:
    if job.state not in (State.FAILED, State.CANCELLED):
        raise WrongState(
            f"Job {job.id} is {job.state.name}. Only a failed or cancelled job can be retried."
        )
    if not job.holds_snapshot:
        raise WrongState(f"The snapshot of job {job.id} is no longer kept. Submit the model again.")
    if not job.is_whole:
        raise WrongState(
            f"Job {job.id} has {job.arrived} of its {job.world_size} parts. Send the others, with "
            "`offramp flush` on the nodes that hold them."
        )
    timings = {"upload": job.timings.get("upload", 0.0)}
    return enqueue(tx, job, warnings=(), timings=timings, graph_reused=False, losses=(), pool=None)


def claim(tx: Transaction, ticket: str, worker: str) -> Job | None:
    """Start an attempt at the most urgent job of the ticket's run. None if the ticket is void."""
    job = holder(tx, ticket)
    if job is None or job.state is State.RUNNING:
        # It is ours if the answer to an earlier claim was lost.
        return job if job and job.worker == worker else None
    job = scheduling.trade(tx, job)
    attempt = job.attempts + 1
    spec = job.spec
    restored = tx.execute(sa.select(schema.storage.c.restored)).scalar()
    return records.update(
        tx,
        job,
        state=State.RUNNING,
        stage="rebuild",
        worker=worker,
        attempts=attempt,
        start_time=tx.now,
        warnings=(),
        timings=job.timings | {"queue": max(0.0, tx.now - (job.queue_time or tx.now))},
        draft=layout.export(spec.run, spec.step, spec.name, job.id, attempt, restored),
    )


def holder(tx: Transaction, ticket: str) -> Job | None:
    """The job for which the ticket is good, if there is one."""
    return records.first(tx, jobs.c.ticket == ticket)


def discard_draft(tx: Transaction, job_id: str, draft: str | None) -> None:
    """For a worker that finds its job gone: it may have written since the job was taken away."""
    job = records.find(tx, job_id)
    if job is None or job.prefix != draft:  # Else it did finish, and never heard that it had.
        garbage.discard(tx, draft)


@dataclass(frozen=True)
class Lifecycle:
    """The steps that depend on the operator's settings."""

    snapshot_seconds: float
    max_attempts: int

    def cancel(self, tx: Transaction, job: Job) -> Job:
        if job.state.is_final:
            return job
        return self.end(tx, job, State.CANCELLED, Failure("cancelled", "The job was cancelled."))

    def lose_attempt(self, tx: Transaction, job: Job, why: str) -> None:
        """Queue the job again. Its last attempt runs none of its code, and saves the weights."""
        tx.afterwards(lambda: log.warning("job lost an attempt", job_id=job.id, reason=why))
        if failure := self.hopeless(job):
            self.end(tx, job, State.FAILED, failure)
        else:
            enqueue(tx, job, losses=(*job.losses, why))

    def hopeless(self, job: Job) -> Failure | None:
        """The failure of a job that has lost too many attempts."""
        if len(job.losses) < self.max_attempts:
            return None
        message = (
            f"{job.losses[-1]} That has now happened to {len(job.losses)} of the job's attempts. "
            "It may need more memory than the machine has: see the workers' logs."
        )
        return Failure("worker_lost", message)

    def finish(self, tx: Transaction, job: Job, result: Result) -> None:
        """Make the running attempt the one that counts."""
        records.write_log(tx, job.id, result.log)
        if result.artifacts:
            garbage.discard(tx, job.prefix)
            job = records.update(tx, job, prefix=job.draft, artifacts=result.artifacts, draft=None)
            if job.pinned:  # It had other files, or none, when its pin was stored.
                pointers.rewrite(tx, Pointer(job.run, pointers.pin_name(job.id), job.id))
        job = self.end(
            tx,
            job,
            State.FAILED if result.failure else State.SUCCEEDED,
            result.failure,
            stage=result.stage if result.failure else "",
            warnings=result.warnings,
            timings=job.timings | result.timings,
            graph_reused=result.graph_reused,
            proof=result.proof,
            proved_by=result.proved_by,
        )
        if job.state is State.SUCCEEDED and not job.spec.dry_run:
            for earlier in _successes_with_snapshots(tx, job):
                snapshots.give_up(tx, earlier)
            ranking.rank(tx, job)
            removal.apply_retention(tx, job)
            self.skip_superseded(tx, job)

    def skip_superseded(self, tx: Transaction, job: Job) -> None:
        """Call it when a job has been queued or has succeeded."""
        for each in scheduling.superseded(tx, job):
            self.abandon(tx, each, State.SKIPPED, _SUPERSEDED)

    def abandon(self, tx: Transaction, job: Job, state: State, why: Failure) -> Job:
        """End a job that will never run. Parts that come later are acknowledged and dropped."""
        if job.state is not State.CANCELLED:
            job = self.end(tx, job, state, why)
        return snapshots.give_up(tx, job)

    def end(
        self, tx: Transaction, job: Job, state: State, error: Failure | None, **changes: Any
    ) -> Job:
        # A success cannot be retried. Its chunks stay a while all the same, so that the run's
        # next upload can leave out those that have not changed.
        brief = state is State.SUCCEEDED or job.spec.dry_run
        if job.draft and not job.spec.dry_run:
            garbage.discard(tx, job.draft)
        if job.ticket and job.state is State.QUEUED:
            tx.withdraw(job.ticket)
        job = records.update(
            tx,
            job,
            state=state,
            error=error,
            finish_time=tx.now,
            due=tx.now + (min(_DAY, self.snapshot_seconds) if brief else self.snapshot_seconds),
            ticket=None,
            worker=None,
            draft=None,
            **changes,
        )
        tx.topics.add(job.id)
        if not job.spec.dry_run:
            events.record(tx, job.run, events.Change(f"job.{state}", job))
        tx.afterwards(lambda: _announce(job))
        return job


def _successes_with_snapshots(tx: Transaction, but: Job) -> list[Job]:
    holders = records.select(tx, jobs.c.run == but.run, jobs.c.due > 0, jobs.c.id != but.id)
    return [job for job in holders if job.state is State.SUCCEEDED and not job.spec.dry_run]


def _announce(job: Job) -> None:
    code = job.error.code if job.error else None
    log.info(f"job {job.state}", job_id=job.id, run=job.run, error=code, timings=job.timings)
    metrics.count_finished(job.state.value, code or "", job.timings)
