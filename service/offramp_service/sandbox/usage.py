"""Measures what a job uses. Without /proc, only its files can be measured."""

from __future__ import annotations

import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

MAX_FILES = 10_000

_PROC = Path("/proc")
_FIELD = re.compile(rb"^(\w+):\s+(\d+)", re.MULTILINE)


def descendants(ancestor: int) -> list[int]:
    children = defaultdict(list)
    for process in _PROC.glob("[0-9]*"):
        with suppress(OSError, IndexError):
            parent = int((process / "stat").read_bytes().rpartition(b")")[2].split()[1])
            children[parent].append(int(process.name))
    found = children.pop(ancestor, [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def threads(pids: Iterable[int]) -> int:
    return sum(_fields(_PROC / f"{pid}/status").get(b"Threads", 0) for pid in pids)


def memory(pids: Iterable[int]) -> int:
    """Counts a page once for each process that shares it."""
    return _total(pids, "status", b"RssAnon", b"RssShmem", b"VmSwap", b"VmPTE")


def exceeds_memory(pids: list[int], limit: int) -> bool:
    if memory(pids) <= limit:
        return False
    if len(pids) == 1:
        return True
    # This counts each page once, but is slow, and older kernels do not have it.
    exact = _total(pids, "smaps_rollup", b"Pss_Anon", b"Pss_Shmem", b"SwapPss")
    return exact > limit or exact == 0


def exceeds_disk(folder: Path, pids: Iterable[int], limit: int) -> bool:
    total = 0
    try:
        for count, file in enumerate(_files(folder, pids), 1):
            total += file.st_size
            if total > limit or count > MAX_FILES:
                return True
    except OSError:
        # A folder too deep or too private to measure could hide anything.
        return True
    return False


def _files(folder: Path, pids: Iterable[int]) -> Iterator[os.stat_result]:
    folders = [str(folder)]
    while folders:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                with suppress(FileNotFoundError):
                    yield entry.stat(follow_symlinks=False)
    deleted_but_open = {}
    for pid in pids:
        with suppress(OSError):
            for descriptor in (_PROC / f"{pid}/fd").iterdir():
                with suppress(OSError):
                    file = descriptor.stat()
                    if stat.S_ISREG(file.st_mode) and file.st_nlink == 0:
                        deleted_but_open[file.st_ino] = file
    yield from deleted_but_open.values()


def _total(pids: Iterable[int], file: str, *names: bytes) -> int:
    processes = [_memory(pid, file) for pid in pids]
    return 1024 * sum(fields.get(name, 0) for fields in processes for name in names)


def _memory(pid: int, file: str) -> dict[bytes, int]:
    # A process whose first thread has exited shows its memory under the other threads only.
    with suppress(OSError):
        for thread in (_PROC / f"{pid}/task").iterdir():
            fields = _fields(thread / file)
            if b"VmRSS" in fields or b"Rss" in fields:
                return fields
    return {}


def _fields(file: Path) -> dict[bytes, int]:
    try:
        return {name: int(value) for name, value in _FIELD.findall(file.read_bytes())}
    except OSError:
        return {}
