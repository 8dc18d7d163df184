"""The uploader's entry point. Its two arguments are inherited descriptors: SOCKET and ARENA."""

from __future__ import annotations

import os
import resource
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from offramp.remote.connection import Connection
from offramp.upload import messages
from offramp.upload.spool import Spool
from offramp.upload.spool.index import Index
from offramp.upload.uploader.intake import Intake
from offramp.upload.uploader.progress import Progress
from offramp.upload.uploader.sender import Sender
from offramp.upload.uploader.watcher import Watcher


class Uploader:
    def __init__(self, setup: messages.Setup, link: messages.Link, arena: int) -> None:
        connection = Connection(setup.address, setup.token)
        index = Index(Spool(Path(setup.spool_dir)))
        self._linger_seconds = setup.linger_seconds
        self._link = link
        self._watcher = Watcher(connection, link)
        self._progress = Progress()
        self.sender = Sender(connection, index, self._watcher, link, self._progress)
        self.intake = Intake(arena, index, setup, self.sender, link, self._progress)
        self._stopping = threading.Event()
        self._orphaned_at: float | None = None

    def run(self, incoming: Iterator[messages.Message]) -> None:
        # A scheduler's SIGTERM comes before its SIGKILL: time enough to get the buffers to disk.
        signal.signal(signal.SIGTERM, lambda *_: self._stopping.set())
        for work in (self.intake.run, self.sender.run, self._watcher.run):
            _start(work)
        _start(lambda: self._listen(incoming))
        announced = self._progress.last
        while not self._is_done():
            if self._stopping.wait(0.25):
                time.sleep(0.01)
            self.intake.is_ending = self._stopping.is_set() or self._orphaned_at is not None
            self._progress.check_link()
            self.sender.check_pace()
            if (last := self._progress.last) != announced:
                self._link.send(messages.Moved(announced := last, self._progress.sent_bytes))
        if self._orphaned_at is None:
            self._watcher.look()

    def _listen(self, incoming: Iterator[messages.Message]) -> None:
        for message in incoming:
            match message:
                case messages.Offer():
                    self.intake.accept(message)
                case messages.Follow(submission):
                    self.sender.follow(submission)
                case messages.Stop():
                    self._stopping.set()
            self._link.send(messages.Ready())
        self._orphaned_at = time.monotonic()

    def _is_done(self) -> bool:
        if self.intake.is_idle and self._stopping.is_set():
            return True
        if self._orphaned_at is None:
            return False
        stalled = time.monotonic() - max(self._orphaned_at, self._progress.last)
        if not self.intake.is_idle:
            return self.intake.is_stuck and stalled > self._linger_seconds
        return stalled > self._linger_seconds or self.sender.is_idle


def _start(work: Callable[[], None]) -> None:
    def guarded() -> None:
        try:
            work()
        except BaseException:
            # With one thread dead the others would hang, so exit: the trainer starts another.
            traceback.print_exc()
            os._exit(1)

    threading.Thread(target=guarded, daemon=True).start()


def main() -> None:
    link_descriptor, arena = map(int, sys.argv[1:])
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # Each waiting snapshot has a lock.
    link = messages.Link(socket.socket(fileno=link_descriptor))
    incoming = link.receive()
    setup = next(incoming, None)
    if isinstance(setup, messages.Setup):
        Uploader(setup, link, arena).run(incoming)
    os._exit(0)  # An upload may be in flight, and is safe to cut.


if __name__ == "__main__":
    main()
