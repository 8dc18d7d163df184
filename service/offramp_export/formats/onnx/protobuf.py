"""Writes a protobuf field around bytes that are too large to copy into a message."""

from __future__ import annotations

Parts = list[bytes | memoryview]

_LENGTH_DELIMITED = 2


def field(number: int, parts: Parts) -> Parts:
    """A length-delimited field whose contents are `parts`, joined. Nothing is copied."""
    tag = _varint(number << 3 | _LENGTH_DELIMITED)
    return [tag + _varint(sum(map(len, parts))), *parts]


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number >= 0x80:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*digits, number])
