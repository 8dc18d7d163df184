"""Which snapshots need not wait for their turn when the node has a backlog."""

from __future__ import annotations

import math
from collections.abc import Iterable

from offramp.upload.submission import Submission

BACKLOG = 8
"""Up to this many are simply sent in order."""


class Overtaking:
    """A snapshot overtakes if it is newer or better than all of its run that were sent."""

    def __init__(self) -> None:
        self._newest: dict[str, int] = {}
        self._best: dict[str, float] = {}

    def among(self, waiting: Iterable[Submission]) -> list[Submission]:
        """Those that overtake, the better ones first: there is always a newer one."""
        # Of a sharded model each node might pick another step, and none would be complete.
        whole = [each for each in waiting if each.part is None]
        better = [each for each in whole if _loss(each) < self._best.get(each.run, math.inf)]
        newer = [each for each in whole if each.taken_ns > self._newest.get(each.run, -math.inf)]
        ahead = sorted(better, key=_loss) + sorted(newer, key=lambda each: -each.taken_ns)
        # The server must have a witness before any job that relies on it.
        return [each for each in whole if each.is_witness and ahead] + ahead

    def note_sent(self, submission: Submission) -> None:
        run, taken_ns = submission.run, submission.taken_ns
        self._newest[run] = max(taken_ns, self._newest.get(run, taken_ns))
        self._best[run] = min(_loss(submission), self._best.get(run, math.inf))


def _loss(submission: Submission) -> float:
    loss = submission.policy.loss(submission.metrics)
    return math.inf if loss is None else loss
