"""What the training node knows about one snapshot. The spool stores these."""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

from msgspec import Struct, field

from offramp.remote.status import JobError, JobState, JobStatus
from offramp.snapshot.format.description import Extent
from offramp.upload.submission import Submission

CHUNK_BYTES = 8 * 2**20
_HASHING_THREADS = 4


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
    files: Mapping[str, Extent],
    read: Callable[[int, int], bytes | memoryview],
    progress: Callable[[int], None],
) -> dict[str, list[Chunk]]:
    def chunk(start: int, end: int) -> Chunk:
        data = read(start, min(CHUNK_BYTES, end - start))
        progress(len(data))
        return Chunk(hashlib.sha256(data).hexdigest(), start, len(data))

    with ThreadPoolExecutor(_HASHING_THREADS) as pool:

        def chunks(start: int, end: int) -> list[Chunk]:
            return list(pool.map(chunk, range(start, end, CHUNK_BYTES), repeat(end)))

        return {name: chunks(each.start, each.start + each.size) for name, each in files.items()}


in_memory: dict[str, Record] = {}
"""By job id, this process's snapshots that are not in the spool: not yet, or never."""
