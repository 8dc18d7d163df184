"""Enters a new job in its run, and warns its submitter of what looks like a mistake."""

from __future__ import annotations

import sqlalchemy as sa

from offramp_service.db import records
from offramp_service.db.database import Transaction
from offramp_service.db.model import Job, Policy, State
from offramp_service.db.schema import jobs
from offramp_service.runs import series
from offramp_service.runs.series import Series

_BACKLOG = 10


def enter(tx: Transaction, job: Job) -> Job:
    """Give the job its series and its notices."""
    if job.spec.pushed:
        return records.update(tx, job, notices=_about_a_push(tx, job))
    notices = []
    continued = series.continued_by(tx, job)
    if continued is None and (others := series.of_run(tx, job.run)):
        notices.append(_about_a_new_series(job, others))
    own = series.extend(tx, continued.id if continued else series.new_id(job), job)
    if own.warned_launch != job.spec.launch.id and _has_backlog(tx, job.run):
        series.store(tx, own, warned_launch=job.spec.launch.id)
        notices.append(_about_a_backlog(job))
    return records.update(tx, job, series=own.id, notices=tuple(notices))


def _about_a_new_series(job: Job, others: list[Series]) -> str:
    prune = f"`offramp prune {job.run}` applies one policy to them all."
    if all(other.policy != job.spec.policy for other in others):
        return (
            f"The retention policy of the run {job.run!r} has changed from "
            f"({_spell(others[0].policy)}) to ({_spell(job.spec.policy)}). Each applies only to "
            f"the jobs that were submitted under it, so the earlier exports stay. {prune}"
        )
    return (
        f"The run {job.run!r} already has a launch, and this one starts again from step "
        f"{series.first_step(job)}. The best and last exports of each launch are kept, and "
        f"`latest` and `restore` follow the newer. A new training should have a new run name. "
        f"{prune}"
    )


def _about_a_backlog(job: Job) -> str:
    hint = "" if job.spec.skip_superseded else ", or pass skip_superseded=True with a keep_last"
    return (
        f"The run {job.run!r} has a growing backlog: {_BACKLOG} or more of its jobs wait in the "
        "queue, because snapshots come faster than the workers export them. The newest and the "
        f"best go first. Submit less often, or add workers{hint}."
    )


def _about_a_push(tx: Transaction, job: Job) -> tuple[str, ...]:
    trained = records.listed(job.run), jobs.c.series.is_not(None)
    newest = records.first(tx, *trained, order=records.NEWEST_FIRST)
    if newest is None:
        return ()
    step, reached = job.spec.step, newest.spec.step
    if step is not None and reached is not None and step > reached:
        return ()
    where = f"job {newest.id}" if reached is None else f"step {reached}"
    return (
        f"This checkpoint may be older than the training of the run {job.run!r}, which has "
        f"reached {where}. It becomes {job.run}@latest, but `restore` passes it over, unless it "
        "is asked for by `name`.",
    )


def _has_backlog(tx: Transaction, run: str) -> bool:
    queued = sa.select(jobs.c.id).where(records.listed(run, State.QUEUED))
    return tx.execute(queued.offset(_BACKLOG - 1).limit(1)).first() is not None


def _spell(policy: Policy) -> str:
    mode = "max" if policy.maximize else "min"
    words = [f"monitor={policy.monitor!r}, mode={mode!r}"] if policy.monitor else []
    for name, count in (("keep_best", policy.keep_best), ("keep_last", policy.keep_last)):
        words += [] if count is None else [f"{name}={count}"]
    return ", ".join(words if policy.removes else [*words, "keep all"])
