"""The export's `weights.safetensors`, as the external data of a graph."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

import numpy as np

from offramp.snapshot.format.tensorfile import read_header
from offramp.snapshot.format.tensors import map_file

_GLANCE, _BLOCK = 64, 2**20


class StoredWeights:
    """Finds a tensor by its bytes. A name would not show that the model has changed it since."""

    def __init__(self, path: Path) -> None:
        self._memory = memory = memoryview(map_file(path))
        header = read_header(path.name, len(memory), lambda at, size: memory[at : at + size])
        self._positions: dict[tuple[int, bytes], list[int]] = defaultdict(list)
        for key, entry in header.entries.items():
            at = header.position(key)
            self._positions[_glance(memory[at : at + entry.size])].append(at)

    def position(self, data: memoryview) -> int | None:
        candidates = self._positions.get(_glance(data), ())
        return next((at for at in candidates if _begins_with(self._memory[at:], data)), None)


def _glance(data: memoryview) -> tuple[int, bytes]:
    return len(data), bytes(data[:: max(1, len(data) // _GLANCE)])


def _begins_with(memory: memoryview, data: memoryview) -> bool:
    ours, theirs = (np.frombuffer(each, np.uint8, len(data)) for each in (memory, data))
    blocks = (slice(at, at + _BLOCK) for at in range(0, len(data), _BLOCK))
    return all(np.array_equal(ours[block], theirs[block]) for block in blocks)
