"""What the training node knows about one snapshot. The spool stores these."""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Callable, Mapping

from msgspec import Struct, field

from offramp.remote.status import JobError, JobState, JobStatus
from offramp.snapshot.format.description import Extent
from offramp.upload.submission import Submission

CHUNK_BYTES = 8 * 2**20


class Phase(enum.Enum):
    ARRIVING = "arriving"
    """In the trainer's buffer."""
    WAITING = "waiting"
    """On disk, and the server has yet to hear of it."""
    KEPT = "kept"
    """On disk for `keep_local`, with nothing left to send."""
    REJECTED = "rejected"
    """On disk, though the server refused it. Only `offramp flush` tries again."""
    ENDED = "ended"
    """Given up. Only the record is left."""


class Chunk(Struct, frozen=True, array_like=True):
    sha256: str
    start: int
    size: int


class Outcome(Struct, frozen=True):
    """How a job ended before it reached the server."""

    state: JobState
    code: str
    message: str


class Record(Struct, frozen=True):
    submission: Submission = field(name="ticket")  # Its key in version 1 of the spool.
    phase: Phase = Phase.ARRIVING
    chunks: dict[str, list[Chunk]] = {}
    """By file. Empty while there is no data on disk."""
    outcome: Outcome | None = None
    """With WAITING, the server is yet to be told that this rank's part will not come."""
    trainer: str = ""
    """With ARRIVING, whose buffer has it."""

    @property
    def is_unsent(self) -> bool:
        return self.phase in (Phase.ARRIVING, Phase.WAITING) and not self.submission.local_only

    @property
    def is_spare_copy(self) -> bool:
        """Whether the server has the snapshot too."""
        return self.phase is Phase.KEPT and not self.submission.local_only

    def status(self) -> JobStatus:
        if self.outcome is not None:
            error = JobError(self.outcome.code, self.outcome.message)
            return self.submission.status(self.outcome.state, error)
        if self.submission.local_only and self.phase is Phase.KEPT:
            error = JobError("local_only", "The snapshot was kept on the training node only.")
            return self.submission.status(JobState.SKIPPED, error)
        return self.submission.status(JobState.PENDING)


def cut(
    files: Mapping[str, Extent], memory: memoryview, progress: Callable[[], None] = lambda: None
) -> dict[str, list[Chunk]]:
    chunks: dict[str, list[Chunk]] = {}
    for name, extent in files.items():
        end = extent.start + extent.size
        chunks[name] = []
        for start in range(extent.start, end, CHUNK_BYTES):
            data = memory[start : min(start + CHUNK_BYTES, end)]
            chunks[name].append(Chunk(hashlib.sha256(data).hexdigest(), start, len(data)))
            progress()
    return chunks


in_memory: dict[str, Record] = {}
"""By job id, this process's snapshots that are not in the spool: not yet, or never."""
