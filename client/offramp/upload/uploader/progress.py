"""In the uploader: when work last moved, which decides how long anyone waits for it."""

from __future__ import annotations

import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_QUIET_SECONDS = 0.2
_MORE_THAN_POLLS = 2048
_BYTES_ACKED = slice(120, 128)  # Of Linux's `struct tcp_info`.


class Transfer:
    """One try at writing or sending a snapshot."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self.last_moved = 0.0
        self.sent_bytes = 0

    def moved(self) -> None:
        self.last_moved = time.monotonic()

    def sent(self, count: int) -> None:
        """A `delivery.Progress`."""
        if count:
            self.sent_bytes += count
            self.moved()


class Progress:
    """The bytes of an attempt count while it runs, and no longer once it has failed.

    Otherwise a full disk, here or on the server, would look like steady progress: each new attempt
    moves some bytes before it is refused.
    """

    def __init__(self) -> None:
        self._lasting = time.monotonic()
        self._attempts: set[Transfer] = set()
        self._uploads: dict[Transfer, Callable[[], None]] = {}
        self._acknowledged = 0

    @property
    def last(self) -> float:
        moving = [attempt.last_moved for attempt in self._attempts.copy()]
        return max([self._lasting, *moving])

    @property
    def sent_bytes(self) -> int:
        return sum(attempt.sent_bytes for attempt in self._uploads.copy())

    @property
    def quiet_seconds(self) -> float:
        """For how long uploads have been under way without moving."""
        now = time.monotonic()
        return now - max((max(a.began, a.last_moved) for a in self._uploads.copy()), default=now)

    def made(self) -> None:
        """Note a step that no failure can undo."""
        self._lasting = time.monotonic()

    @contextmanager
    def attempt(self) -> Iterator[Transfer]:
        """It has failed if the block raises."""
        self._attempts.add(attempt := Transfer())
        try:
            yield attempt
            self.made()
        finally:
            self._attempts.remove(attempt)

    @contextmanager
    def upload(self, on_trickle: Callable[[], None] = lambda: None) -> Iterator[Transfer]:
        """An attempt that also moves when `check_link` finds that it does."""
        with self.attempt() as attempt:
            self._uploads[attempt] = on_trickle
            try:
                yield attempt
            finally:
                del self._uploads[attempt]

    def check_link(self) -> None:
        """Ask the kernel whether a quiet upload is moving. Call it a few times a second.

        gRPC takes megabytes at a time and then says nothing, which on a slow link lasts minutes.
        """
        if self.quiet_seconds < _QUIET_SECONDS:
            return
        before, self._acknowledged = self._acknowledged, _bytes_acknowledged()
        if self._acknowledged > before + _MORE_THAN_POLLS:
            for attempt, on_trickle in self._uploads.copy().items():
                attempt.moved()
                with suppress(OSError):
                    on_trickle()


def _bytes_acknowledged() -> int:
    """How much the other ends of this process's TCP connections have received."""
    total = 0
    with suppress(OSError):
        for descriptor in Path("/proc/self/fd").iterdir():
            with suppress(OSError):  # Most are not TCP sockets.
                borrowed = socket.socket(fileno=int(descriptor.name))
                try:
                    info = borrowed.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 128)
                finally:
                    borrowed.detach()
                total += int.from_bytes(info[_BYTES_ACKED], sys.byteorder)
    return total
