"""When a run's turn comes, which of its jobs then goes first, and which need not go at all.

DBOS fixes a ticket's priority when it is queued, but "newest" and "best" change with every arrival.
So a ticket is a turn for its run, and the choice within the run is made when it comes up.
"""

from __future__ import annotations

from itertools import chain, zip_longest
from typing import NamedTuple

import sqlalchemy as sa

from offramp_service.db import records
from offramp_service.db.database import Transaction
from offramp_service.db.model import Job, State
from offramp_service.db.schema import jobs
from offramp_service.runs import removal, retention, series

_ON_COURSE = (State.QUEUED.value, State.RUNNING.value, State.SUCCEEDED.value)
_IS_QUEUED = jobs.c.state == State.QUEUED.value


class _Row(NamedTuple):
    submit_micros: int
    id: str
    state: str
    pool: str | None


def next_turn(tx: Transaction, job: Job) -> int:
    """A token's runs go round, and each has one ticket in a round. A new run joins the present."""
    others = sa.select(jobs.c.turn).where(jobs.c.turn.is_not(None), jobs.c.id != job.id).limit(1)
    present = tx.execute(others.where(jobs.c.owner == job.owner).order_by(jobs.c.turn)).scalar()
    last = tx.execute(others.where(jobs.c.run == job.run).order_by(jobs.c.turn.desc())).scalar()
    return max(present or 1, (last or 0) + 1)


def trade(tx: Transaction, holder: Job) -> Job:
    """Pass the ticket of a queued job to the most urgent one of its run, and return that."""
    if holder.series is None:
        return holder
    chosen = _most_urgent(tx, holder)
    witness = records.find(tx, chosen.awaits) if chosen.awaits else None
    if witness and (witness.state, witness.pool) == (State.QUEUED, holder.pool):
        chosen = witness
    if chosen.id == holder.id:
        return holder
    records.update(tx, holder, ticket=chosen.ticket, turn=chosen.turn)
    return records.update(tx, chosen, ticket=holder.ticket, turn=holder.turn)


def superseded(tx: Transaction, job: Job) -> list[Job]:
    """The queued jobs that may be skipped, now that this one was queued or has succeeded."""
    if not (job.spec.skip_superseded and job.spec.policy.removes and job.series):
        return []
    # Only successes count. A newer job that is merely queued may yet fail.
    successes = removal.successes_beside(tx, job)
    queued = [job]
    if job.state is not State.QUEUED:
        queued = records.select(tx, jobs.c.series == job.series, _IS_QUEUED)
    return [
        each
        for each in queued
        if each.spec.skip_superseded and not each.spec.promotion  # An alias would protect it.
        if retention.is_superseded(each, successes)
    ]


def _most_urgent(tx: Transaction, holder: Job) -> Job:
    queued = jobs.c.run == holder.run, _IS_QUEUED, jobs.c.pool == holder.pool
    # These are dry runs and pushed files, for which somebody is waiting.
    if awaited := records.first(tx, *queued, jobs.c.series.is_(None), order=records.OLDEST_FIRST):
        return awaited
    waiting = tx.execute(
        sa.select(jobs.c.series, sa.func.count())
        .where(*queued)
        .group_by(jobs.c.series)
        .order_by(sa.func.max(jobs.c.submit_micros).desc())
    ).all()
    if sum(count for _, count in waiting) == 1:
        return holder
    for series_id, _ in waiting:
        if (found := series.find(tx, series_id)) and (
            job_id := _first_to_keep(tx, found, holder.pool)
        ):
            return records.resolve(tx, job_id)
    return records.first(tx, *queued, order=records.OLDEST_FIRST) or holder


def _first_to_keep(tx: Transaction, of: series.Series, pool: str | None) -> str | None:
    """A job in this pool's queue that would be among the last or the best if all succeeded."""
    rows = sa.select(*(jobs.c[name] for name in _Row._fields)).where(jobs.c.series == of.id)
    count = of.policy.keep_last or 1
    by_age = rows.order_by(*records.NEWEST_FIRST).limit(count)
    # One query for each state, since only then does the index give the order.
    newest = sorted(
        (_Row(*row) for s in _ON_COURSE for row in tx.execute(by_age.where(jobs.c.state == s))),
        reverse=True,
    )
    by_loss = rows.where(jobs.c.loss.is_not(None), jobs.c.state.in_(_ON_COURSE))
    by_loss = by_loss.order_by(jobs.c.loss, *records.OLDEST_FIRST).limit(of.policy.keep_best or 1)
    best = [_Row(*row) for row in tx.execute(by_loss)]
    # While snapshots keep coming there is always a newer one, so the best yields only once.
    overtaken = [
        row for row in best[:1] if any(each > row and each.state != State.QUEUED for each in newest)
    ]
    in_turn = chain(overtaken, *zip_longest(newest[:count], best))
    return next((r.id for r in in_turn if r and (r.state, r.pool) == (State.QUEUED, pool)), None)
