"""The memory that a trainer shares with its uploader.

It is one sparse memfd, which Docker's small /dev/shm does not limit, and which the kernel frees
when both processes are gone. A buffer is a stretch of it, reused because fresh pages cost many
times more than the copy into them.

A buffer begins with a stamp that the trainer changes before it writes. So the trainer can take any
buffer back without asking: an uploader that still finds the old stamp after reading has read a
whole snapshot, and one that does not discards what it read.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

_HEADER = mmap.ALLOCATIONGRANULARITY
_STAMP_BYTES = 8
_SPARE_BUFFERS = 2
_MFD_CLOEXEC = 1
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}


def memory_file(name: str) -> int:
    """A new memfd's descriptor, also on Pythons built without `os.memfd_create` (conda-forge's)."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    libc = ctypes.CDLL(None, use_errno=True)
    if hasattr(libc, "memfd_create"):
        descriptor: int = libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    else:  # Before glibc 2.27.
        descriptor = libc.syscall(_MEMFD_CREATE[os.uname().machine], name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


@dataclass(eq=False)
class Buffer:
    mapping: mmap.mmap
    offset: int
    capacity: int
    stamp: int = 0
    resident: int = 0
    """How much of it has ever been written, and so takes memory."""
    unpin: Callable[[], None] | None = None
    """Set while the memory is page-locked."""

    def disown(self) -> None:
        """Tell any reader that the snapshot which it held is about to be overwritten."""
        self.stamp += 1
        stamp = self.stamp.to_bytes(_STAMP_BYTES, "little")
        self.mapping[self.offset : self.offset + _STAMP_BYTES] = stamp

    def take(self, size: int) -> memoryview:
        """The memory for a snapshot."""
        self.resident = max(self.resident, size)
        return self.memory[:size]

    @property
    def memory(self) -> memoryview:
        start = self.offset + _HEADER
        return memoryview(self.mapping)[start : start + self.capacity]


class Arena:
    """The trainer's side."""

    def __init__(self) -> None:
        self.descriptor = memory_file("offramp")
        os.ftruncate(self.descriptor, _HEADER)  # An offer with no snapshot still has a stamp.
        self._mapping: mmap.mmap | None = None
        self._end = 0
        self._spare: list[Buffer] = []

    def reuse(self, size: int) -> Buffer | None:
        """A spare buffer that is large enough. If there is none, the smaller ones are freed."""
        fitting = [buffer for buffer in self._spare if buffer.capacity >= size]
        if not fitting:
            self.free_spares()
            return None
        buffer = min(reversed(fitting), key=lambda buffer: buffer.capacity)
        self._spare.remove(buffer)
        return buffer

    def allocate(self, size: int) -> Buffer:
        # Room to grow costs nothing until it is used, and the next example may well be longer.
        capacity = (size + size // 16 + 2**20) // _HEADER * _HEADER
        offset, self._end = self._end, self._end + _HEADER + capacity
        if self._mapping is None or len(self._mapping) < self._end:
            # Each mapping holds a descriptor, so there are few, and older buffers keep theirs.
            length = max(4 * self._end, 2**30)
            os.ftruncate(self.descriptor, length)
            self._mapping = mmap.mmap(self.descriptor, length)
        return Buffer(self._mapping, offset, capacity)

    def give_back(self, buffer: Buffer) -> None:
        self._spare.append(buffer)
        if len(self._spare) > _SPARE_BUFFERS:
            self.free(self._spare.pop(0))

    def free(self, buffer: Buffer) -> None:
        if buffer.unpin is not None:
            buffer.unpin()
        with suppress(OSError):  # Some sandboxed kernels cannot. It then goes with the file.
            buffer.mapping.madvise(mmap.MADV_REMOVE, buffer.offset, _HEADER + buffer.capacity)

    def free_spares(self) -> None:
        while self._spare:
            self.free(self._spare.pop())

    def close(self) -> None:
        """The buffers in use stay as they are, for an uploader that has yet to read them."""
        self.free_spares()
        self._mapping = None
        os.close(self.descriptor)


class BufferReader:
    """The uploader's side: one look at one buffer."""

    def __init__(self, descriptor: int, offset: int, stamp: int, size: int) -> None:
        self._stamp = stamp.to_bytes(_STAMP_BYTES, "little")
        self._mapping = mmap.mmap(descriptor, _HEADER + size, prot=mmap.PROT_READ, offset=offset)
        self.memory = memoryview(self._mapping)[_HEADER:]

    def read(self, start: int, size: int) -> memoryview:
        return self.memory[start : start + size]

    @property
    def is_intact(self) -> bool:
        return self._mapping[:_STAMP_BYTES] == self._stamp
