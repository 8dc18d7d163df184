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

from offramp.status import JobState
from offramp.upload import messages
from offramp.upload.buffers import Arena, Buffer
from offramp.upload.locks import Lock
from offramp.upload.process import UploaderProcess
from offramp.upload.record import Outcome, Phase, Record, in_memory
from offramp.upload.spool import Spool
from offramp.upload.ticket import Ticket, expendable

log = logging.getLogger("offramp")

_QUIET_SKIPS = frozenset({"not_improved", "cancelled"})


@dataclass
class _Unsettled:
    offer: messages.Offer
    buffer: Buffer | None
    spooled: bool = False


class Handoff:
    def __init__(self, setup: messages.Setup, buffer_bytes: int) -> None:
        self._enrolment: Lock | None = None
        with suppress(OSError):  # The uploader reports a spool that cannot be written.
            self._enrolment = Spool(Path(setup.spool_dir)).enrol()
            setup = msgspec.structs.replace(setup, trainer=self._enrolment.path.name)
        self._setup = setup
        self._budget = buffer_bytes
        self._arena = Arena()
        self._changed = threading.Condition()
        self._unsettled: dict[str, _Unsettled] = {}
        self._last_progress = time.monotonic()
        self._trouble: messages.Trouble | None = None
        self._uploader = UploaderProcess(setup, self._arena.descriptor, self._hear, self._resume)

    def offer(self, ticket: Ticket, write: Callable[[Buffer], None]) -> None:
        """Have `write` fill a buffer, and pass it on. This never waits for room."""
        with self._changed:
            buffer = self._take_buffer(ticket)
        try:
            write(buffer)
        except BaseException:
            with self._changed:
                self._arena.give_back(buffer)
            raise
        self._send(messages.Offer(ticket, buffer.offset, buffer.stamp), buffer)

    def withdraw(self, ticket: Ticket, outcome: Outcome) -> None:
        """Tell the server that this rank's part of a job will not come."""
        self._send(messages.Offer(ticket, outcome=outcome), None)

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
                in_memory.pop(item.offer.ticket.job_id, None)
                if item.buffer is not None and item.buffer.unpin is not None:
                    item.buffer.unpin()
            self._unsettled.clear()
            self._arena.close()
        if self._enrolment is not None:
            with suppress(OSError):
                self._enrolment.delete()

    def disown(self) -> None:
        """In a forked child: others must notice when the parent dies, whoever lives on."""
        self._uploader.disown()
        if self._enrolment is not None:
            self._enrolment.release()

    def _take_buffer(self, ticket: Ticket) -> Buffer:
        if buffer := self._arena.reuse(ticket.size):
            return buffer
        held = {key: item for key, item in self._unsettled.items() if item.buffer}
        used = sum(item.buffer.resident for item in held.values() if item.buffer)
        if used + ticket.size > self._budget:
            # The oldest is being written to disk. Were it fair game, a steady burst would let
            # no snapshot through.
            writing = next(iter(held), None)
            for victim in expendable([ticket, *(item.offer.ticket for item in held.values())]):
                if victim.key == writing or victim.key not in held:
                    continue
                buffer, held[victim.key].buffer = held[victim.key].buffer, None
                assert buffer is not None
                if buffer.capacity >= ticket.size:
                    return buffer
                used -= buffer.resident
                buffer.begin(0)
                self._arena.free(buffer)
                if used + ticket.size <= self._budget:
                    break
        return self._arena.allocate(ticket.size)

    def _send(self, offer: messages.Offer, buffer: Buffer | None) -> None:
        with self._changed:
            self._unsettled[offer.ticket.key] = _Unsettled(offer, buffer)
            in_memory[offer.ticket.job_id] = Record(offer.ticket, outcome=offer.outcome)
            self._uploader.send(offer)
        self._uploader.await_start()

    def _resume(self) -> None:
        """Brief an uploader that replaces one that died."""
        with self._changed:
            for item in self._unsettled.values():
                self._uploader.send(
                    messages.Follow(item.offer.ticket) if item.spooled else item.offer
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
                        _report(item.offer.ticket, outcome)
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
        in_memory.pop(item.offer.ticket.job_id, None)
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


def _report(ticket: Ticket, outcome: Outcome) -> None:
    in_memory[ticket.job_id] = Record(ticket, Phase.ENDED, {}, outcome)
    if outcome.code not in _QUIET_SKIPS:
        level = logging.ERROR if outcome.state is JobState.FAILED else logging.WARNING
        log.log(level, "Offramp: %s is %s. %s", ticket.label, outcome.state, outcome.message)
