"""Which of some successful jobs a policy lets go. The order in which they come does not matter."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from offramp_service.db.model import Job, Policy
from offramp_service.db.records import position


def surplus(successes: Sequence[Job], policy: Policy) -> list[Job]:
    """A launch's jobs compete with each other, and with those that it can have descended from."""
    by_age = sorted(successes, key=position)
    gone = {job.id for line in _lines(by_age) for job in surplus_of_all(line, policy)}
    return [job for job in by_age if job.id in gone]


def surplus_of_all(successes: Sequence[Job], policy: Policy) -> list[Job]:
    """All compete, whatever their launch. Diverged weights displace only others of their kind."""
    if not policy.removes:
        return []
    by_age = sorted(successes, key=position)
    kinds = ([job for job in by_age if job.diverged is diverged] for diverged in (False, True))
    kept = {job.id for kind in kinds for job in _kept(kind, policy)}
    return [job for job in by_age if job.id not in kept and not job.is_protected]


def is_superseded(job: Job, successes: Sequence[Job]) -> bool:
    """Whether the job's policy would remove it as soon as it joined these."""
    return any(each.id == job.id for each in surplus([*successes, job], job.spec.policy))


def _kept(by_age: list[Job], policy: Policy) -> Iterator[Job]:
    # The newest always stays: a restart resumes from it, and its submitter is about to ask.
    yield from by_age[-max(1, policy.keep_last or 0) :]
    scored = [(s, job) for job in by_age if (s := policy.score(job.spec.metrics)) is not None]
    for sign in (1, -1) if policy.mode_is_guessed else (1,):
        ranked = sorted(scored, key=lambda each: sign * each[0])
        yield from (job for _, job in ranked[: policy.keep_best or 0])
    if policy.keep_last is None:
        # Nothing speaks against these. A misspelled monitor must not empty a run.
        yield from (job for job in by_age if policy.monitor not in job.spec.metrics)


def _lines(by_age: list[Job]) -> Iterator[list[Job]]:
    """For each launch, its jobs and its ancestors.

    An ancestor is older than the launch and at no later step than the launch's first, and its own
    launch began from an earlier step.
    """
    launches = [(jobs, _first_step(jobs)) for jobs in _launches(by_age)]
    for own, first in launches:
        ancestors = [
            job
            for jobs, began in launches
            if first is not None and began is not None and began < first
            for job in jobs
            if job.spec.step is not None and job.spec.step <= first
            if position(job) < position(own[0])
        ]
        yield ancestors + own


def _launches(by_age: list[Job]) -> list[list[Job]]:
    """Where the client names none, a launch ends when the step falls back."""
    found: defaultdict[str | int, list[Job]] = defaultdict(list)
    falls, last_step = 0, None
    for job in by_age:
        if not job.spec.launch.id and (step := job.spec.step) is not None:
            falls += last_step is not None and step < last_step
            last_step = step
        found[job.spec.launch.id or falls].append(job)
    return list(found.values())


def _first_step(launch: list[Job]) -> int | None:
    return min((step for job in launch if (step := job.first_step) is not None), default=None)
