"""Aliases and pins, which protect a job from retention and deletion."""

from __future__ import annotations

from offramp_service.base.errors import NotFound, WrongState
from offramp_service.db import records
from offramp_service.db.database import Transaction
from offramp_service.db.model import Job, State
from offramp_service.runs import pointers, removal


def pin(tx: Transaction, job: Job, pinned: bool) -> Job:
    job = records.update(tx, job, pinned=pinned)
    if not job.spec.dry_run:
        pointers.point(tx, job.run, pointers.pin_name(job.id), job.id if pinned else None)
        if not pinned:
            removal.apply_retention(tx, job)
    return job


def set_alias(tx: Transaction, job: Job, alias: str) -> Job:
    if job.state is not State.SUCCEEDED or job.spec.dry_run:
        what = "a dry run" if job.spec.dry_run else job.state.name
        raise WrongState(f"Job {job.id} is {what}. Only a successful export can have an alias.")
    job, earlier = move(tx, job, alias)
    if earlier:
        removal.apply_retention(tx, earlier)
    return job


def delete_alias(tx: Transaction, run: str, alias: str) -> None:
    if (holder := _take(tx, run, alias)) is None:
        raise NotFound(f"The run {run!r} has no alias {alias!r}.")
    pointers.point(tx, run, alias, None)
    removal.apply_retention(tx, holder)


def move(tx: Transaction, job: Job, alias: str) -> tuple[Job, Job | None]:
    """Give the job the alias, and remove nothing. Also returns the job that lost it."""
    if alias in job.aliases:
        return job, None
    earlier = _take(tx, job.run, alias)
    job = records.update(tx, job, aliases=tuple(sorted((*job.aliases, alias))))
    pointers.point(tx, job.run, alias, job.id)
    return job, earlier


def _take(tx: Transaction, run: str, alias: str) -> Job | None:
    if (holder := records.find(tx, pointers.target(tx, run, alias) or "")) is None:
        return None
    return records.update(tx, holder, aliases=tuple(a for a in holder.aliases if a != alias))
