"""Keeps each run within its limits in the spool."""

from __future__ import annotations

from offramp.remote.status import JobState
from offramp.upload.spool.index import ENTRIES_PER_REFRESH, Index
from offramp.upload.spool.record import Outcome, Phase
from offramp.upload.submission import Submission


def make_room(index: Index, incoming: Submission, budget: int) -> None:
    """Evict from its run until `incoming` fits, or all that is left is protected or being sent."""
    # Visiting an entry costs about as much as writing 64 kB. So a large snapshot can afford a
    # fresher view of what other processes have added, and it is the one that needs it.
    index.refresh(ENTRIES_PER_REFRESH + incoming.size // 2**16)
    outcome = Outcome(
        JobState.SKIPPED,
        "spool_full",
        f"Newer snapshots needed its room: its run is past the budget of {budget} bytes in the "
        f"spool at {index.spool.folder}. Raise OFFRAMP_SPOOL_BYTES, or submit less often.",
    )
    tried: set[str] = set()
    while index.stored_bytes[incoming.run] + incoming.size > budget:
        if (victim := index.first_expendable(incoming, but=tried)) is None:
            return
        tried.add(victim.key)
        if entry := index.spool.claim(victim):
            with entry:
                if entry.record.is_spare_copy:
                    entry.remove()
                elif entry.record.chunks:
                    entry.give_up(outcome)
        index.reread(victim.key)


def trim_kept(index: Index, newest: Submission) -> None:
    """Remove what `keep_local` no longer covers."""
    for submission in index.past_keep_local(newest):
        if entry := index.spool.claim(submission):
            with entry:
                if entry.record.phase is Phase.KEPT:
                    entry.remove()
        index.reread(submission.key)
