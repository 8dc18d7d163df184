"""Tunes glibc's allocator for a process through which gigabytes pass in large blocks."""

from __future__ import annotations

import ctypes

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def keep_freed_blocks() -> None:
    """Reuse the memory of one message or chunk for the next.

    By default it goes back to the kernel and is faulted in again, at a fifth of an upload's time.
    Each arena keeps its own, so there are few of those. Never call this in a user's process.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 2)
        mallopt(_M_MMAP_THRESHOLD, 16 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 32 * 2**20)
