"""In the uploader: moves snapshots from the trainer's buffers to the server, or else the spool."""

from __future__ import annotations

import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec

from offramp.errors import IntegrityError, RequestRejected, SnapshotError
from offramp.remote.status import JobState
from offramp.snapshot.format.description import is_weights_file
from offramp.upload import delivery, messages
from offramp.upload.buffers import BufferReader
from offramp.upload.spool import Entry, budget
from offramp.upload.spool.index import Index
from offramp.upload.spool.record import Chunk, Outcome, Phase, Record, cut
from offramp.upload.uploader.progress import Progress
from offramp.upload.uploader.sender import Sender

_OVERWRITTEN = Outcome(
    JobState.SKIPPED,
    "buffer_full",
    "A newer snapshot needed its buffer before it could be written to disk. Raise "
    "OFFRAMP_BUFFER_BYTES, or submit less often.",
)


class Intake:
    def __init__(
        self,
        arena: int,
        index: Index,
        setup: messages.Setup,
        sender: Sender,
        link: messages.Link,
        progress: Progress,
    ) -> None:
        self._arena = arena
        self._index = index
        self._spool = index.spool
        self._spool_bytes = setup.spool_bytes
        self._trainer = setup.trainer
        self._sender = sender
        self._link = link
        self._progress = progress
        self._queue: queue.Queue[tuple[messages.Offer, Entry | None]] = queue.Queue()
        self._accepted: set[str] = set()
        self._disk_failed = False
        self.is_ending = False
        """Set once the trainer has gone or the uploader is told to stop. A kill may come next."""
        self._chunks: dict[str, list[Chunk]] | None = None
        """Of the snapshot whose turn it is, which is hashed once however many attempts it takes."""

    @property
    def is_idle(self) -> bool:
        return not self._queue.unfinished_tasks

    @property
    def is_stuck(self) -> bool:
        return self._disk_failed

    def accept(self, offer: messages.Offer) -> None:
        """Make the snapshot known in the spool at once, though its turn may be far off."""
        if offer.submission.key in self._accepted:
            return
        self._accepted.add(offer.submission.key)
        entry = None
        with suppress(OSError):
            entry = self._spool.admit(offer.submission, self._trainer)
        self._queue.put((offer, entry))

    def run(self) -> None:
        while True:
            self.take_next()

    def take_next(self) -> None:
        """Wait for an offer, and return once the spool or the server has it."""
        offer, entry = self._queue.get()
        self._chunks = None
        while not self._take(offer, entry):
            entry = None
        self._progress.made()
        self._queue.task_done()

    def _take(self, offer: messages.Offer, entry: Entry | None) -> bool:
        submission = offer.submission
        reader = BufferReader(self._arena, offer.offset, offer.stamp, submission.size)
        try:
            entry = entry or self._spool.admit(submission, self._trainer)
            if entry is not None:
                with entry:
                    if self._send_at_once(offer, reader):
                        entry.remove()
                        self._sender.settle(submission, None)
                        return True
                    self._store(offer, reader, entry)
        except OSError as error:
            return self._bypass(offer, reader, error)
        self._disk_failed = False
        self._link.send(messages.Spooled(submission.key))
        with suppress(OSError):
            if submission.local_only:
                self._spool.sync(submission.key)
            self._index.reread(submission.key)
            budget.trim_kept(self._index, entry.record.submission if entry else submission)
        self._sender.follow(submission, entry.record.outcome if entry else None)
        return True

    def _send_at_once(self, offer: messages.Offer, reader: BufferReader) -> bool:
        def must_stop() -> bool:
            return self.is_ending or not self._queue.empty()

        submission = offer.submission
        is_for_spool = offer.outcome or submission.local_only or submission.keep_local
        if is_for_spool or self._disk_failed or must_stop() or not self._sender.is_idle:
            return False
        record = Record(submission, Phase.WAITING, self._cut(offer, reader))
        return reader.is_intact and self._sender.send_at_once(record, reader.read, must_stop)

    def _store(self, offer: messages.Offer, reader: BufferReader, entry: Entry) -> None:
        submission = offer.submission
        if offer.outcome or not reader.is_intact:
            entry.give_up(offer.outcome or _OVERWRITTEN)
            return
        submission = msgspec.structs.replace(submission, diverged=_has_diverged(offer, reader))
        try:
            budget.make_room(self._index, submission, self._spool_bytes)
            with self._progress.attempt() as attempt, ThreadPoolExecutor(1) as pool:
                hashing = pool.submit(self._cut, offer, reader)
                entry.write_data(reader.memory, attempt.moved)
                chunks = hashing.result()
                if reader.is_intact:
                    phase = Phase.KEPT if submission.local_only else Phase.WAITING
                    entry.update(submission=submission, phase=phase, chunks=chunks)
                else:
                    entry.give_up(_OVERWRITTEN)
        except OSError:
            entry.remove()
            raise

    def _cut(self, offer: messages.Offer, reader: BufferReader) -> dict[str, list[Chunk]]:
        if self._chunks is None:
            self._chunks = cut(offer.submission.files, reader.read, lambda _: self._progress.made())
        return self._chunks

    def _bypass(self, offer: messages.Offer, reader: BufferReader, error: OSError) -> bool:
        """With no disk to write to, send straight from the buffer. False if that failed too."""
        submission = offer.submission
        if not self._disk_failed:
            self._disk_failed = True
            text = (
                f"The spool at {self._spool.folder} cannot be written ({error.strerror}). Until it "
                "can, snapshots go to the server straight from memory, and wait there if it is "
                "down. Free some space, or set OFFRAMP_SPOOL_DIR."
            )
            self._link.send(messages.Notice(text))
        chunks = self._cut(offer, reader)
        outcome = offer.outcome or (None if reader.is_intact else _OVERWRITTEN)
        sendable = msgspec.structs.replace(submission, local_only=False)
        record = Record(sendable, Phase.WAITING, {} if outcome else chunks, outcome)
        try:
            must_send = outcome is None or submission.part
            if must_send and not self._sender.send_now(record, reader.read):
                return False
        except IntegrityError:
            return False  # The buffer was taken meanwhile, as the next attempt will find.
        except RequestRejected as refusal:
            outcome = delivery.rejection(refusal)
        self._sender.settle(submission, outcome)
        return True


def _has_diverged(offer: messages.Offer, reader: BufferReader) -> bool:
    # The first `submit` waits for this process to start, and must not wait for NumPy's import.
    from offramp.snapshot.format.divergence import first_diverged

    files = ((name, extent.of(reader.memory)) for name, extent in offer.submission.files.items())
    try:
        return any(first_diverged(name, data) for name, data in files if is_weights_file(name))
    except SnapshotError:  # The buffer has just been taken for a newer snapshot.
        return False
