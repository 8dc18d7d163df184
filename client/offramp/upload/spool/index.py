"""A copy in memory of a spool's records, so that no step of an uploader has to read them all."""

from __future__ import annotations

import itertools
import threading
from collections import Counter, defaultdict, deque
from contextlib import suppress

from offramp.upload.eviction import Expendable, SortedKeys
from offramp.upload.spool.folder import Spool
from offramp.upload.spool.record import Phase, Record
from offramp.upload.submission import Submission

ENTRIES_PER_REFRESH = 32

_Kind = tuple[str, int, bool]


class Index:
    """What one process knows of a spool that others change too. Threads may share it.

    Call `reread` after changing an entry. Other processes leave no word of their changes, so
    `refresh` goes round the folder, a few entries at a time. The index may therefore be behind:
    use it to choose an entry, and act on the record that the claim returns.
    """

    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        self.stored_bytes: Counter[str] = Counter()
        """By run. Each has its own budget, so that none can take another's room."""
        self._lock = threading.RLock()
        self._records: dict[str, Record] = {}
        self._unvisited: deque[str] = deque()
        self._changed: set[str] = set()
        self._expendable: dict[str, Expendable] = defaultdict(Expendable)
        self._stored: dict[_Kind, SortedKeys] = defaultdict(SortedKeys)
        self._kept: dict[_Kind, SortedKeys] = defaultdict(SortedKeys)

    def get(self, key: str) -> Record | None:
        return self._records.get(key)

    def reread(self, key: str) -> None:
        with self._lock:  # Held while reading, or an older reading could replace a newer one.
            self._put(key, self.spool.read(key))
            self._changed.add(key)

    def refresh(self, count: int = ENTRIES_PER_REFRESH) -> None:
        """Visit the next entries, and clear away those that killed processes left unfinished.

        Each round begins with a listing, which finds every entry that came or went.
        """
        with self._lock:
            if not self._unvisited:
                with suppress(OSError):
                    self.spool.sweep_trainers()
                listed = set(self.spool.keys())
                self._unvisited.extend(listed & self._records.keys())
                for key in listed ^ self._records.keys():
                    self._visit(key)
            for _ in range(min(count, len(self._unvisited))):
                self._visit(self._unvisited.popleft())

    def take_changes(self) -> set[str]:
        """The keys that were reread, or found changed, since the last call."""
        with self._lock:
            changed, self._changed = self._changed, set()
            return changed

    def first_expendable(self, incoming: Submission, but: set[str]) -> Submission | None:
        """The snapshot that should go first once `incoming` is there too, passing over `but`."""
        with self._lock:
            self._put(incoming.key, None)  # An earlier try may have left it here.
            key = self._expendable[incoming.run].first(incoming, but)
            return None if key is None else self._records[key].submission

    def best_and_newest(self) -> list[str]:
        with self._lock:
            return [key for run in self._expendable.values() for key in run.protected()]

    def past_keep_local(self, newest: Submission) -> list[Submission]:
        """The kept snapshots of its kind that are not among the last `keep_local`."""
        with self._lock:
            stored, kept = (each[_kind(newest)] for each in (self._stored, self._kept))
            if not 0 < newest.keep_local < len(stored):
                return []
            first_ns = self._records[stored[-newest.keep_local]].submission.taken_ns
            submissions = (self._records[key].submission for key in kept)
            return list(itertools.takewhile(lambda s: s.taken_ns < first_ns, submissions))

    def _visit(self, key: str) -> None:
        try:
            record = self.spool.inspect(key)
        except OSError:
            record = self.spool.read(key)
        self._put(key, record)

    def _put(self, key: str, record: Record | None) -> None:
        if record is not None and record.submission.key != key:
            record = None  # A copy that someone made of an entry's folder could never be claimed.
        before = self._records.get(key)
        if _state(before) == _state(record):
            return
        self._changed.add(key)
        if record is None:
            del self._records[key]
        else:
            self._records[key] = record
        if before is not None and before.chunks:
            submission = before.submission
            self.stored_bytes[submission.run] -= submission.size
            self._expendable[submission.run].remove(submission)
            self._stored[_kind(submission)].discard(key)
            self._kept[_kind(submission)].discard(key)
        if record is not None and record.chunks:
            submission = record.submission
            self.stored_bytes[submission.run] += submission.size
            self._expendable[submission.run].add(submission, is_spare_copy=record.is_spare_copy)
            self._stored[_kind(submission)].put(key, submission.taken_ns)
            if record.phase is Phase.KEPT:
                self._kept[_kind(submission)].put(key, submission.taken_ns)


def _kind(submission: Submission) -> _Kind:
    """Among which others `keep_local` counts it."""
    return submission.run, submission.rank, submission.diverged


def _state(record: Record | None) -> tuple[object, ...] | None:
    """Records themselves cannot be compared, since a metric may be NaN."""
    if record is None:
        return None
    return (record.phase, bool(record.chunks), record.submission.taken_ns)
