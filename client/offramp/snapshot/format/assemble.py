"""Turns the parts that the ranks sent into one whole snapshot in a folder.

Nothing here trusts its input: this is where a truncated or inconsistent snapshot is found out.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Protocol

import msgspec
import numpy as np

from offramp.errors import SnapshotError
from offramp.snapshot.format.description import (
    CODE,
    DESCRIPTION,
    EXTRAS,
    FILES,
    MAX_DESCRIPTION_BYTES,
    WEIGHTS,
    Captured,
    Description,
    Placement,
    is_sample_file,
    is_weights_file,
    published_file,
)
from offramp.snapshot.format.tensorfile import Entry, Header, Structure, lay_out, read_header

_STRIDE = 8 * 2**20
_MAX_TIE_FACTOR = 256


class Source(Protocol):
    """One file of a part, wherever its bytes are."""

    @property
    def size(self) -> int: ...

    def read(self, offset: int, length: int) -> bytes | memoryview: ...


@dataclass(frozen=True)
class _Piece:
    """Some rank's bytes for a tensor: a box within `frame`, its shape or its flattened shape."""

    key: str
    source: Source
    position: int
    entry: Entry
    frame: tuple[int, ...]
    corner: tuple[int, ...]


@dataclass
class _Tensor:
    dtype: str
    shape: tuple[int, ...]
    pieces: list[_Piece] = field(default_factory=list)


def assemble(parts: Sequence[Mapping[str, Source]], folder: Path) -> Description:
    """Write the snapshot whose files, by rank and name, are `parts`.

    The folder gets `snapshot.json`, a `weights.safetensors` with every key whole, and the extras,
    the samples, the code and the files to publish if there are any.
    """
    with (folder / WEIGHTS).open("w+b", buffering=0) as weights:
        description = assemble_weights(parts, weights)
    first = parts[0]
    if isinstance(description.architecture, Captured) and CODE not in first:
        raise SnapshotError(f"The snapshot describes a captured model, but has no {CODE}.")

    for name in first.keys() & {EXTRAS, CODE, *filter(is_sample_file, first)}:
        if name != CODE:
            read_header(name, first[name].size, first[name].read)
        with (folder / name).open("wb") as file:
            _copy(first[name], 0, first[name].size, file.fileno(), 0)
    for index, name in enumerate(description.files):
        if (source := first.get(published_file(index))) is None:
            raise SnapshotError(f"The snapshot has no {published_file(index)}, for {name}.")
        (target := folder / FILES / name).parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            _copy(source, 0, source.size, file.fileno(), 0)
    (folder / DESCRIPTION).write_bytes(description.encode())
    return description


def assemble_weights(parts: Sequence[Mapping[str, Source]], file: BinaryIO) -> Description:
    """Write the weights alone, into a file that can be read too."""
    descriptions = [_describe(part, rank) for rank, part in enumerate(parts)]
    stale = any(each.samples_are_stale for each in descriptions)
    description = msgspec.structs.replace(descriptions[0], shards={}, samples_are_stale=stale)
    tensors: dict[str, _Tensor] = {}
    pieces = [
        piece
        for rank, part in enumerate(parts)
        for piece in _collect(part, rank, descriptions[rank].shards, tensors)
    ]
    for key, tensor in tensors.items():
        _check_coverage(key, tensor)
    _write_weights(file, _lay_out(tensors, description), pieces, description.ties)
    return description


def _describe(part: Mapping[str, Source], rank: int) -> Description:
    source = part.get(DESCRIPTION)
    if source is None:
        raise SnapshotError(f"The snapshot has no {DESCRIPTION} from rank {rank}.")
    if source.size > MAX_DESCRIPTION_BYTES:
        raise SnapshotError(f"{DESCRIPTION} is past the limit of {MAX_DESCRIPTION_BYTES} bytes.")
    return Description.decode(bytes(source.read(0, source.size)))


def _collect(
    part: Mapping[str, Source],
    rank: int,
    shards: Mapping[str, Placement],
    tensors: dict[str, _Tensor],
) -> list[_Piece]:
    """Add a rank's tensors to `tensors`, and return its pieces in the order of their bytes."""
    names = sorted(filter(is_weights_file, part))
    if not names:
        raise SnapshotError(f"The snapshot has no {WEIGHTS} from rank {rank}.")
    pieces = []
    for name in names:
        source = part[name]
        header = read_header(name, source.size, source.read)
        for key, entry in header.entries.items():
            if rank and key not in tensors:
                raise SnapshotError(
                    f"Rank {rank} holds {key!r}, which rank 0's model does not have. Every rank "
                    "must submit the same model; for pipeline stages, pass a whole `state_dict=`."
                )
            placement = shards.get(key) or Placement(entry.shape, (0,) * len(entry.shape))
            tensor = tensors.setdefault(key, _Tensor(entry.dtype, placement.shape))
            if (tensor.dtype, tensor.shape) != (entry.dtype, placement.shape):
                raise SnapshotError(
                    f"{key!r} is {entry.dtype} {list(placement.shape)} in {name} of rank {rank}, "
                    f"but {tensor.dtype} {list(tensor.shape)} elsewhere."
                )
            if entry.size:
                piece = _Piece(key, source, header.position(key), entry, *_box(key, placement))
                tensor.pieces.append(piece)
                pieces.append(piece)
    return pieces


def _box(key: str, placement: Placement) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if placement.offset is None:
        return (math.prod(placement.shape),), (placement.start,)
    if len(placement.offset) != len(placement.shape):
        raise SnapshotError(f"A shard of {key!r} has an offset that does not fit its shape.")
    return placement.shape, placement.offset


def _check_coverage(key: str, tensor: _Tensor) -> None:
    """Every layout cuts a tensor along a grid, so each cell must be there exactly once."""
    total = math.prod(tensor.shape)
    held = sum(math.prod(piece.entry.shape) for piece in tensor.pieces)
    if held != total or (tensor.pieces and not _is_grid(tensor.pieces)):
        raise SnapshotError(
            f"The shards of {key!r} do not cover its shape {list(tensor.shape)} exactly once: "
            f"they hold {held} of {total} elements, at offsets "
            f"{[list(piece.corner) for piece in tensor.pieces[:8]]}."
        )


def _is_grid(pieces: list[_Piece]) -> bool:
    frame = pieces[0].frame
    if any(piece.frame != frame or len(piece.entry.shape) != len(frame) for piece in pieces):
        return False
    cells = 1
    for axis, length in enumerate(frame):
        spans = sorted({(piece.corner[axis], piece.entry.shape[axis]) for piece in pieces})
        edges = [0, *itertools.accumulate(size for _, size in spans)]
        if edges != [*(start for start, _ in spans), length]:
            return False
        cells *= len(spans)
    return cells == len(pieces) == len({piece.corner for piece in pieces})


def _lay_out(tensors: Mapping[str, _Tensor], description: Description) -> Header:
    for key, target in description.ties.items():
        if target not in tensors or key in tensors:
            raise SnapshotError(f"{key!r} is tied to {target!r}, and the weights do not agree.")
    whole = {**tensors, **{key: tensors[target] for key, target in description.ties.items()}}
    header = lay_out(
        ((key, tensor.dtype, tensor.shape) for key, tensor in whole.items()),
        Structure(description.ties, description.objects).to_metadata(),
    )
    sent = sum(header.entries[key].size for key in tensors)
    if header.file_size > _MAX_TIE_FACTOR * sent + 2**30:
        raise SnapshotError(f"Ties make the weights over {_MAX_TIE_FACTOR} times what was sent.")
    return header


def _write_weights(
    file: BinaryIO, header: Header, pieces: list[_Piece], ties: Mapping[str, str]
) -> None:
    # A full disk must be an OSError here, and not a SIGBUS in the mapping below.
    os.posix_fallocate(file.fileno(), 0, header.file_size)
    _write(file.fileno(), header.encoded, 0)
    for piece in pieces:
        start, entry = header.position(piece.key), piece.entry
        if entry.shape[1:] == piece.frame[1:]:
            row = math.prod(piece.frame[1:]) * entry.itemsize
            start += row * piece.corner[0] if piece.corner else 0
            _copy(piece.source, piece.position, entry.size, file.fileno(), start)
        else:
            _scatter(piece, np.memmap(file, f"u{entry.itemsize}", "r+", start, piece.frame))
    for key, target in ties.items():
        size = header.entries[key].size
        written = Region(file.fileno(), header.position(target), size)
        _copy(written, 0, size, file.fileno(), header.position(key))


def _scatter(piece: _Piece, whole: np.ndarray) -> None:
    """Write a shard whose rows are not whole, a few megabytes of rows at a time."""
    shape = piece.entry.shape
    box = whole[tuple(slice(at, at + size) for at, size in zip(piece.corner, shape, strict=True))]
    row = piece.entry.size // shape[0]
    step = max(1, _STRIDE // row)
    for first in range(0, shape[0], step):
        rows = box[first : first + step]
        data = piece.source.read(piece.position + first * row, len(rows) * row)
        rows[...] = np.frombuffer(data, whole.dtype).reshape(rows.shape)


def _copy(source: Source, offset: int, size: int, descriptor: int, position: int) -> None:
    for done in range(0, size, _STRIDE):
        _write(descriptor, source.read(offset + done, min(_STRIDE, size - done)), position + done)


def _write(descriptor: int, data: bytes | memoryview, position: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(descriptor, view, position)
        view, position = view[written:], position + written


@dataclass(frozen=True)
class Region:
    """A `Source` that is a stretch of an open file."""

    descriptor: int
    start: int
    size: int

    def read(self, offset: int, length: int) -> bytes:
        data = os.pread(self.descriptor, length, self.start + offset)
        if len(data) != length:
            raise SnapshotError("The snapshot is truncated: its data ends too early.")
        return data
