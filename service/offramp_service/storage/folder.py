"""Storage in a folder."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from offramp_service.base.errors import BadSetting, disk_errors
from offramp_service.base.settings import spell
from offramp_service.storage.base import BLOCK_BYTES, Entry, Storage
from offramp_service.storage.layout import RUNS

_WHAT = "its storage folder"
_FICLONE = 0x40049409
_CANNOT_LINK = (errno.EXDEV, errno.EPERM, errno.EOPNOTSUPP, errno.EEXIST, errno.EMLINK)


class FolderStorage(Storage):
    def __init__(self, root: Path) -> None:
        self._root = root

    @property
    def folder(self) -> Path:
        return self._root

    def put(self, key: str, data: bytes) -> None:
        with disk_errors(_WHAT), _replacing(self._make_way(key), self._file_mode(key)) as file:
            file.write(data)

    def put_file(self, key: str, path: Path) -> None:
        with disk_errors(_WHAT):
            target, mode = self._make_way(key), self._file_mode(key)
            try:
                os.link(path, target, follow_symlinks=False)
            except OSError as error:
                if error.errno not in _CANNOT_LINK:
                    raise
                with path.open("rb") as source, _replacing(target, mode) as file:
                    shutil.copyfileobj(source, file, BLOCK_BYTES)
            else:
                target.chmod(mode)
                _sync(target)
                _sync(target.parent)

    def alias(self, source: str, key: str) -> None:
        self.put_file(key, self._root / source)

    def fill(self, key: str, pieces: Iterable[tuple[int, bytes]]) -> None:
        """Write bytes at their positions in an object, which others may be filling too."""
        with disk_errors(_WHAT):
            path = self._make_way(key)
            # With a later fsync instead, an NFS client may write whole pages, over another's bytes.
            flags = os.O_WRONLY | os.O_CREAT | os.O_DSYNC
            with os.fdopen(os.open(path, flags, 0o600), "wb") as file:
                for position, data in pieces:
                    file.seek(position)
                    file.write(data)
            _sync(path.parent)

    def link(self, key: str, path: Path) -> None:
        """Make a new path a name of the object itself, if the file system can."""
        with suppress(OSError):
            os.link(self._root / key, path)

    def clone(self, key: str, path: Path) -> None:
        """Make a new file share the object's blocks until it changes, if the file system can."""
        with suppress(OSError), (self._root / key).open("rb") as source, path.open("xb") as file:
            fcntl.ioctl(file, _FICLONE, source.fileno())

    def delete(self, key: str) -> None:
        self.check()  # On a disk that is not mounted, every object would seem to be gone already.
        path = self._root / key
        with disk_errors(_WHAT):
            if key.endswith("/"):
                with suppress(FileNotFoundError):
                    shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
                _draft(path).unlink(missing_ok=True)

    def location(self, key: str) -> str:
        return f"{self._root}/{key}"

    def _list(self, prefix: str) -> Iterator[Entry]:
        # Whatever is deleted meanwhile is left out. Any other error must not pass for that.
        with disk_errors(_WHAT), suppress(FileNotFoundError), os.scandir(self._root / prefix) as it:
            for item in it:
                if item.is_dir():
                    yield from self._list(f"{prefix}{item.name}/")
                else:
                    with suppress(FileNotFoundError):
                        status = item.stat()
                        yield Entry(prefix + item.name, status.st_size, status.st_mtime)

    def _read(self, key: str, offset: int, block_bytes: int) -> Generator[bytes]:
        with disk_errors(_WHAT), suppress(FileNotFoundError):
            with (self._root / key).open("rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                file.seek(offset)
                while block := file.read(max(0, min(block_bytes, size - file.tell()))):
                    yield block
            return
        raise FileNotFoundError(key)

    def _create(self) -> None:
        try:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise BadSetting(f"{spell('storage_url')}: {error}") from None

    def _make_way(self, key: str) -> Path:
        """Make the key's folders, but never the root: without that, its disk is missing."""
        *folders, name = key.split("/")
        parent = self._root
        for folder in folders:
            parent /= folder
            with suppress(FileExistsError):
                parent.mkdir(mode=0o700)
                parent.chmod(self._folder_mode(key))
                _sync(parent.parent)
        return parent / name

    def _folder_mode(self, key: str) -> int:
        """Whoever may read the root may read exports. All else is private."""
        shared = stat.S_ISGID | 0o055 if key.startswith(f"{RUNS}/") else 0
        return 0o700 | self._root.stat().st_mode & shared

    def _file_mode(self, key: str) -> int:
        return self._folder_mode(key) & 0o644


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")


@contextmanager
def _replacing(path: Path, mode: int) -> Iterator[BinaryIO]:
    """Write a file beside `path` and move it there.

    The draft has a fixed name, so that one left by a crash goes with the next write or deletion.
    Writers take turns at it.
    """
    draft = _draft(path)
    while True:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not _is_at(file, draft):
                continue  # The writer before us moved it.
            try:
                file.truncate()
                yield file
                file.flush()
                os.fchmod(file.fileno(), mode)
                os.fsync(file.fileno())
                draft.replace(path)
            except BaseException:
                draft.unlink(missing_ok=True)
                raise
        _sync(path.parent)
        return


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
