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
from offramp_service.runs import aliases, marks, pointers, promotion, ranking, removal
from offramp_service.runs.pointers import Pointer
from offramp_service.storage import layout

_DAY = 24 * 3600
_DEATH = 10
"""As so many setbacks. Most others are outages, for which no job is to blame."""
_WITHOUT_WEIGHTS = ("worker_lost", "too_many_attempts", "too_large")
"""Failures after which a sound snapshot may be the only copy of the weights."""
_SUPERSEDED = Failure(
    "superseded",
    "Newer or better jobs succeeded while this one waited, so keep_best and keep_last would have "
    "removed it at once.",
)


def enqueue(tx: Transaction, job: Job, **changes: Any) -> Job:
    """Queue a job with a new ticket. Whoever was running it loses it."""
    turn = scheduling.next_turn(tx, job)
    ticket = tx.enqueue(job.id, job.owner, turn, changes.get("pool", job.pool))
    return _wait(tx, job, ticket=ticket, turn=turn, **changes)


def _wait(tx: Transaction, job: Job, **changes: Any) -> Job:
    garbage.discard(tx, job.draft)
    tx.topics.add(job.id)
    tx.afterwards(lambda: log.info("job queued", job_id=job.id, run=job.run))
    return records.update(
        tx,
        job,
        state=State.QUEUED,
        stage="queue",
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
    job = replace(job, setbacks=0, verdict=None)
    return enqueue(tx, job, warnings=(), timings=timings, graph_reused=False, pool=None)


def claim(tx: Transaction, ticket: str, worker: str, pool: str | None = None) -> Job | None:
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
        worker_pool=pool,
        attempts=attempt,
        start_time=tx.now,
        warnings=(),
        timings=job.timings | {"queue": max(0.0, tx.now - (job.queue_time or tx.now))},
        draft=layout.export(spec.run, spec.step, spec.name, job.id, attempt, restored),
    )


def holder(tx: Transaction, ticket: str) -> Job | None:
    """The job for which the ticket is good. No ticket is good for a job that has ended."""
    job = records.first(tx, jobs.c.ticket == ticket)
    return None if job is None or job.state.is_final else job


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

    def put_off(self, tx: Transaction, job: Job, why: str) -> None:
        """Queue a job whose attempt was given up."""
        failure = Failure("too_many_attempts", f"{why} Too many attempts have been given up.")
        if counted := self._count(tx, job, failure, 1):
            enqueue(tx, counted, warnings=(f"{why} The job will be tried again.",))

    def lose_attempt(self, tx: Transaction, job: Job, why: str, *, is_recovered: bool) -> None:
        """Queue a job whose worker or sandbox died. If DBOS recovers its ticket, it keeps that."""
        tx.afterwards(lambda: log.warning("job lost an attempt", job_id=job.id, reason=why))
        message = (
            f"{why} The job has now lost too many attempts. It may need more memory than the "
            "machine has: see the workers' logs."
        )
        if counted := self._count(tx, job, Failure("worker_lost", message), _DEATH):
            (_wait if is_recovered else enqueue)(tx, counted)

    def _count(self, tx: Transaction, job: Job, failure: Failure, setbacks: int) -> Job | None:
        """The job with these added, or None if that was its last attempt.

        DBOS counts deliveries too, but those of a ticket, which a job changes with its queue.
        """
        if job.verdict:
            self.end(tx, job, State.FAILED, job.verdict)
            return None
        setbacks += job.setbacks
        verdict = failure if setbacks >= _DEATH * self.max_attempts else None
        return replace(job, setbacks=setbacks, verdict=verdict)

    def finish(self, tx: Transaction, job: Job, result: Result) -> None:
        """Make the running attempt the one that counts."""
        records.write_log(tx, job.id, result.log)
        if result.artifacts:
            garbage.discard(tx, job.prefix)
            job = records.update(tx, job, prefix=job.draft, artifacts=result.artifacts, draft=None)
            if job.pinned:  # It had other files, or none, when its pin was stored.
                pointers.rewrite(tx, Pointer(job.run, marks.pin_name(job.id), job.id))
        kept = {name: getattr(result, name) for name in Result.KEPT}
        rule = None if result.failure or job.spec.dry_run else job.spec.promotion
        job = self.end(
            tx,
            job,
            State.FAILED if result.failure else State.SUCCEEDED,
            result.failure,
            stage=result.stage if result.failure else "",
            decision=rule and promotion.decide(tx, replace(job, **kept), rule),
            **kept | {"timings": job.timings | result.timings},
        )
        if job.state is State.SUCCEEDED and not job.spec.dry_run:
            for earlier in _successes_with_snapshots(tx, job):
                snapshots.give_up(tx, earlier)
            ranking.rank(tx, job)
            if job.decision:
                aliases.apply(tx, job, job.decision)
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
        due = tx.now + (min(_DAY, self.snapshot_seconds) if brief else self.snapshot_seconds)
        is_only_copy = error and error.code in _WITHOUT_WEIGHTS and not (job.artifacts or brief)
        job = records.update(
            tx,
            job,
            state=state,
            error=error,
            finish_time=tx.now,
            due=None if is_only_copy else due,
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
