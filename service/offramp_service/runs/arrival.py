"""Enters a new job in its run, and warns its submitter of what looks like a mistake."""

from __future__ import annotations

import sqlalchemy as sa

from offramp_service.db import records
from offramp_service.db.database import Transaction
from offramp_service.db.model import Job, Policy, State
from offramp_service.db.schema import jobs
from offramp_service.runs import order, series
from offramp_service.runs.series import Series

_BACKLOG = 10


def enter(tx: Transaction, job: Job) -> Job:
    """Give the job its series and its notices."""
    if job.spec.pushed:
        return records.update(tx, job, notices=_about_a_push(tx, job))
    notices = []
    continued = series.continued_by(tx, job)
    if continued is None and (others := series.of_run(tx, job.run)):
        notices += _about_a_new_series(job, others)
    elif continued and (reached := _step_left_behind(tx, job, continued)) is not None:
        notices.append(_about_going_back(job, reached))
    if job.spec.policy.mode_is_guessed:
        notices.append(_about_a_guess(job.spec.policy))
    own = series.extend(tx, continued.id if continued else series.new_id(job), job)
    if own.warned_launch != job.spec.launch.id and _has_backlog(tx, job.run):
        series.store(tx, own, warned_launch=job.spec.launch.id)
        notices.append(_about_a_backlog(job))
    return records.update(tx, job, series=own.id, notices=tuple(notices))


def _about_a_new_series(job: Job, others: list[Series]) -> list[str]:
    prune = f"`offramp prune {job.run}` applies one policy to them all."
    if all(other.policy != job.spec.policy for other in others):
        return [
            f"The retention policy of the run {job.run!r} has changed from "
            f"({_spell(others[0].policy)}) to ({_spell(job.spec.policy)}). Each applies only to "
            f"the jobs that were submitted under it, so the earlier exports stay. {prune}"
        ]
    how = f"starts again from step {job.first_step}"
    if job.first_step is None or all(other.first_step is None for other in others):
        if not job.spec.policy.removes:  # Then nothing depends on whether it is a resumption.
            return []
        how = "cannot be seen to resume it, since that takes a `step` in both"
    return [
        f"The run {job.run!r} already has a launch, and this one {how}. The best and last exports "
        "of each launch are kept, and `latest` and `restore` follow the newer. A new training "
        f"should have a new run name. {prune}"
    ]


def _step_left_behind(tx: Transaction, job: Job, continued: Series) -> int | None:
    """The step that the series had reached, if this is the first job of a launch from before it."""
    first, reached = job.first_step, continued.last_step
    is_behind = first is not None and reached is not None and first < reached
    is_new = job.submit_micros > continued.last_micros and job.spec.launch.id
    return (
        reached
        if is_behind and is_new and not any(order.neighbours(tx, job.id, job.spec))
        else None
    )


def _about_going_back(job: Job, reached: int) -> str:
    return (
        f"The run {job.run!r} had reached step {reached}, and this launch begins at step "
        f"{job.first_step}. It leaves the exports of the steps between alone, and `latest` and "
        "`restore` follow it. A new training should have a new run name."
    )


def _about_a_guess(policy: Policy) -> str:
    both = "" if policy.keep_best is None else " `keep_best` keeps both the lowest and the highest."
    return (
        f"It is not clear whether a lower or a higher {policy.monitor!r} is better. `best` is the "
        f'{"highest" if policy.maximize else "lowest"}.{both} Pass mode="min" or mode="max".'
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
    mode = None if policy.mode_is_guessed else "max" if policy.maximize else "min"
    words = [f"monitor={policy.monitor!r}, mode={mode!r}"] if policy.monitor else []
    for name, count in (("keep_best", policy.keep_best), ("keep_last", policy.keep_last)):
        words += [] if count is None else [f"{name}={count}"]
    return ", ".join(words if policy.removes else [*words, "keep all"])
