"""Which waiting snapshots may be given up when memory or disk runs short."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from offramp.upload.submission import Submission


def expendable(submissions: Iterable[Submission]) -> list[Submission]:
    """The snapshots that a budget may claim, oldest first: all but each run's newest and best."""
    submissions = sorted(submissions, key=lambda submission: submission.submitted_ns)
    series: dict[tuple[object, ...], list[Submission]] = defaultdict(list)
    for submission in submissions:
        series[
            submission.address,
            submission.run,
            submission.rank,
            submission.dry_run,
            submission.local_only,
        ].append(submission)
    protected = set()
    for members in series.values():
        newest = members[-1]
        protected.add(newest.job_id)
        losses = [(newest.policy.loss(t.metrics), t.submitted_ns, t.job_id) for t in members]
        if ranked := [entry for entry in losses if entry[0] is not None]:
            protected.add(min(ranked)[2])
    return [submission for submission in submissions if submission.job_id not in protected]
