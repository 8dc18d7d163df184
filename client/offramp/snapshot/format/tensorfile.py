"""The header of a safetensors file, read and written without touching a tensor.

The `safetensors` package wants whole files or whole tensors. Offramp lays files out in shared
memory and streams them from chunks, and for that it needs only the header.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from offramp.errors import SnapshotError

DTYPES: dict[str, tuple[str, int]] = {
    "BOOL": ("bool", 1),
    "U8": ("uint8", 1),
    "I8": ("int8", 1),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "U16": ("uint16", 2),
    "I16": ("int16", 2),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "U32": ("uint32", 4),
    "I32": ("int32", 4),
    "F32": ("float32", 4),
    "U64": ("uint64", 8),
    "I64": ("int64", 8),
    "F64": ("float64", 8),
    "C64": ("complex64", 8),
}
"""The format's name for each dtype, to torch's name and the size of an element."""

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_ALIGNMENT = 64
_METADATA = "__metadata__"
_STRUCTURE = "offramp.v1"

Count = Annotated[int, Meta(ge=0, lt=2**62)]
Shape = Annotated[tuple[Count, ...], Meta(max_length=32)]


class Entry(Struct, frozen=True, gc=False):
    """One tensor. Its offsets count from the end of the header."""

    dtype: str
    shape: Shape
    data_offsets: tuple[Count, Count]

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype][1]

    @property
    def size(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]


@dataclass(frozen=True)
class Header:
    entries: Mapping[str, Entry]
    metadata: Mapping[str, str]
    encoded: bytes
    """All that comes before the first tensor."""
    file_size: int

    def position(self, key: str) -> int:
        """Where the tensor begins in the file."""
        return len(self.encoded) + self.entries[key].data_offsets[0]


class Structure(Struct, frozen=True, omit_defaults=True):
    """What a published weights file says, in its metadata, that the format itself cannot."""

    ties: dict[str, str] = {}
    objects: dict[str, Any] = {}

    def to_metadata(self) -> dict[str, str]:
        # Transformers loads a file only if it has the first entry.
        return {"format": "pt", _STRUCTURE: msgspec.json.encode(self).decode()}

    @staticmethod
    def from_metadata(metadata: Mapping[str, str]) -> Structure:
        try:
            return msgspec.json.decode(metadata.get(_STRUCTURE, "{}"), type=Structure)
        except (msgspec.DecodeError, RecursionError) as error:
            raise SnapshotError(f"The weights have malformed metadata: {error}") from None


def lay_out(
    tensors: Iterable[tuple[str, str, tuple[int, ...]]], metadata: Mapping[str, str] | None = None
) -> Header:
    """Place tensors, given as key, dtype and shape, in a file.

    The format allows no gaps, so the widest dtypes go first: that keeps every tensor aligned.
    """
    entries: dict[str, Entry] = {}
    end = 0
    for key, dtype, shape in sorted(tensors, key=lambda tensor: -DTYPES[tensor[1]][1]):
        begin, end = end, end + math.prod(shape) * DTYPES[dtype][1]
        entries[key] = Entry(dtype, shape, (begin, end))
    text = msgspec.json.encode({_METADATA: metadata, **entries} if metadata else entries)
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    encoded = len(text).to_bytes(8, "little") + text
    return Header(entries, metadata or {}, encoded, len(encoded) + end)


def read_header(name: str, size: int, read: Callable[[int, int], Any]) -> Header:
    """Parse and check the header of a file of `size` bytes, given `read(offset, length)`."""
    if size < 8:
        raise SnapshotError(f"{name} is truncated: it has {size} bytes.")
    length = int.from_bytes(read(0, 8), "little")
    if length > min(MAX_HEADER_BYTES, size - 8):
        raise SnapshotError(
            f"{name} is truncated or not a safetensors file: it has {size} bytes, and announces "
            f"a header of {length}."
        )
    encoded = bytes(read(0, 8 + length))
    try:
        raw = msgspec.json.decode(encoded[8:])
        metadata = raw.pop(_METADATA, None) if isinstance(raw, dict) else None
        metadata = msgspec.convert(metadata or {}, dict[str, str])
        entries = msgspec.convert(raw, dict[str, Entry])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise SnapshotError(f"{name} has a malformed header: {error}") from None

    entries = dict(sorted(entries.items(), key=lambda item: item[1].data_offsets))
    end = 0
    for key, entry in entries.items():
        if entry.dtype not in DTYPES:
            raise SnapshotError(f"{key!r} in {name} has the unknown dtype {entry.dtype!r}.")
        if math.prod(size or 1 for size in entry.shape) >= 2**62:
            raise SnapshotError(f"{key!r} in {name} has the impossible shape {entry.shape}.")
        if entry.size != math.prod(entry.shape) * entry.itemsize:
            raise SnapshotError(
                f"{key!r} in {name} has {entry.size} bytes, which does not fit its shape "
                f"{list(entry.shape)} and dtype {entry.dtype}."
            )
        if entry.data_offsets[0] != end:
            raise SnapshotError(f"{key!r} in {name} does not begin where the tensor before ends.")
        end = entry.data_offsets[1]
    if len(encoded) + end != size:
        problem = "is truncated" if len(encoded) + end > size else "has bytes after its last tensor"
        raise SnapshotError(
            f"{name} {problem}: it has {size} bytes, and its header describes {len(encoded) + end}."
        )
    return Header(entries, metadata, encoded, size)
