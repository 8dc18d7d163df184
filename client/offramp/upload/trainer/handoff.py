"""The trainer's side: fills buffers, offers them to the uploader, and hears what became of them."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from offramp.remote.status import JobState
from offramp.upload import messages
from offramp.upload.buffers import Arena, Buffer
from offramp.upload.eviction import expendable
from offramp.upload.spool import Spool
from offramp.upload.spool.locks import Lock
from offramp.upload.spool.record import Outcome, Phase, Record, in_memory
from offramp.upload.submission import Submission
from offramp.upload.trainer.process import UploaderProcess

log = logging.getLogger("offramp")

_QUIET_SKIPS = frozenset({"not_improved", "cancelled"})


@dataclass
class _Unsettled:
    offer: messages.Offer
    buffer: Buffer | None
    spooled: bool = False


class Handoff:
    def __init__(self, setup: messages.Setup, buffer_bytes: int) -> None:
        self._registration: Lock | None = None
        with suppress(OSError):  # The uploader reports a spool that cannot be written.
            self._registration = Spool(Path(setup.spool_dir)).register()
            setup = msgspec.structs.replace(setup, trainer=self._registration.path.name)
        self._setup = setup
        self._budget = buffer_bytes
        self._arena = Arena()
        self._changed = threading.Condition()
        self._unsettled: dict[str, _Unsettled] = {}
        self._last_progress = time.monotonic()
        self._trouble: messages.Trouble | None = None
        self._uploader = UploaderProcess(setup, self._arena.descriptor, self._hear, self._resume)

    def offer(self, submission: Submission, write: Callable[[Buffer], None]) -> None:
        """Have `write` fill a buffer, and pass it on. This never waits for room."""
        with self._changed:
            buffer = self._take_buffer(submission)
        try:
            write(buffer)
        except BaseException:
            with self._changed:
                self._arena.give_back(buffer)
            raise
        self._send(messages.Offer(submission, buffer.offset, buffer.stamp), buffer)

    def withdraw(self, submission: Submission, outcome: Outcome) -> None:
        """Tell the server that this rank's part of a job will not come."""
        self._send(messages.Offer(submission, outcome=outcome), None)

    @property
    def trouble(self) -> messages.Trouble | None:
        return self._trouble

    def drain(self, patience: float) -> int:
        """Wait while uploads make progress. Returns how many snapshots the server still lacks."""
        began = time.monotonic()
        with self._changed:
            while self._unsettled:
                left = max(began, self._last_progress) + patience - time.monotonic()
                hopeless = self._trouble is not None and self._trouble.hopeless
                if left <= 0 or (hopeless and all(u.spooled for u in self._unsettled.values())):
                    break
                self._changed.wait(left)
            return len(self._unsettled)

    def close(self, *, linger: bool) -> None:
        """End the uploader, or with `linger`, leave it to go on by itself."""
        with self._changed:
            # What is only in memory would be lost with the uploader.
            linger |= not all(item.spooled for item in self._unsettled.values())
        self._uploader.close(linger=linger)
        with self._changed:
            for item in self._unsettled.values():
                in_memory.pop(item.offer.submission.job_id, None)
                if item.buffer is not None and item.buffer.unpin is not None:
                    item.buffer.unpin()
            self._unsettled.clear()
            self._arena.close()
        if self._registration is not None:
            with suppress(OSError):
                self._registration.delete()

    def disown(self) -> None:
        """In a forked child: others must notice when the parent dies, whoever lives on."""
        self._uploader.disown()
        if self._registration is not None:
            self._registration.release()

    def _take_buffer(self, submission: Submission) -> Buffer:
        if buffer := self._arena.reuse(submission.size):
            return buffer
        held = {key: item for key, item in self._unsettled.items() if item.buffer}
        used = sum(item.buffer.resident for item in held.values() if item.buffer)
        if used + submission.size > self._budget:
            # The oldest is being written to disk. If that could be evicted too, no snapshot would
            # ever reach the disk during a steady burst.
            writing = next(iter(held), None)
            for victim in expendable(
                [submission, *(item.offer.submission for item in held.values())]
            ):
                if victim.key == writing or victim.key not in held:
                    continue
                buffer, held[victim.key].buffer = held[victim.key].buffer, None
                assert buffer is not None
                if buffer.capacity >= submission.size:
                    return buffer
                used -= buffer.resident
                buffer.begin(0)
                self._arena.free(buffer)
                if used + submission.size <= self._budget:
                    break
        return self._arena.allocate(submission.size)

    def _send(self, offer: messages.Offer, buffer: Buffer | None) -> None:
        with self._changed:
            self._unsettled[offer.submission.key] = _Unsettled(offer, buffer)
            in_memory[offer.submission.job_id] = Record(offer.submission, outcome=offer.outcome)
            self._uploader.send(offer)
        self._uploader.await_start()

    def _resume(self) -> None:
        """Tell a new uploader about the snapshots that the dead one had not settled."""
        with self._changed:
            for item in self._unsettled.values():
                self._uploader.send(
                    messages.Follow(item.offer.submission) if item.spooled else item.offer
                )

    def _hear(self, message: messages.Message) -> None:
        with self._changed:
            match message:
                case messages.Spooled(key) if key in self._unsettled:
                    self._release(self._unsettled[key])
                case messages.Settled(key, outcome) if key in self._unsettled:
                    item = self._unsettled.pop(key)
                    self._release(item)
                    if outcome is not None:
                        _report(item.offer.submission, outcome)
                case messages.Moved():
                    self._last_progress = time.monotonic()
                case messages.Trouble(text):
                    self._note_trouble(message if text else None)
                case messages.Notice(text, is_error):
                    log.log(logging.ERROR if is_error else logging.WARNING, "Offramp: %s", text)
            self._changed.notify_all()

    def _release(self, item: _Unsettled) -> None:
        if item.buffer is not None:
            self._arena.give_back(item.buffer)
        item.buffer, item.spooled = None, True
        in_memory.pop(item.offer.submission.job_id, None)
        self._last_progress = time.monotonic()

    def _note_trouble(self, trouble: messages.Trouble | None) -> None:
        before, self._trouble = self._trouble, trouble
        if trouble is None:
            log.info("Offramp: the server at %s has caught up.", self._setup.address)
        elif before is None or (trouble.hopeless and not before.hopeless):
            log.warning(
                "Offramp: %s Training goes on, and snapshots wait in %s until they can be sent.",
                trouble.text,
                self._setup.spool_dir,
            )


def _report(submission: Submission, outcome: Outcome) -> None:
    in_memory[submission.job_id] = Record(submission, Phase.ENDED, {}, outcome)
    if outcome.code not in _QUIET_SKIPS:
        level = logging.ERROR if outcome.state is JobState.FAILED else logging.WARNING
        log.log(level, "Offramp: %s is %s. %s", submission.label, outcome.state, outcome.message)
