"""In the uploader: sends what waits in the spool, for as long as it takes."""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress

from offramp.errors import AuthenticationError, JobNotFound, ServerTooOld, ServerUnavailable
from offramp.remote.connection import Connection
from offramp.upload import delivery, messages
from offramp.upload.eviction import SortedKeys
from offramp.upload.spool import Entry, budget
from offramp.upload.spool.index import Index
from offramp.upload.spool.record import Outcome, Phase, Record
from offramp.upload.submission import Submission
from offramp.upload.uploader.direct import DirectUpload
from offramp.upload.uploader.overtaking import BACKLOG, Overtaking
from offramp.upload.uploader.progress import Progress
from offramp.upload.uploader.watcher import Watcher
from offramp.v1 import export_pb2 as pb

_RETRY_SECONDS = 1.0
_IDLE_SECONDS = 5.0
_SLOW_SECONDS = 10.0
_TRANSIENT = (ServerUnavailable, AuthenticationError, JobNotFound, OSError)


class Sender:
    def __init__(
        self,
        connection: Connection,
        index: Index,
        watcher: Watcher,
        link: messages.Link,
        progress: Progress,
    ) -> None:
        self._connection = connection
        self._index = index
        self._spool = index.spool
        self._watcher = watcher
        self._link = link
        self._progress = progress
        self._wake = threading.Event()
        self._followed: dict[str, Submission] = {}
        self._waiting = SortedKeys()
        self._direct: deque[DirectUpload] = deque()
        self._cut_off = ""
        self._overtaking = Overtaking()
        self._unsynced: set[str] = set()
        self._denials: Counter[str] = Counter()
        self._trouble: messages.Trouble | None = None
        self._stuck_in_memory = False
        self._asking_since: float | None = None
        self._answering = False
        self._has_looked = threading.Event()

    @property
    def is_idle(self) -> bool:
        """Whether the spool has nothing for this server."""
        return self._has_looked.wait(_RETRY_SECONDS) and not self._followed and not self._waiting

    def follow(self, submission: Submission, outcome: Outcome | None = None) -> None:
        """Tell the trainer when this snapshot of the spool's is settled, by whichever process."""
        if outcome is not None and submission.part is None:
            self.settle(submission, outcome)
        else:
            self._followed[submission.key] = submission
        self._stuck_in_memory = False
        self._index.reread(submission.key)
        self._wake.set()

    def settle(self, submission: Submission, outcome: Outcome | None) -> None:
        if outcome is None and not (submission.dry_run or submission.local_only):
            self._watcher.watch(submission)
        self._link.send(messages.Settled(submission.key, outcome))

    def run(self) -> None:
        with suppress(OSError):
            self._spool.forget_old_records()
        while True:
            self._wake.clear()
            if not self.take_turn():
                time.sleep(_RETRY_SECONDS)
            elif not self._wake.is_set():
                self._wake.wait(0.05 if self._followed else _IDLE_SECONDS)  # Others are sending.

    def take_turn(self) -> bool:
        """Catch up with the spool, and send one snapshot if there is any. False after a failure."""
        self._index.refresh()
        self._catch_up()
        self._has_looked.set()
        while self._direct:
            direct = self._direct.popleft()
            if direct.send(self._connection, self._progress):
                self._cut_off = direct.key
        try:
            if self._send_next():
                self._wake.set()
        except _TRANSIENT as error:
            self._answering = False
            self._report(error)
            self._catch_up()
            while self._unsynced:
                with suppress(OSError):
                    self._spool.sync(self._unsynced.pop())
            return False
        self._catch_up()
        if self._trouble is not None and not (self._waiting or self._stuck_in_memory):
            self._trouble = None
            self._link.send(messages.Trouble(""))
        return True

    def send_at_once(
        self, record: Record, read: delivery.Reader, must_stop: Callable[[], bool]
    ) -> bool:
        """Whether the server took a snapshot from its buffer without making it wait."""
        self._direct.append(direct := DirectUpload(record, read))
        self._wake.set()
        if is_taken := direct.wait(must_stop):
            self._overtaking.note_sent(record.submission)
        return is_taken

    def send_now(self, record: Record, read: delivery.Reader) -> bool:
        """Send a snapshot that the spool cannot take. After a failure, pauses and returns False."""
        try:
            with self._progress.upload() as attempt:
                delivery.deliver(self._connection, record, read, attempt.sent, self._progress.made)
        except _TRANSIENT as error:
            self._stuck_in_memory = True
            self._report(error)
            time.sleep(_RETRY_SECONDS)
            return False
        self._stuck_in_memory = False
        return True

    def check_pace(self) -> None:
        since = self._asking_since
        unanswered = 0.0 if since is None else time.monotonic() - since
        if max(unanswered, self._progress.quiet_seconds) > _SLOW_SECONDS:
            self._report(f"The server at {self._connection.address} is slow to answer.")

    def _catch_up(self) -> None:
        """Bring the queue up to date with the index, and settle what has left it."""
        for key in self._index.take_changes():
            record = self._index.get(key)
            if record and self._is_ours_to_send(record):
                if key not in self._waiting:
                    self._waiting.put(key, 0, record.submission.taken_ns)
                    self._unsynced.add(key)
                continue
            self._waiting.discard(key)
            self._unsynced.discard(key)
            del self._denials[key]
            if submission := self._followed.get(key):
                record = self._spool.get(submission)
                if record is None or record.phase is not Phase.WAITING:
                    self.settle(submission, record.outcome if record else None)
                    del self._followed[key]

    def _is_ours_to_send(self, record: Record) -> bool:
        address = self._connection.address
        return record.phase is Phase.WAITING and address.is_same(record.submission.address)

    def _urgent(self) -> list[str]:
        keys = self._index.best_and_newest() if len(self._waiting) > BACKLOG else ()
        records = (self._index.get(k) for k in keys if k in self._waiting and not self._denials[k])
        return [each.key for each in self._overtaking.among(r.submission for r in records if r)]

    def _send_next(self) -> bool:
        """False if nothing waits that no other process is sending."""
        for key in itertools.chain(self._urgent(), self._waiting):
            if (record := self._index.get(key)) is None:
                continue
            self._ping()
            if entry := self._spool.claim(record.submission):
                self._send(entry)
                return True
            self._index.reread(key)
            if self._index.get(key) is None:
                return True  # Another process has just sent it.
            if time.time() - self._spool.last_touched(record.submission) < 1:
                self._progress.made()
        return False

    def _send(self, entry: Entry) -> None:
        submission, key = entry.record.submission, entry.record.submission.key
        try:
            with entry, self._progress.upload(entry.touch) as attempt:
                if entry.record.phase is Phase.WAITING:
                    delivery.send_entry(
                        self._connection,
                        entry,
                        attempt.sent,
                        self._progress.made,
                        is_resumed=key == self._cut_off,
                    )
                    self._overtaking.note_sent(submission)
        except AuthenticationError:
            if key in self._followed:
                raise
            # Another trainer's snapshot may need a role that our own do not, so it goes last.
            self._denials[key] += 1
            self._waiting.put(key, self._denials[key], submission.taken_ns)
            if self._denials[self._waiting[0]]:
                raise
        self._index.reread(key)
        if entry.record.phase is Phase.KEPT:
            budget.trim_kept(self._index, submission)

    def _ping(self) -> None:
        """Check that the server answers before claiming an entry, which then cannot be evicted."""
        if not self._answering:
            self._asking_since = time.monotonic()
            try:
                self._connection.call("GetServerInfo", pb.GetServerInfoRequest())
            finally:
                self._asking_since = None
            self._answering = True

    def _report(self, problem: Exception | str) -> None:
        hopeless = isinstance(problem, AuthenticationError | ServerTooOld)
        before, now = self._trouble, messages.Trouble(str(problem), hopeless, self._stuck_in_memory)
        if before is None or (before.hopeless, before.in_memory) != (now.hopeless, now.in_memory):
            self._trouble = now
            self._link.send(now)
