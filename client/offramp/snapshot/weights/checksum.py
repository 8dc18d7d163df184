"""Checksums of a model's weights, which tell whether recorded outputs belong to a snapshot.

Version counters would not do, since a write through `.data` moves none. The sums are of integers,
so every device gets the same, and they stay on the device, so taking them waits for nothing.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from offramp.snapshot.weights.collecting import is_dense
from offramp.snapshot.weights.inventory import Inventory
from offramp.snapshot.weights.repacked import as_sent
from offramp.snapshot.weights.sharding import Shard

_WIDTH = 1021  # A prime, so that moving a row or a column of any usual size changes the sum.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_MIXER = 0x2545F4914F6CDD1D


@dataclass(frozen=True, eq=False)
class Checksums:
    keys: tuple[str, ...]
    sums: tuple[Tensor, ...]
    """For each run of keys whose tensors are on one device, their sums."""

    @staticmethod
    def of(inventory: Inventory) -> Checksums:
        """Of the tensors that this rank holds. It reads each of them once."""
        return Checksums.of_tensors(local_tensors(inventory))

    @staticmethod
    def of_tensors(tensors: Mapping[str, Tensor]) -> Checksums:
        by_device: dict[torch.device, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            by_device.setdefault(tensor.device, {})[key] = _checksum(tensor)
        keys = tuple(key for sums in by_device.values() for key in sums)
        return Checksums(keys, tuple(torch.stack([*sums.values()]) for sums in by_device.values()))

    def values(self) -> dict[str, int]:
        """By key. This waits for the devices."""
        numbers = (number for sums in self.sums for number in sums.tolist())
        return dict(zip(self.keys, numbers, strict=True))

    def table(self) -> Tensor:
        """For a snapshot: a row for each tensor, with a hash of its key and its sum."""
        return torch.tensor([*_hashed(self.values())], dtype=torch.int64).view(-1, 2)

    def agree_with(self, table: Tensor) -> bool:
        """The table may have more rows: modules that only training uses are not rebuilt."""
        return set(_hashed(self.values())) <= set(map(tuple, table.tolist()))


def local_tensors(inventory: Inventory) -> dict[str, Tensor]:
    state = {**inventory.state, **inventory.earlier}
    local = {key: value.data if isinstance(value, Shard) else value for key, value in state.items()}
    return {key: as_sent(value).detach() for key, value in local.items() if is_dense(value)}


def _hashed(sums: Mapping[str, int]) -> Iterable[tuple[int, int]]:
    return ((zlib.crc32(key.encode()), number) for key, number in sums.items())


def _checksum(tensor: Tensor) -> Tensor:
    """Fold the bits into rows and add those, then weigh each column by a number of its own."""
    dtype = _INTEGERS.get(tensor.element_size(), torch.int64)
    bits = tensor.resolve_conj().contiguous().view(-1).view(dtype)
    whole = len(bits) - len(bits) % _WIDTH
    of_columns, of_rest = _multipliers(bits.device)
    total: Tensor = (bits[whole:] * of_rest[: len(bits) - whole]).sum()
    if whole:
        total = total + (bits[:whole].view(-1, _WIDTH).sum(0, dtype=dtype) * of_columns).sum()
    return total


@functools.cache
def _multipliers(device: torch.device) -> Tensor:
    mixed = torch.arange(1, 2 * _WIDTH + 1, device=device) * _MIXER
    return ((mixed ^ (mixed >> 29)) * _MIXER | 1).view(2, _WIDTH)
