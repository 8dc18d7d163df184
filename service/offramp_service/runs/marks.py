"""What protects a job from retention: a pin, an alias, or having been an alias's last holder.

A job that loses its last mark gets a week of grace. Each of the four has a pointer, under a name
that for all but an alias has a `/`, so that it outlives the database.
"""

from __future__ import annotations

from typing import Any

from offramp_service.db import records
from offramp_service.db.database import Transaction
from offramp_service.db.model import Job, State
from offramp_service.db.schema import jobs
from offramp_service.runs import pointers

GRACE_SECONDS = 7 * 24 * 3600
_PINS, _PREVIOUS, _RELEASED = "pins/", "previous/", "released/"


def pin_name(job_id: str) -> str:
    return _PINS + job_id


def previous_name(alias: str) -> str:
    return _PREVIOUS + alias


def pointer_names(job: Job) -> list[str]:
    """Of all that may name the job, but for `latest` and `best`."""
    previous = map(previous_name, job.previous_aliases)
    return [*job.aliases, *previous, pin_name(job.id), _RELEASED + job.id]


def pin(tx: Transaction, job: Job, pinned: bool) -> Job:
    if job.spec.dry_run:
        return records.update(tx, job, pinned=pinned)
    pointers.point(tx, job.run, pin_name(job.id), job.id if pinned else None)
    return _change(tx, job, pinned=pinned)


def restore(tx: Transaction, job: Job, name: str, history: bytes | None) -> None:
    """Give a job what one of the storage's pointers says of it. A week of grace begins anew."""
    if name.startswith(_PINS):
        pin(tx, job, pinned=True)
    elif name.startswith(_RELEASED):
        if not job.is_protected:
            _begin_grace(tx, job)
    elif job.state is State.SUCCEEDED:
        move(tx, job.run, name, job.id)
        if history:
            pointers.keep_history(tx, job.run, name, history)


def lapsed(tx: Transaction, limit: int) -> list[Job]:
    return records.select(tx, jobs.c.kept_until <= tx.now, limit=limit)


def end_grace(tx: Transaction, job: Job) -> Job:
    pointers.point(tx, job.run, _RELEASED + job.id, None)
    return records.update(tx, job, kept_until=None)


def _begin_grace(tx: Transaction, job: Job) -> Job:
    pointers.point(tx, job.run, _RELEASED + job.id, job.id)
    return records.update(tx, job, kept_until=tx.now + GRACE_SECONDS)


def move(tx: Transaction, run: str, name: str, job_id: str | None, reason: str = "") -> None:
    """Take an alias, or the place behind one, from its holder."""
    field = "previous_aliases" if name.startswith(_PREVIOUS) else "aliases"
    alias, before = name.removeprefix(_PREVIOUS), pointers.target(tx, run, name)
    for each in {before, job_id}:
        if job := records.find(tx, each or ""):
            others = set(getattr(job, field)) - {alias}
            _change(
                tx, job, **{field: tuple(sorted(others | {alias} if each == job_id else others))}
            )
    pointers.point(tx, run, name, job_id, reason)


def _change(tx: Transaction, job: Job, **changes: Any) -> Job:
    changed = records.update(tx, job, **changes)
    if changed.is_marked:
        return end_grace(tx, changed)
    return _begin_grace(tx, changed) if job.is_marked else changed
