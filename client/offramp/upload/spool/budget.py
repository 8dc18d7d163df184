"""Keeps the spool within its limits."""

from __future__ import annotations

from contextlib import suppress

from offramp.remote.status import JobState
from offramp.upload.eviction import expendable
from offramp.upload.spool.folder import Spool
from offramp.upload.spool.record import Outcome, Phase, Record
from offramp.upload.submission import Submission


def make_room(spool: Spool, incoming: Submission, budget: int) -> None:
    """Evict until `incoming` fits, or until all that is left is protected or being sent."""
    with suppress(OSError):
        spool.sweep()
    stored = {record.submission.key: record for record in spool.records() if record.chunks}
    excess = incoming.size + sum(record.submission.size for record in stored.values()) - budget
    if excess <= 0:
        return
    outcome = Outcome(
        JobState.SKIPPED,
        "spool_full",
        f"Newer snapshots needed its room: the spool at {spool.folder} is past its budget of "
        f"{budget} bytes. Raise OFFRAMP_SPOOL_BYTES, or submit less often.",
    )
    submissions = expendable([incoming, *(record.submission for record in stored.values())])
    candidates = [stored[submission.key] for submission in submissions if submission.key in stored]
    for record in sorted(candidates, key=lambda record: not _is_spare_copy(record)):
        if excess > 0 and (entry := spool.claim(record.submission)):
            with entry:
                if _is_spare_copy(entry.record):
                    entry.remove()
                else:
                    entry.give_up(outcome)
            excess -= record.submission.size


def trim_kept(spool: Spool, newest: Submission) -> None:
    """Remove what `keep_local` no longer covers."""
    series = [
        record
        for record in spool.records()
        if record.chunks
        and (record.submission.run, record.submission.rank) == (newest.run, newest.rank)
    ]
    for record in series[: -newest.keep_local] if newest.keep_local else ():
        if record.phase is Phase.KEPT and (entry := spool.claim(record.submission)):
            entry.remove()


def _is_spare_copy(record: Record) -> bool:
    return record.phase is Phase.KEPT and not record.submission.local_only
