"""Tensors into the bytes of a safetensors file, and out of them again."""

from __future__ import annotations

import functools
import mmap
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from offramp.errors import CaptureError, SnapshotError
from offramp.snapshot.format import tree
from offramp.snapshot.format.tensorfile import DTYPES, Header, Structure, lay_out, read_header

_TORCH_DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, torch_name) for name, (torch_name, _) in DTYPES.items()
}
_DTYPE_NAMES = {dtype: name for name, dtype in _TORCH_DTYPES.items()}

Memory = memoryview | mmap.mmap | bytearray


def header_for(tensors: Mapping[str, torch.Tensor]) -> Header:
    """The very same object, for tensors that are laid out as some recent ones were."""
    dtypes, shapes = (tuple(map(attrgetter(each), tensors.values())) for each in ("dtype", "shape"))
    return _header(tuple(tensors), dtypes, shapes)


@functools.lru_cache(maxsize=16)
def _header(*columns: tuple[Any, ...]) -> Header:
    rows = list(zip(*columns, strict=True))
    for key, dtype, _ in rows:
        if dtype not in _DTYPE_NAMES:
            raise CaptureError(
                f"{key} has the dtype {dtype}, which safetensors cannot hold. Submit the "
                "model before it is quantized or converted to that dtype."
            )
    return lay_out((key, _DTYPE_NAMES[dtype], tuple(shape)) for key, dtype, shape in rows)


def views(header: Header, memory: Memory) -> dict[str, torch.Tensor]:
    """The tensors of the file that lies in `memory`, each with a storage of its own."""
    tensors = {}
    for key, entry in header.entries.items():
        dtype, position = _TORCH_DTYPES[entry.dtype], header.position(key)
        if entry.size == 0:
            tensors[key] = torch.empty(entry.shape, dtype=dtype, device="cpu")
            continue
        data = memoryview(memory)[position : position + entry.size]
        if position % entry.itemsize:  # Only files from other writers are misaligned.
            data = memoryview(bytearray(data))
        # A view would keep its base's dtype when it is widened, and could not be exported.
        tensors[key] = torch.frombuffer(data, dtype=dtype).view(entry.shape).data
    return tensors


def read_tensors(name: str, memory: Memory) -> tuple[dict[str, torch.Tensor], Header]:
    header = read_header(name, len(memory), lambda offset, size: memory[offset : offset + size])
    return views(header, memory), header


def map_file(path: Path) -> Memory:
    """The file's bytes, read on demand. Writing to them leaves the file as it is."""
    with path.open("rb") as file:
        if path.stat().st_size == 0:
            return bytearray()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def load_tensors(path: Path) -> dict[str, torch.Tensor]:
    return read_tensors(path.name, map_file(path))[0]


def load_state_dict(path: Path) -> dict[str, Any]:
    return read_state_dict(path.name, map_file(path))


def read_state_dict(name: str, memory: Memory) -> dict[str, Any]:
    """A published weights file as the state dict that was submitted, with its ties."""
    tensors, header = read_tensors(name, memory)
    structure = Structure.from_metadata(header.metadata)
    for key, target in structure.ties.items():
        if target not in tensors:
            raise SnapshotError(f"{key!r} is tied to {target!r}, which {name} does not have.")
        tensors[key] = tensors[target]

    state: dict[str, Any] = dict(tensors)

    def take(key: str) -> torch.Tensor:
        state.pop(key, None)
        return tensors[key]

    objects = {key: tree.decode(node, take) for key, node in structure.objects.items()}
    return state | objects
