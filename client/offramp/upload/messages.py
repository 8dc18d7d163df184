"""What a trainer and its uploader say to each other, over a socket on which neither ever blocks."""

from __future__ import annotations

import select
import socket
import threading
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from offramp.remote.status import JobStatus
from offramp.upload.spool.record import Outcome
from offramp.upload.submission import Submission


class _Message(Struct, frozen=True, tag=True):
    pass


class Setup(_Message, frozen=True):
    """The first message. A token travels this way to stay out of the process list."""

    address: str
    token: str | None
    spool_dir: str
    spool_bytes: int
    linger_seconds: float
    trainer: str = ""
    """The name under which the trainer is registered in the spool."""


class Offer(_Message, frozen=True):
    """A snapshot lies in the buffer at `offset`, for as long as that buffer has this stamp."""

    submission: Submission
    offset: int = 0
    stamp: int = 0
    outcome: Outcome | None = None
    """Set when there is no snapshot, and only the server is to be told so."""


class Follow(_Message, frozen=True):
    """Report on a snapshot that an earlier uploader put in the spool."""

    submission: Submission


class Stop(_Message, frozen=True):
    """Put what is still in a buffer on disk, then exit."""


class Ready(_Message, frozen=True):
    pass


class Moved(_Message, frozen=True):
    """When a write or an upload last made progress. It goes back if that work was in vain."""

    at: float
    """By `time.monotonic`, which all processes share."""
    sent_bytes: int
    """Of the upload that is under way."""


class Spooled(_Message, frozen=True):
    """The snapshot is on disk, and its buffer is free."""

    key: str


class Settled(_Message, frozen=True):
    """Nothing is left to do for the snapshot. With no outcome, it is where it was meant to go."""

    key: str
    outcome: Outcome | None = None


class Trouble(_Message, frozen=True):
    """Uploads are held up, or with no text, are moving again."""

    text: str
    hopeless: bool = False
    """Waiting will not help."""
    in_memory: bool = False
    """The spool cannot be written either."""


class Notice(_Message, frozen=True):
    """Something for the trainer's log."""

    text: str
    is_error: bool = False


class Ended(_Message, frozen=True):
    """A job that was delivered has reached a final state."""

    status: JobStatus


Message = (
    Setup | Offer | Follow | Stop | Ready | Moved | Spooled | Settled | Trouble | Notice | Ended
)

_DECODER = msgspec.msgpack.Decoder(Message)


class Link:
    """One end of the socket. What the other end has no room for is sent while `receive` runs."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        self._socket = connected
        self._backlog = bytearray()
        self._lock = threading.Lock()

    def send(self, message: Message) -> None:
        body = msgspec.msgpack.encode(message)
        with self._lock:
            self._backlog += len(body).to_bytes(4, "little") + body
        self._flush()

    def receive(self) -> Iterator[Message]:
        """Every message, until the other end is gone."""
        poller = select.poll()
        received = bytearray()
        while True:
            try:
                poller.register(
                    self._socket, select.POLLIN | (select.POLLOUT * bool(self._backlog))
                )
                poller.poll(500)
                self._flush()
                data = self._socket.recv(2**16)
            except BlockingIOError:
                continue
            except (OSError, ValueError):
                return
            if not data:
                return
            received += data
            while len(received) >= (end := 4 + int.from_bytes(received[:4], "little")):
                yield _DECODER.decode(received[4:end])
                del received[:end]

    def close(self) -> None:
        self._socket.close()

    def _flush(self) -> None:
        with self._lock:
            try:
                while self._backlog:
                    del self._backlog[: self._socket.send(self._backlog, socket.MSG_NOSIGNAL)]
            except BlockingIOError:
                pass
            except OSError:
                self._backlog.clear()  # The other end is gone, and `receive` says so.
