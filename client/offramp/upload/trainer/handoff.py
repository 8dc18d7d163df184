"""The trainer's side: fills buffers, offers them to the uploader, and hears what became of them."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from offramp.errors import UsageError
from offramp.remote.status import JobError, JobState, JobStatus
from offramp.transport.meter import Meter
from offramp.upload import messages
from offramp.upload.buffers import Arena, Buffer
from offramp.upload.spool import Spool
from offramp.upload.spool.locks import Lock
from offramp.upload.spool.record import Outcome, Phase, Record, in_memory
from offramp.upload.submission import Submission
from offramp.upload.trainer.executor import SerialExecutor
from offramp.upload.trainer.held import HeldBuffers
from offramp.upload.trainer.process import UploaderProcess

log = logging.getLogger("offramp")

_QUIET_SKIPS = frozenset({"not_improved", "cancelled"})
_POLL_SECONDS = 0.005
_MOST_ENDED = 1000


class Patience(NamedTuple):
    """For how many seconds without progress to wait, by where the snapshots are."""

    in_spool: float
    in_memory: float
    through_outage: bool = True
    """Whether to wait at all for a server that is known to be away."""


class Unsent(NamedTuple):
    """The snapshots that the server lacks, by where they are."""

    in_spool: list[Submission]
    in_memory: list[Submission]


@dataclass
class Reservation:
    """A buffer that the trainer is filling, until it is offered or given back."""

    buffer: Buffer | None = None
    announced: str | None = None
    """The job that is listed as being in memory ahead of its offer."""


class Handoff:
    """The public methods are for the trainer, and may be interrupted anywhere.

    So they take no lock and change nothing themselves. The executor's thread does that for them,
    and shares the state with the thread that listens to the uploader.
    """

    def __init__(self, setup: messages.Setup, buffer_bytes: int) -> None:
        self._setup = setup
        self._budget = buffer_bytes
        self._lock = threading.Lock()
        self._arena = Arena()
        self._registration: Lock | None = None
        self._uploader: UploaderProcess | None = None
        self._offered: dict[str, messages.Offer] = {}
        """Those that are not on disk yet, in order."""
        self._held = HeldBuffers()
        """Of those, the ones whose buffer has not been taken for a newer snapshot."""
        self._spooled: dict[str, Submission] = {}
        self._last_moved = self._last_arrival = 0.0
        self._sent_bytes = 0
        self._trouble: messages.Trouble | None = None
        self._executor = SerialExecutor()
        self.ended: deque[JobStatus] = deque(maxlen=_MOST_ENDED)
        """The latest outcomes, for whoever wants them."""

    def reserve_spare(self, reservation: Reservation, size: int) -> Buffer | None:
        """Get a buffer that is at hand, before it is known how large the snapshot will be."""
        return self._executor.call(self._reserve_spare, reservation, size)

    def reserve(self, reservation: Reservation, submission: Submission) -> Buffer:
        """Get one that holds the snapshot, in place of any other. This never waits for room."""
        return self._executor.call(self._reserve, reservation, submission)

    def stock(self, size: int, prepare: Callable[[Buffer], None]) -> None:
        """Have a spare buffer ready for a first snapshot of about this size."""
        self._executor.call(self._stock, size, prepare)

    def give_back(self, reservation: Reservation) -> None:
        """Harmless if the reservation has been offered."""
        self._executor.post(self._take_back, reservation)

    def in_background(self, work: Callable[[], None]) -> None:
        """Have work done that cannot fail, before anything that is asked later."""
        self._executor.post(work)

    def offer(
        self, reservation: Reservation, submission: Submission, verify: Callable[[], None]
    ) -> None:
        """Pass the buffer on once it is filled, unless `verify` raises."""
        self._executor.call(self._send_verified, reservation, submission, verify)

    def offer_later(
        self, reservation: Reservation, submission: Submission, verify: Callable[[], None]
    ) -> None:
        """The same without waiting. What `verify` raises fails the job."""
        reservation.announced = submission.job_id
        in_memory[submission.job_id] = Record(submission)
        self._executor.post(self._send_or_fail, reservation, submission, verify)

    def withdraw(self, submission: Submission, outcome: Outcome) -> None:
        """Tell the server that this rank's part of a job will not come."""
        self._executor.call(self._send, messages.Offer(submission, outcome=outcome), Reservation())

    def drain(self, patience: Patience) -> None:
        """Wait until all is settled, or until the patience runs out."""
        began = time.monotonic()
        with suppress(UsageError):  # Another thread has just closed it.
            self._executor.call(lambda: None)  # An interrupted offer may still be on its way.
        with Meter("uploading", total := self._unsent_bytes) as meter:
            while (self._offered or self._spooled) and not self._is_vain(patience, began):
                time.sleep(_POLL_SECONDS)
                meter.advance(max(0, total - self._unsent_bytes + self._sent_bytes - meter.done))

    def close(self, *, linger: bool) -> Unsent:
        """End the uploader. With `linger`, or with work only in memory, it finishes by itself."""
        return self._executor.call(self._close, linger)

    def disown(self) -> None:
        """In a forked child: others must notice when the parent dies, whoever lives on."""
        if self._uploader is not None:
            self._uploader.disown()
        if self._registration is not None:
            self._registration.release()

    @property
    def _unsent_bytes(self) -> int:
        offered = (offer.submission for offer in self._offered.copy().values())
        return sum(each.size for each in (*offered, *self._spooled.copy().values()))

    def _is_vain(self, patience: Patience, began: float) -> bool:
        """Whether to stop waiting."""
        trouble = self._trouble
        if self._offered:
            seconds = patience.in_memory
            is_futile = trouble and trouble.in_memory and not patience.through_outage
        else:
            seconds = patience.in_spool
            is_futile = trouble and (trouble.hopeless or not patience.through_outage)
        stalled = time.monotonic() - max(began, self._last_moved, self._last_arrival)
        return bool(is_futile) or stalled >= seconds

    def _start(self) -> UploaderProcess:
        if self._uploader is None:
            with suppress(OSError):  # The uploader reports a spool that cannot be written.
                spool = Spool(Path(self._setup.spool_dir))
                self._registration = self._registration or spool.register()
            trainer = self._registration.path.name if self._registration else ""
            setup = msgspec.structs.replace(self._setup, trainer=trainer)
            self._uploader = UploaderProcess(
                setup, self._arena.descriptor, self._hear, self._resume
            )
        return self._uploader

    def _reserve_spare(self, reservation: Reservation, size: int) -> Buffer | None:
        with self._lock:
            reservation.buffer = self._arena.reuse(size)
        return reservation.buffer

    def _reserve(self, reservation: Reservation, submission: Submission) -> Buffer:
        self._take_back(reservation)
        self._start()  # It can load while the trainer copies.
        with self._lock:
            size = submission.size
            buffer = (
                self._arena.reuse(size) or self._evict(submission) or self._arena.allocate(size)
            )
        reservation.buffer = buffer
        return buffer

    def _stock(self, size: int, prepare: Callable[[Buffer], None]) -> None:
        if self._uploader is None:
            with self._lock:
                prepare(buffer := self._arena.reuse(size) or self._arena.allocate(size))
                self._arena.give_back(buffer)

    def _take_back(self, reservation: Reservation) -> None:
        if reservation.buffer is not None:
            with self._lock:
                self._arena.give_back(reservation.buffer)
            in_memory.pop(reservation.announced or "", None)
            reservation.buffer = None

    def _send_verified(
        self, reservation: Reservation, submission: Submission, verify: Callable[[], None]
    ) -> None:
        verify()
        assert reservation.buffer is not None
        self._send(
            messages.Offer(submission, reservation.buffer.offset, reservation.buffer.stamp),
            reservation,
        )

    def _send_or_fail(
        self, reservation: Reservation, submission: Submission, verify: Callable[[], None]
    ) -> None:
        try:
            self._send_verified(reservation, submission, verify)
        except Exception as error:
            outcome = Outcome(JobState.FAILED, "copy_failed", str(error))
            in_memory[submission.job_id], reservation.announced = (
                Record(submission, outcome=outcome),
                None,
            )
            self._take_back(reservation)
            try:
                self._send(messages.Offer(submission, outcome=outcome), Reservation())
            except Exception:  # It was the uploader that did not start.
                self._settle(submission, outcome)

    def _evict(self, incoming: Submission) -> Buffer | None:
        """Free buffers until `incoming` fits the budget, or until one of them can hold it."""
        while self._held.resident_bytes + incoming.size > self._budget:
            buffer = self._held.pop_expendable(incoming)
            if buffer is None or buffer.capacity >= incoming.size:
                return buffer
            buffer.disown()
            self._arena.free(buffer)
        return None

    def _send(self, offer: messages.Offer, reservation: Reservation) -> None:
        uploader, submission = self._start(), offer.submission
        with self._lock:
            self._offered[submission.key] = offer
            if reservation.buffer is not None:
                self._held.add(submission, reservation.buffer)
                reservation.buffer = None
            in_memory[submission.job_id] = Record(submission, outcome=offer.outcome)
            uploader.send(offer)
        uploader.await_start()

    def _close(self, linger: bool) -> Unsent:
        self._executor.stop()
        if self._uploader is not None:
            with self._lock:
                # What is only in memory would be lost with the uploader.
                linger = bool(self._offered or (linger and self._spooled))
            self._uploader.close(linger=linger)
        with self._lock:
            held = self._held.pop_all()
            unsent = Unsent(
                [submission for submission in self._spooled.values() if not submission.local_only],
                [submission for submission, _ in held],
            )
            for offer in self._offered.values():
                in_memory.pop(offer.submission.job_id, None)
            for _, buffer in held:
                if buffer.unpin is not None:
                    buffer.unpin()
            self._offered.clear()
            self._spooled.clear()
            self._arena.close()
        if self._registration is not None:
            with suppress(OSError):
                self._registration.delete()
        return unsent

    def _resume(self) -> None:
        """Tell a new uploader about the snapshots that the dead one had not settled."""
        with self._lock:
            if self._uploader is not None:
                for submission in self._spooled.values():
                    self._uploader.send(messages.Follow(submission))
                for offer in self._offered.values():
                    self._uploader.send(offer)

    def _hear(self, message: messages.Message) -> None:
        """Nothing is logged under the lock: a slow handler would hold up `submit`."""
        match message:
            case messages.Spooled(key):
                with self._lock:
                    if offer := self._offered.get(key):
                        self._spooled[key] = offer.submission
                        self._release(offer.submission)
            case messages.Settled(key, outcome):
                offer = self._offered.get(key)
                if submission := offer.submission if offer else self._spooled.get(key):
                    self._settle(submission, outcome)
            case messages.Ended(status):
                self.ended.append(status)
            case messages.Moved(at, sent_bytes):
                self._last_moved, self._sent_bytes = at, sent_bytes
            case messages.Trouble(text):
                self._note_trouble(message if text else None)
            case messages.Notice(text, is_error):
                log.log(logging.ERROR if is_error else logging.WARNING, "Offramp: %s", text)

    def _settle(self, submission: Submission, outcome: Outcome | None) -> None:
        if outcome is not None:
            error = JobError(outcome.code, outcome.message)
            self.ended.append(submission.status(outcome.state, error))
        if outcome is not None and outcome.code not in _QUIET_SKIPS:
            level = logging.ERROR if outcome.state is JobState.FAILED else logging.WARNING
            text = f"{submission.label} is {outcome.state}. {outcome.message}"
            log.log(level, "Offramp: %s", text)
        with self._lock:
            self._release(submission, outcome)
            self._spooled.pop(submission.key, None)
            self._sent_bytes = 0

    def _release(self, submission: Submission, outcome: Outcome | None = None) -> None:
        if outcome is None:
            in_memory.pop(submission.job_id, None)
        else:
            in_memory[submission.job_id] = Record(submission, Phase.ENDED, {}, outcome)
        if buffer := self._held.pop(submission.key):
            self._arena.give_back(buffer)
        self._last_arrival = time.monotonic()
        self._offered.pop(submission.key, None)

    def _note_trouble(self, trouble: messages.Trouble | None) -> None:
        before = self._trouble
        if trouble is None:
            log.info("Offramp: the server at %s has caught up.", self._setup.address)
        elif (
            not before or trouble.hopeless > before.hopeless or trouble.in_memory > before.in_memory
        ):
            log.warning(
                "Offramp: %s Training goes on, and snapshots wait in %s until they can be sent.",
                trouble.text,
                "memory" if trouble.in_memory else self._setup.spool_dir,
            )
        self._trouble = trouble
