"""The digests of the files to publish. That of a large one is taken while the job validates it."""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from contextlib import suppress
from io import FileIO
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from offramp.transport import paths
from offramp_export.workspace import Workspace
from offramp_service.db.model import Digest
from offramp_service.sandbox.output import MAX_ARTIFACTS

LARGE_BYTES = 2**24


class _Stamp(NamedTuple):
    """Every `write` to a file changes it, and no process can set it back."""

    inode: int
    size: int
    changed_ns: int

    @staticmethod
    def of(status: os.stat_result) -> _Stamp:
        return _Stamp(status.st_ino, status.st_size, status.st_ctime_ns)


class _Early(NamedTuple):
    digest: Future[Digest | None]
    flush: Future[None] | None

    def cancel(self) -> None:
        self.digest.cancel()
        if self.flush:
            self.flush.cancel()


class Digests:
    def __init__(self, threads: Executor, *, flush: bool) -> None:
        """With `flush`, for a storage that adopts the files, they also go to the disk early."""
        self._threads = threads
        self._flush = flush
        self._seen: dict[_Stamp, Path] = {}
        self._early: dict[_Stamp, _Early] = {}

    def look_ahead(self, workspace: Workspace) -> None:
        """Begin on the files that are as they were at the last look. The job is still running."""
        before, self._seen = self._seen, dict(_large_files(workspace))
        for stamp in self._early.keys() - self._seen.keys():
            self._early.pop(stamp).cancel()
        for stamp in (self._seen.keys() & before.keys()) - self._early.keys():
            begin, path = self._threads.submit, self._seen[stamp]
            flush = begin(_flush, path) if self._flush else None
            self._early[stamp] = _Early(begin(_digest_if_unchanged, path, stamp), flush)

    def of(self, path: Path) -> Future[Digest]:
        """For a file that nothing writes to any more. Call it before the storage has the file."""
        early = self._early.get(_Stamp.of(path.lstat()))

        def digest() -> Digest:
            if early and early.flush:
                early.flush.result()  # The kernel reports a failed write only once.
            if early and (found := early.digest.result()):
                return found
            with path.open("rb", buffering=0) as file:
                return _digest(file)

        return self._threads.submit(digest)


def _large_files(workspace: Workspace) -> Iterator[tuple[_Stamp, Path]]:
    for path in _candidates(workspace):
        with suppress(OSError):
            status = path.lstat()
            if stat.S_ISREG(status.st_mode) and status.st_size >= LARGE_BYTES:
                yield _Stamp.of(status), path


def _candidates(workspace: Workspace) -> Iterator[Path]:
    """Only Offramp's own files. Another's may be written through a mapping, which stamps miss."""
    yield from (path for path in _children(workspace.output) if paths.is_offramps(path.name))
    if not (generating := workspace.output / "onnx").is_symlink():
        yield from _children(generating)


def _children(folder: Path) -> Iterator[Path]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from (Path(entry.path) for entry in islice(entries, MAX_ARTIFACTS))


def _open(path: Path) -> FileIO:
    """The job may have put a link or a pipe in the file's place by now."""
    return FileIO(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))


def _flush(path: Path) -> None:
    with suppress(FileNotFoundError), _open(path) as file:
        os.fsync(file.fileno())


def _digest_if_unchanged(path: Path, stamp: _Stamp) -> Digest | None:
    with suppress(OSError), _open(path) as file:
        if _Stamp.of(os.fstat(file.fileno())) == stamp:
            return _digest(file)
    return None


def _digest(file: FileIO) -> Digest:
    return Digest(hashlib.file_digest(file, "sha256").hexdigest(), file.tell())
