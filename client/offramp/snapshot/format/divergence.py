"""Whether a training has diverged, read from its weights' bits, so that it takes no torch."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from offramp.snapshot.format.tensorfile import read_header

_INFINITIES = {
    "F8_E4M3": (1, 0x7E),  # It has no infinity, and this is its largest number.
    "F8_E5M2": (1, 0x7C),
    "F16": (2, 0x7C00),
    "BF16": (2, 0x7F80),
    "F32": (4, 0x7F80_0000),
    "C64": (4, 0x7F80_0000),
    "F64": (8, 0x7FF0 << 48),
}
"""The size of a number, and the bits of infinity. As an integer, each NaN lies above those."""
_BLOCK_BYTES = 2**20


def first_diverged(name: str, file: memoryview) -> str | None:
    """The key of a tensor that holds NaN, in the bytes of a safetensors file.

    An infinity counts only in a `weight`, since masks and observers hold them on purpose.
    """
    header = read_header(name, len(file), lambda at, size: file[at : at + size])
    for key, entry in header.entries.items():
        if entry.dtype not in _INFINITIES:
            continue
        width, most = _INFINITIES[entry.dtype]
        most -= key.endswith("weight") and entry.dtype != "F8_E4M3"
        sign = 1 << 8 * width - 1
        data = file[header.position(key) :][: entry.size]
        for start in range(0, entry.size, _BLOCK_BYTES):
            bits = np.frombuffer(data[start : start + _BLOCK_BYTES], f"<u{width}")
            if int(bits.max()) > sign + most or int(bits.view(f"<i{width}").max()) > most:
                return key
    return None


def first_diverged_in(path: Path) -> str | None:
    return first_diverged(path.name, np.memmap(path, mode="r").data)
