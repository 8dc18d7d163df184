"""A new job's place in its run: when its snapshot was taken, by the server's clock.

A trainer's clock may show any time, but it measures a wait well enough. So a job's place is its
arrival less its age. That is late by the time that the request took, which could swap two jobs
of one launch, and so between those the trainer's own order decides.
"""

from __future__ import annotations

import sqlalchemy as sa

from offramp_service.db import records
from offramp_service.db.database import Transaction
from offramp_service.db.model import Job, Spec
from offramp_service.db.schema import jobs

_SECOND = 10**6
_RIGHT_CLOCK_MICROS = 5 * _SECOND
"""A stated time this little before the estimate is the more exact of the two."""
_SAME_CLOCK_MICROS = 60 * _SECOND
"""No request takes longer, so two clocks that seem to differ by more are different clocks."""
_GAP_MICROS = 1000


def place(tx: Transaction, job_id: str, spec: Spec, age: float) -> int:
    """`age` is the seconds since the snapshot was taken, or 0 if that is not known."""
    now, stated = int(tx.now * _SECOND), spec.submit_micros
    micros = estimate(now, stated, age)
    others = jobs.c.run == spec.run, jobs.c.id != job_id
    newest = tx.execute(
        sa.select(jobs.c.submit_micros).where(*others).order_by(*records.NEWEST_FIRST).limit(1)
    ).scalar()
    if newest is not None and newest >= now:
        micros = newest + _GAP_MICROS  # The server's own clock was set back.
    if stated is None:
        return micros

    def lag(job: Job) -> int:
        """How much later the estimate is than this job's place and the trainer's clock imply."""
        return micros - (job.submit_micros + stated - (job.spec.submit_micros or 0))

    before, after = neighbours(tx, job_id, spec)
    if not spec.launch.id:  # Any other client's job may be a neighbour, but not by another clock.
        before, after = (
            job if job and abs(lag(job)) < _SAME_CLOCK_MICROS else None for job in (before, after)
        )
    elif before and 0 < lag(before) < _SAME_CLOCK_MICROS:
        micros -= lag(before)  # This request was the slower of the two.
    return between(micros, *(job.submit_micros if job else None for job in (before, after)))


def estimate(now: int, stated: int | None, age: float) -> int:
    if stated is None:
        return now
    if not age:
        return min(stated, now)
    measured = max(0, now - int(age * _SECOND))
    return stated if 0 <= measured - stated < _RIGHT_CLOCK_MICROS else measured


def between(micros: int, before: int | None, after: int | None) -> int:
    """The nearest place that lies between the two, with room left for others."""
    room = _GAP_MICROS
    if before is not None and after is not None:
        room = min(room, (after - before) // 2)
    if before is not None and micros <= before:
        return before + room
    if after is not None and micros >= after:
        return max(0, after - room)
    return micros


def neighbours(tx: Transaction, job_id: str, spec: Spec) -> tuple[Job | None, Job | None]:
    """The jobs that the same launch submitted just before and just after this one."""
    if spec.submit_micros is None:
        return None, None
    launch = jobs.c.run == spec.run, jobs.c.launch == spec.launch.id, jobs.c.id != job_id
    clock = jobs.c.clock_micros
    return (
        records.first(tx, *launch, clock < spec.submit_micros, order=[clock.desc()]),
        records.first(tx, *launch, clock > spec.submit_micros, order=[clock]),
    )
