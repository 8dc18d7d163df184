"""In the uploader: sends a snapshot straight from its buffer, for as long as that goes quickly.

Meanwhile no disk has it. So at the first sign that it will have to wait, it goes to the spool.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from offramp.errors import OfframpError
from offramp.remote.connection import Connection
from offramp.upload import delivery
from offramp.upload.spool.record import Record
from offramp.upload.uploader.progress import Progress, Transfer

_LEAST_BYTES_PER_SECOND = 100e6
"""Of all the ranks together."""
_SLACK_SECONDS = 2.0
"""How far it may fall behind that rate."""
_POLL_SECONDS = 0.02


class DirectUpload:
    """One thread sends it, and another waits for that."""

    def __init__(self, record: Record, read: delivery.Reader) -> None:
        self.key = record.submission.key
        self._record, self._source = record, read
        part = record.submission.part
        self._least_rate = _LEAST_BYTES_PER_SECOND / (part.world_size if part else 1)
        self._deadline = time.monotonic() + _SLACK_SECONDS
        self._is_taken = False
        self._is_over = threading.Event()

    def send(self, connection: Connection, progress: Progress) -> bool:
        """Returns whether it was cut off after some bytes."""
        # The attempt from the spool will meet the same error, and report it.
        with suppress(OfframpError, OSError), progress.upload() as attempt:
            moved = partial(self._moved, attempt)
            delivery.deliver(connection, self._record, self._read, moved, progress.made)
            self._is_taken = True
        self._is_over.set()
        return bool(attempt.sent_bytes) and not self._is_taken

    def wait(self, must_stop: Callable[[], bool]) -> bool:
        """Whether the server has taken it. If not, it keeps the chunks that it got."""
        while not self._is_over.wait(_POLL_SECONDS):
            if must_stop() or time.monotonic() > self._deadline:
                self._is_over.set()
        return self._is_taken

    def _read(self, start: int, size: int) -> bytes | memoryview:
        if self._is_over.is_set():
            raise InterruptedError
        return self._source(start, size)

    def _moved(self, attempt: Transfer, count: int) -> None:
        earned = self._deadline + count / self._least_rate
        self._deadline = min(earned, time.monotonic() + _SLACK_SECONDS)
        attempt.sent(count)
