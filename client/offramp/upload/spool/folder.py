"""The folder on the node's disk where snapshots wait. Any number of processes may share one.

    v1/live/JOB.RANK/record   a `Record`, replaced atomically
                     data     the snapshot's files, end to end
                     lock     whoever holds its flock may change the entry
    v1/ended/JOB.RANK         the last record of a snapshot that was given up
    v1/trainers/ID            locked by a trainer for as long as it has buffers

A lock dies with its process, so a kill at any moment leaves entries that another can take over.
"""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import msgspec

from offramp.remote.status import JobState
from offramp.upload.spool.locks import Lock
from offramp.upload.spool.record import Outcome, Phase, Record
from offramp.upload.submission import Submission

_FORMAT = "v1"
_ENDED_SECONDS = 7 * 24 * 3600
_WRITE_BYTES = 2**20


class Entry:
    """A snapshot in the spool that this process has claimed."""

    def __init__(self, folder: Path, ended: Path, lock: Lock, record: Record) -> None:
        self._folder = folder
        self._ended = ended
        self._lock = lock
        self.record = record

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    @property
    def data(self) -> Path:
        return self._folder / "data"

    def release(self) -> None:
        self._lock.release()

    def update(self, **changes: Any) -> None:
        record = msgspec.structs.replace(self.record, **changes)
        _write(self._folder / "record", record)
        self.record = record

    def write_data(self, memory: memoryview, progress: Callable[[], None] = lambda: None) -> None:
        try:
            with open(self.data, "wb", opener=_private) as file:
                for start in range(0, len(memory), _WRITE_BYTES):
                    file.write(memory[start : start + _WRITE_BYTES])
                    progress()
        except OSError:
            self.data.unlink(missing_ok=True)
            raise

    def sync(self) -> None:
        _sync(self._folder)

    def touch(self) -> None:
        """Let other processes see that the upload is moving."""
        os.utime(self._folder)

    def give_up(self, outcome: Outcome) -> None:
        """Drop the data. The other ranks of a sharded job wait for it, so the server is told."""
        if self.record.submission.part and self.record.is_unsent:
            self.update(phase=Phase.WAITING, chunks={}, outcome=outcome)
            self.data.unlink(missing_ok=True)
        else:
            self.end(outcome)

    def end(self, outcome: Outcome) -> None:
        self.record = Record(self.record.submission, Phase.ENDED, {}, outcome)
        with suppress(OSError):  # On a full disk, freeing the data matters more.
            _write(self._ended / self._folder.name, self.record)
        self.remove()

    def remove(self) -> None:
        (self._folder / "record").unlink(missing_ok=True)
        _clear(self._folder, self._lock)


class Spool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._live = folder / _FORMAT / "live"
        self._ended = folder / _FORMAT / "ended"
        self._trainers = folder / _FORMAT / "trainers"

    def records(self) -> list[Record]:
        """Those that have not ended, oldest first."""
        found = filter(None, map(self.read, self.keys()))
        return sorted(found, key=lambda record: record.submission.taken_ns)

    def keys(self) -> list[str]:
        """Of the entries that have not ended, in any order. Some may have no record yet."""
        return _names(self._live)

    def read(self, key: str) -> Record | None:
        """The record of an entry that has not ended."""
        return _read(self._live / key / "record")

    def find(self, job_id: str) -> list[Record]:
        """The records of the job's parts on this node."""
        paths = [entry / "record" for entry in _children(self._live, f"{job_id}.")]
        live = list(filter(None, map(_read, paths)))
        return live or list(filter(None, map(_read, _children(self._ended, f"{job_id}."))))

    def get(self, submission: Submission) -> Record | None:
        return self.read(submission.key) or _read(self._ended / submission.key)

    def data(self, submission: Submission) -> Path:
        """Once opened it stays readable, whatever becomes of the entry."""
        return self._live / submission.key / "data"

    def last_touched(self, submission: Submission) -> float:
        return _modified(self._live / submission.key)

    def sync(self, key: str) -> None:
        """Make an entry survive a power cut. One that the server takes at once never pays this."""
        _sync(self._live / key)

    def register(self) -> Lock:
        """The lock names a trainer. While it is held, snapshots can still come from its buffers."""
        while True:  # A sweep may take the file for a dead trainer's before it is locked.
            self._make(self._trainers)
            if lock := Lock.take(self._trainers / secrets.token_hex(12), create=True):
                return lock

    def admit(self, submission: Submission, trainer: str) -> Entry | None:
        """Make an entry for a snapshot that is on its way. None if it has arrived already."""
        folder = self._live / submission.key
        while True:
            self._make(self._live, self._ended)
            with suppress(FileExistsError):  # `exist_ok` raises if a sweep then removes it.
                folder.mkdir(mode=0o700)
            lock = Lock.take(folder / "lock", create=True)
            earlier = _read(folder / "record")
            arrived = earlier is not None and earlier.phase is not Phase.ARRIVING
            if lock is not None or arrived:
                break
            time.sleep(0.01)  # Someone is looking whether the entry was abandoned.
        if lock is None:
            return None
        entry = Entry(folder, self._ended, lock, Record(submission, trainer=trainer))
        if arrived:
            entry.release()
            return None
        try:
            entry.update()
            (self._ended / submission.key).unlink(missing_ok=True)  # It would outlive the entry.
        except OSError:
            entry.remove()
            raise
        return entry

    def claim(self, submission: Submission) -> Entry | None:
        """None if another process has the entry, or if it is gone."""
        folder = self._live / submission.key
        lock = Lock.take(folder / "lock")
        if lock is None:
            return None
        record = _read(folder / "record")
        if record is None:
            lock.release()
            return None
        return Entry(folder, self._ended, lock, record)

    def is_abandoned(self, record: Record) -> bool:
        """Whether trainer and uploader both died before the snapshot was on disk."""
        if (entry := self._claim_abandoned(record)) is None:
            return False
        entry.release()
        return True

    def sweep(self) -> None:
        """Clear away what killed processes left behind."""
        for key in self.keys():
            self.inspect(key)
        self.sweep_trainers()

    def inspect(self, key: str) -> Record | None:
        """As `read`, but an entry that killed processes left unfinished is cleared away."""
        folder = self._live / key
        if record := self.read(key):
            if entry := self._claim_abandoned(record):
                entry.end(LOST)
                return None
        elif lock := Lock.take(folder / "lock", create=True):
            if (folder / "record").exists():
                lock.release()
            else:
                _clear(folder, lock)
        return record

    def sweep_trainers(self) -> None:
        """Remove the registrations of dead trainers."""
        for path in _children(self._trainers):
            if lock := Lock.take(path, shared=True):
                lock.delete()

    def forget_old_records(self) -> None:
        now = time.time()
        for path in _children(self._ended):
            if now - _modified(path) > _ENDED_SECONDS:
                path.unlink(missing_ok=True)

    def _claim_abandoned(self, record: Record) -> Entry | None:
        def is_orphan(record: Record) -> bool:
            return record.phase is Phase.ARRIVING and not self._is_alive(record.trainer)

        entry = self.claim(record.submission) if is_orphan(record) else None
        if entry is not None and not is_orphan(entry.record):  # It changed before the claim.
            entry.release()
            return None
        return entry

    def _is_alive(self, trainer: str) -> bool:
        if not trainer:
            return False
        if lock := Lock.take(self._trainers / trainer, shared=True):
            lock.release()
            return False
        return (self._trainers / trainer).exists()

    def _make(self, *folders: Path) -> None:
        for path in (self.folder, self.folder / _FORMAT, *folders):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)


LOST = Outcome(
    JobState.FAILED,
    "lost",
    "The trainer and its uploader were both killed before the snapshot reached the disk.",
)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _clear(folder: Path, lock: Lock) -> None:
    """The lock goes last: from then on another process may fill the folder anew."""
    with suppress(OSError):
        for path in _children(folder):
            if path.name != "lock":
                path.unlink(missing_ok=True)
        lock.delete()
        folder.rmdir()
    lock.release()


def _sync(folder: Path) -> None:
    for path in (folder / "data", folder / "record", folder, folder.parent):
        with suppress(FileNotFoundError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208 (Making a Path costs more than listing a name.)
    except OSError:
        return []


def _children(folder: Path, prefix: str = "") -> list[Path]:
    return [folder / name for name in _names(folder) if name.startswith(prefix)]


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return time.time()


def _read(path: Path) -> Record | None:
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=Record)
    except (OSError, msgspec.DecodeError):
        return None


def _write(path: Path, record: Record) -> None:
    draft = path.with_name(f".{path.name}.draft")
    with open(draft, "wb", opener=_private) as file:
        file.write(msgspec.msgpack.encode(record))  # Unlike JSON, it can say NaN.
    draft.replace(path)
