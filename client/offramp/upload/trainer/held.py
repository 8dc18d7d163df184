"""The buffers whose snapshots wait for the uploader, and which of them a newer one may take."""

from __future__ import annotations

from offramp.upload.buffers import Buffer
from offramp.upload.eviction import Expendable
from offramp.upload.submission import Submission


class HeldBuffers:
    def __init__(self) -> None:
        self.resident_bytes = 0
        self._held: dict[str, tuple[Submission, Buffer]] = {}
        self._expendable = Expendable()

    def add(self, submission: Submission, buffer: Buffer) -> None:
        self._held[submission.key] = submission, buffer
        self._expendable.add(submission)
        self.resident_bytes += buffer.resident

    def pop(self, key: str) -> Buffer | None:
        if key not in self._held:
            return None
        submission, buffer = self._held.pop(key)
        self._expendable.remove(submission)
        self.resident_bytes -= buffer.resident
        return buffer

    def pop_expendable(self, incoming: Submission) -> Buffer | None:
        # The oldest is being written to disk. If that could be taken too, no snapshot would ever
        # reach the disk during a steady burst.
        writing = next(iter(self._held), "")
        # Even the runners-up go in the end, since running out of memory would end the training.
        key = self._expendable.first(incoming, but={writing}, or_runner_up=True)
        return None if key is None else self.pop(key)

    def pop_all(self) -> list[tuple[Submission, Buffer]]:
        """Oldest first."""
        held = list(self._held.values())
        for submission, _ in held:
            self.pop(submission.key)
        return held
