"""File locks between the processes that share a spool. A lock dies with its process."""

from __future__ import annotations

import fcntl
import os
from pathlib import Path


class Lock:
    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self._descriptor: int | None = descriptor

    @staticmethod
    def take(path: Path, *, create: bool = False, shared: bool = False) -> Lock | None:
        """None if another holds the file or has deleted it. This never waits."""
        try:
            descriptor = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600)
        except FileNotFoundError:
            return None
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return Lock(path, descriptor)
        except (BlockingIOError, FileNotFoundError):
            pass
        except OSError:
            os.close(descriptor)
            raise
        os.close(descriptor)
        return None

    def release(self) -> None:
        """In a forked child, this leaves the parent's hold as it is."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def delete(self) -> None:
        try:
            if self._descriptor is not None:
                self.path.unlink(missing_ok=True)
        finally:
            self.release()
