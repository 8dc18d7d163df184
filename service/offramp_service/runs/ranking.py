"""A run's own policy, and its `latest` and `best` jobs."""

from __future__ import annotations

from typing import Any, cast

import msgspec
import sqlalchemy as sa

from offramp_service.db import records
from offramp_service.db.database import Transaction
from offramp_service.db.model import BEST, LATEST, Job, Policy, State
from offramp_service.db.schema import jobs, runs
from offramp_service.runs import pointers

_UNDECIDED = -(2**62)


def open_run(tx: Transaction, job: Job) -> None:
    """Create the job's run if it is new. It shows this job's policy until one succeeds."""
    if policy_of(tx, job.run) is None:
        _store(tx, job.run, job.spec.policy, _UNDECIDED)


def policy_of(tx: Transaction, run: str) -> Policy | None:
    encoded = tx.execute(sa.select(runs.c.policy).where(runs.c.name == run)).scalar()
    return None if encoded is None else decode(encoded)


def decode(policy: bytes) -> Policy:
    return msgspec.msgpack.decode(policy, type=Policy)


def rank(tx: Transaction, job: Job) -> None:
    """Score a job that has succeeded. If it is the newest with a policy, that is now the run's."""
    open_run(tx, job)
    row = tx.execute(runs.select().where(runs.c.name == job.run)).one()
    before = policy = decode(row.policy)
    if job.spec.policy != Policy() and job.submit_micros >= row.policy_micros:
        policy = job.spec.policy
        if not policy.monitor:  # One job without it must not cost the run its `best`.
            policy = msgspec.structs.replace(
                policy,
                monitor=before.monitor,
                maximize=before.maximize,
                mode_is_guessed=before.mode_is_guessed,
            )
        _store(tx, job.run, policy, job.submit_micros)
    scored = [job]
    if (before.monitor, before.maximize) != (policy.monitor, policy.maximize):
        scored = records.select(tx, records.listed(job.run, State.SUCCEEDED))
    rows = [{"job": each.id, "score": policy.score(each.spec.metrics)} for each in scored]
    tx.execute(jobs.update().where(jobs.c.id == sa.bindparam("job")), rows)


def update_pointers(tx: Transaction, run: str) -> None:
    def first(query: sa.Select[Any]) -> str | None:
        """A diverged job only if there is no other."""
        healthy = tx.execute(query.where(jobs.c.diverged == sa.false())).scalar()
        return cast("str | None", healthy or tx.execute(query).scalar())

    ids = sa.select(jobs.c.id).limit(1)
    latest = ids.where(records.listed(run, State.SUCCEEDED)).order_by(*records.NEWEST_FIRST)
    pointers.point(tx, run, LATEST, first(latest))
    if (policy_of(tx, run) or Policy()).monitor:
        scored = ids.where(jobs.c.run == run, jobs.c.score.is_not(None))
        best = scored.order_by(jobs.c.score, *records.OLDEST_FIRST)
    else:  # It can still have a best that was adopted from the storage, which then stays.
        best = ids.where(jobs.c.id == pointers.target(tx, run, BEST))
    pointers.point(tx, run, BEST, first(best))


def _store(tx: Transaction, run: str, policy: Policy, micros: int) -> None:
    encoded = msgspec.msgpack.encode(policy)
    tx.upsert(runs, {"name": run, "policy": encoded, "policy_micros": micros})
