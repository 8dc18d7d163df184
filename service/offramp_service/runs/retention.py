"""Which of some successful jobs a policy lets go."""

from __future__ import annotations

from collections.abc import Sequence

from offramp_service.db.model import Job, Policy


def surplus(successes: Sequence[Job], policy: Policy) -> list[Job]:
    """The order in which the jobs are given does not matter, and neither do their steps."""
    if not policy.removes:
        return []
    by_age = sorted(successes, key=lambda job: (job.submit_micros, job.id))
    # The newest always stays: a restart resumes from it, and its submitter is about to ask.
    kept = by_age[-max(1, policy.keep_last or 0) :]
    if policy.keep_best is not None:
        scores = {job.id: policy.score(job.spec.metrics) for job in by_age}
        ranked = [job for job in by_age if scores[job.id] is not None]
        kept += sorted(ranked, key=lambda job: scores[job.id] or 0.0)[: policy.keep_best]
    if policy.keep_last is None:
        # Nothing speaks against these. A misspelled monitor must not empty a run.
        kept += [job for job in by_age if policy.monitor not in job.spec.metrics]
    ids = {job.id for job in kept}
    return [job for job in by_age if job.id not in ids and not job.is_protected]


def is_superseded(job: Job, successes: Sequence[Job]) -> bool:
    """Whether the job's policy would remove it as soon as it joined these."""
    return any(each.id == job.id for each in surplus([*successes, job], job.spec.policy))
