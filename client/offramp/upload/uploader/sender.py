"""In the uploader: sends what waits in the spool, oldest first, for as long as it takes."""

from __future__ import annotations

import threading
import time
from contextlib import suppress

from offramp.errors import AuthenticationError, JobNotFound, ServerUnavailable
from offramp.remote.connection import Connection
from offramp.upload import delivery, messages
from offramp.upload.spool import Spool
from offramp.upload.spool.record import Outcome, Phase, Record
from offramp.upload.submission import Submission
from offramp.upload.uploader.watcher import Watcher
from offramp.v1 import export_pb2 as pb

_RETRY_SECONDS = 1.0
_IDLE_SECONDS = 5.0
_SLOW_SECONDS = 10.0
_TRANSIENT = (ServerUnavailable, AuthenticationError, JobNotFound, OSError)


class Sender:
    def __init__(
        self, connection: Connection, spool: Spool, watcher: Watcher, link: messages.Link
    ) -> None:
        self._connection = connection
        self._spool = spool
        self._watcher = watcher
        self._link = link
        self._wake = threading.Event()
        self._followed: dict[str, Submission] = {}
        self._synced: set[str] = set()
        self._trouble: messages.Trouble | None = None
        self._sending_since: float | None = None
        self._answering = False
        self._announced = 0.0
        self.last_progress = time.monotonic()

    def follow(self, submission: Submission, outcome: Outcome | None = None) -> None:
        """Tell the trainer when this snapshot of the spool's is settled, by whichever process."""
        if outcome is not None and submission.part is None:
            self.settle(submission, outcome)
            return
        self._followed[submission.key] = submission
        self._wake.set()

    def settle(self, submission: Submission, outcome: Outcome | None) -> None:
        if outcome is None and not (submission.dry_run or submission.local_only):
            self._watcher.watch(submission)
        self._link.send(messages.Settled(submission.key, outcome))

    def waiting(self) -> list[Record]:
        return [
            record
            for record in self._spool.records()
            if record.phase is Phase.WAITING
            and self._connection.address.is_same(record.submission.address)
        ]

    def run(self) -> None:
        with suppress(OSError):
            self._spool.sweep()
            self._spool.forget_old_records()
        while True:
            self._wake.clear()
            failed = False
            try:
                sent = self._send_oldest()
            except _TRANSIENT as error:
                sent, failed, self._answering = False, True, False
                self._report(error)
            self._settle_followed()
            if failed:
                self._sync_waiting()
            elif not sent and not self.waiting() and self._trouble is not None:
                self._trouble = None
                self._link.send(messages.Trouble(""))
            if not sent:
                others_are_sending = self._followed and not failed
                self._wake.wait(
                    _RETRY_SECONDS if failed else 0.05 if others_are_sending else _IDLE_SECONDS
                )

    def send_now(self, record: Record, read: delivery.Reader) -> bool:
        """Send a snapshot that is not in the spool. After a failure, pauses and returns False."""
        try:
            delivery.deliver(self._connection, record, read, self._moved)
        except _TRANSIENT as error:
            self._report(error)
            time.sleep(_RETRY_SECONDS)
            return False
        return True

    def check_pace(self) -> None:
        since = self._sending_since
        if since is not None and time.monotonic() - max(since, self.last_progress) > _SLOW_SECONDS:
            self._report(f"The server at {self._connection.address} is slow to answer.")

    def _send_oldest(self) -> bool:
        denied = None
        for record in self.waiting():
            self._ping()
            entry = self._spool.claim(record.submission)
            if entry is None:
                if time.time() - self._spool.last_touched(record.submission) < 1:
                    self._moved(1)
                continue
            with entry:
                if entry.record.phase is not Phase.WAITING:
                    continue
                self._sending_since = time.monotonic()
                try:
                    delivery.send_entry(self._connection, self._spool, entry, self._moved)
                except AuthenticationError as error:
                    # Another trainer's snapshot may need a role that our own do not.
                    if record.submission.key in self._followed:
                        raise
                    denied = error
                    continue
                finally:
                    self._sending_since = None
            self._moved(1)
            return True
        if denied is not None:
            raise denied
        return False

    def _ping(self) -> None:
        """Check that the server answers before claiming an entry, which then cannot be evicted."""
        if not self._answering:
            self._sending_since = time.monotonic()
            try:
                self._connection.call("GetServerInfo", pb.GetServerInfoRequest())
            finally:
                self._sending_since = None
            self._answering = True

    def _settle_followed(self) -> None:
        for submission in list(self._followed.values()):
            record = self._spool.get(submission)
            if record is None or record.phase is not Phase.WAITING:
                del self._followed[submission.key]
                self.settle(submission, record.outcome if record else None)

    def _sync_waiting(self) -> None:
        for record in self.waiting():
            with suppress(OSError):
                if record.submission.key not in self._synced and (
                    entry := self._spool.claim(record.submission)
                ):
                    entry.release()  # A claim would shield it from the budget while this runs.
                    entry.sync()
                    self._synced.add(record.submission.key)

    def _moved(self, count: int) -> None:
        if count:
            self.last_progress = time.monotonic()
            if self.last_progress - self._announced > 0.5:
                self._announced = self.last_progress
                self._link.send(messages.Moved())

    def _report(self, problem: Exception | str) -> None:
        trouble = messages.Trouble(str(problem), isinstance(problem, AuthenticationError))
        if self._trouble is None or self._trouble.hopeless != trouble.hopeless:
            self._trouble = trouble
            self._link.send(trouble)
