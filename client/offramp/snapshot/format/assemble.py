"""Turns the parts that the ranks sent into one whole snapshot in a folder.

Nothing here trusts its input: this is where a truncated or inconsistent snapshot is found out.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np
from msgspec.structs import replace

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

    @property
    def start(self) -> int | None:
        """Where it begins among the tensor's bytes, if it is one stretch of them."""
        if self.entry.shape[1:] != self.frame[1:]:
            return None
        row = math.prod(self.frame[1:]) * self.entry.itemsize
        return row * self.corner[0] if self.corner else 0


@dataclass
class _Tensor:
    dtype: str
    shape: tuple[int, ...]
    pieces: list[_Piece] = field(default_factory=list)


class Move(NamedTuple):
    """A stretch of a rank's file, and where it goes in the whole weights."""

    source: Source
    position: int
    size: int
    target: int


class Assembly:
    """Of the files that are `parts`, by rank and name. Making one reads only their headers."""

    def __init__(self, parts: Sequence[Mapping[str, Source]]) -> None:
        descriptions = [_describe(part, rank) for rank, part in enumerate(parts)]
        stale = any(each.samples_are_stale for each in descriptions)
        self.description = replace(descriptions[0], shards={}, samples_are_stale=stale)
        self._first = parts[0]
        tensors: dict[str, _Tensor] = {}
        self._pieces = [
            piece
            for rank, part in enumerate(parts)
            for piece in _collect(part, rank, descriptions[rank].shards, tensors)
        ]
        for key, tensor in tensors.items():
            _check_coverage(key, tensor)
        self.header = _lay_out(tensors, self.description)

    @property
    def scatters(self) -> bool:
        """Whether the rows of some shard are not whole."""
        return any(piece.start is None for piece in self._pieces)

    def moves(self) -> Iterator[Move]:
        """In the order of each file's bytes. A shard whose rows are not whole has none."""
        for piece in self._pieces:
            if piece.start is not None:
                target = self.header.position(piece.key) + piece.start
                yield Move(piece.source, piece.position, piece.entry.size, target)

    def write(self, folder: Path) -> Description:
        """Write `snapshot.json`, the weights, and the extras, samples, code and files if any."""
        first, description = self._first, self.description
        if isinstance(description.architecture, Captured) and CODE not in first:
            raise SnapshotError(f"The snapshot describes a captured model, but has no {CODE}.")
        # Others may hold a file that has more names, and NFS must then write only our own bytes.
        is_shared = (path := folder / WEIGHTS).exists() and path.stat().st_nlink > 1
        flags = os.O_RDWR | os.O_CREAT | os.O_DSYNC * is_shared
        with os.fdopen(os.open(path, flags, 0o666), "r+b") as weights:
            self.write_weights(weights)
        for name in first.keys() & {EXTRAS, CODE, *filter(is_sample_file, first)}:
            if name != CODE:
                read_header(name, first[name].size, first[name].read)
            _save(first[name], folder / name)
        for index, name in enumerate(description.files):
            if (source := first.get(published_file(index))) is None:
                raise SnapshotError(f"The snapshot has no {published_file(index)}, for {name}.")
            (target := folder / FILES / name).parent.mkdir(parents=True, exist_ok=True)
            _save(source, target)
        (folder / DESCRIPTION).write_bytes(description.encode())
        return description

    def write_weights(self, file: BinaryIO) -> None:
        """Make a file hold every key whole. What it holds rightly already is not written again."""
        descriptor, header = file.fileno(), self.header
        write = partial(_mend if os.fstat(descriptor).st_size else _write, descriptor)
        os.ftruncate(descriptor, header.file_size)
        # A full disk must be an OSError here, and not a SIGBUS in the mapping below.
        os.posix_fallocate(descriptor, 0, header.file_size)
        write(header.encoded, 0)
        for move in self.moves():
            _copy(move, write)
        for piece in (each for each in self._pieces if each.start is None):
            start, unit = header.position(piece.key), f"u{piece.entry.itemsize}"
            _scatter(piece, np.memmap(file, unit, "r+", start, piece.frame))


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
    return lay_out(
        ((key, tensor.dtype, tensor.shape) for key, tensor in tensors.items()),
        Structure(description.ties, description.objects).to_metadata(),
    )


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


def _save(source: Source, path: Path) -> None:
    with path.open("wb") as file:
        _copy(Move(source, 0, source.size, 0), partial(_write, file.fileno()))


def _copy(move: Move, write: Callable[[bytes | memoryview, int], None]) -> None:
    for done in range(0, move.size, _STRIDE):
        data = move.source.read(move.position + done, min(_STRIDE, move.size - done))
        write(data, move.target + done)


def _mend(descriptor: int, data: bytes | memoryview, position: int) -> None:
    if not os.pread(descriptor, len(data), position).startswith(data):
        _write(descriptor, data, position)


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
