"""How long files take to run, beside each other."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

_SECONDS = 1.0
_GLANCE_SECONDS = 0.02
_RUNS = range(3, 51)


def latencies_ms(workloads: Sequence[Callable[[], object]]) -> list[float]:
    """Medians over runs that alternate, so that a busy machine slows all alike."""
    times: list[list[float]] = [[] for _ in workloads]
    deadline = time.perf_counter() + _SECONDS
    for count in range(_RUNS.stop):
        if count > _RUNS.start and time.perf_counter() > deadline:
            break
        for run, seen in zip(workloads, times, strict=True):
            start = time.perf_counter()
            run()
            seen.append(time.perf_counter() - start)
    return [1000 * statistics.median(seen[1:]) for seen in times]


def glance_ms(workload: Callable[[], object]) -> float:
    """For a file that has run before. A slow one runs once, so that every job can afford it."""
    times: list[float] = []
    while sum(times) < _GLANCE_SECONDS and len(times) < _RUNS.start:
        start = time.perf_counter()
        workload()
        times.append(time.perf_counter() - start)
    return 1000 * min(times)
