"""A process's own folder for working files, which others remove if the process dies."""

from __future__ import annotations

import fcntl
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from offramp_service.base.errors import disk_errors


@contextmanager
def locked(folder: Path, *, wait: bool = False, shared: bool = False) -> Iterator[None]:
    """Hold a lock that ends with the process. Raises BlockingIOError if another has it."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        fcntl.flock(descriptor, kind | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


class Scratch:
    def __init__(self, parent: Path) -> None:
        self._parent = parent
        self.root = parent / secrets.token_hex(6)
        parent.mkdir(mode=0o700, exist_ok=True)
        self._lock = locked(self.root)
        with locked(parent, wait=True):  # Or a sweep could take the folder before it is locked.
            self.root.mkdir(mode=0o700)
            self._lock.__enter__()

    def new_path(self) -> Path:
        return self.root / secrets.token_hex(8)

    def sweep(self) -> None:
        """Remove the folders of processes that have died."""
        with disk_errors("its data folder"), suppress(BlockingIOError), locked(self._parent):
            for folder in self._parent.iterdir():
                with suppress(OSError), locked(folder):
                    remove_tree(folder)

    def close(self) -> None:
        remove_tree(self.root)
        self._lock.__exit__(None, None, None)


def remove_tree(root: Path) -> None:
    """Remove a folder, also where a job took the permissions from what it wrote."""
    shutil.rmtree(root, ignore_errors=True)
    for parent, folders, _ in os.walk(root):
        for path in (Path(parent, name) for name in folders):
            with suppress(OSError):
                if not path.is_symlink():
                    path.chmod(stat.S_IRWXU)
    shutil.rmtree(root, ignore_errors=True)
