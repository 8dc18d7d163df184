"""The environments on a worker's disk, within a budget. Workers may share the folder.

Whoever uses one holds a shared lock on it, and only one that nobody holds is removed.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from offramp_service.base.scratch import Scratch, locked, remove_tree
from offramp_service.worker.packages.install import Unavailable

_SIZE = "bytes"


class Cache:
    def __init__(self, folder: Path, scratch: Scratch, budget: int) -> None:
        self._folder = folder
        self._scratch = scratch
        self._budget = budget
        folder.mkdir(mode=0o700, exist_ok=True)

    @contextmanager
    def using(self, key: str, build: Callable[[Path], None]) -> Iterator[Path]:
        """The environment with this key, which `build` first fills if it is not there."""
        path = self._folder / key
        with ExitStack() as held:
            while not self._hold(path, held):
                self._add(path, build, held)
            (path / _SIZE).touch()
            yield path

    def trim(self) -> bool:
        """Remove those that were used least lately. False if the others still pass the budget."""
        with locked(self._folder, wait=True):
            notes = sorted(self._folder.glob(f"*/{_SIZE}"), key=lambda note: note.stat().st_mtime)
            sizes = {note.parent: int(note.read_text()) for note in notes}
            removed = []
            for path in list(sizes):
                if sum(sizes.values()) > self._budget:
                    with suppress(BlockingIOError), locked(path):
                        removed.append(path.rename(self._scratch.new_path()))
                        del sizes[path]
        for path in removed:
            remove_tree(path)
        return sum(sizes.values()) <= self._budget

    def _hold(self, path: Path, held: ExitStack) -> bool:
        with locked(self._folder, wait=True):
            if path.exists():
                held.enter_context(locked(path, shared=True))
            return path.exists()

    def _add(self, path: Path, build: Callable[[Path], None], held: ExitStack) -> None:
        draft = self._scratch.new_path()
        draft.mkdir()
        try:
            build(draft)
            size = sum(file.lstat().st_size for file in draft.rglob("*"))
            if size > self._budget:
                raise Unavailable(
                    f"it takes {size:,} bytes, and --environments-bytes is {self._budget:,}"
                )
            (draft / _SIZE).write_text(str(size))
            os.sync()  # Or a crash of the machine could leave one that only looks whole.
            with locked(self._folder, wait=True):
                if not path.exists():  # Else another worker was quicker.
                    held.enter_context(locked(draft.rename(path), shared=True))
        finally:
            remove_tree(draft)
