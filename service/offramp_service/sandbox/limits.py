"""What one job may use."""

from __future__ import annotations

import math
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def _cgroup_numbers(*names: str) -> list[int]:
    """The numbers in a container's control files. Empty where they set no limit."""
    try:
        numbers = [int(word) for name in names for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def _most_of_the_memory() -> int:
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    container = _cgroup_numbers("memory.max") or _cgroup_numbers("memory/memory.limit_in_bytes")
    return min([machine, *container]) * 3 // 4


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    share = _cgroup_numbers("cpu.max") or _cgroup_numbers(
        "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"
    )
    return min(cores, math.ceil(share[0] / share[1])) if share else cores


@dataclass(frozen=True)
class Limits:
    seconds: float = 3600
    memory_bytes: int = field(default_factory=_most_of_the_memory)
    """Over all of the job's processes. The warm libraries and mapped files do not count."""
    output_bytes: int = 256 * 2**30
    """Over all the files that the job writes, temporary ones included."""
    processes: int = 16
    """How many may exist at once, the job's own included."""
    threads: int = field(default_factory=_usable_cores)
    """How many PyTorch and onnxruntime compute with."""

    @property
    def all_threads(self) -> int:
        """Far more than the pools of every library need, and far fewer than would harm the host."""
        return 256 + 32 * self.threads
