"""A snapshot that is read from its tensors and never copied whole, for a caller who waits."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch

from offramp.snapshot import take
from offramp.snapshot.capture import Capturer
from offramp.snapshot.format.assemble import Assembly
from offramp.snapshot.format.description import Description, Lineage
from offramp.snapshot.weights.collecting import Weights
from offramp.snapshot.weights.inventory import Inventory


class InPlace:
    """The tensors must not change while it is in use."""

    def __init__(
        self,
        request: take.Request,
        inventory: Inventory | None,
        weights: Weights,
        lineage: Lineage | None = None,
    ) -> None:
        files = take.WeightFiles(weights)
        plan = take.plan(request, inventory, files, Capturer(), lambda _: lineage)
        self.extents = plan.extents
        self._pieces: dict[int, bytes | torch.Tensor] = {
            plan.extents[name].start: blob for name, blob in plan.blobs.items() if blob
        }
        for name, file in plan.tensor_files.items():
            self._pieces[start := plan.extents[name].start] = file.header.encoded
            filled = ((key, each) for key, each in file.tensors.items() if each.numel())
            self._pieces |= {start + file.header.position(key): each for key, each in filled}
        self._starts = sorted(self._pieces)
        self._bytes_at = lru_cache(2)(lambda start: _bytes(self._pieces[start]))

    def read(self, offset: int, size: int) -> bytes:
        """A stretch of one file, counted as if all lay end to end."""
        end, views = offset + size, []
        while offset < end:
            start = self._starts[bisect_right(self._starts, offset) - 1]
            views.append(self._bytes_at(start)[offset - start : end - start])
            assert views[-1]
            offset += len(views[-1])
        return b"".join(views)

    def save(self, folder: Path) -> Description:
        """Write it as a worker would find it there, with no server between."""
        files = {name: _File(self, each.start, each.size) for name, each in self.extents.items()}
        return Assembly([files]).write(folder)


@dataclass(frozen=True)
class _File:
    snapshot: InPlace
    start: int
    size: int

    def read(self, offset: int, length: int) -> bytes:
        return self.snapshot.read(self.start + offset, length)


def _bytes(piece: bytes | torch.Tensor) -> memoryview:
    if isinstance(piece, bytes):
        return memoryview(piece)
    flat = piece.detach().resolve_conj().resolve_neg().cpu().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data
