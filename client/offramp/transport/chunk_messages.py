"""Encodes and decodes `PutChunkRequest` without passing its megabytes through protobuf.

protobuf copies a `bytes` field three times on the way out and twice on the way in. The fields of
a message may come in any order, so `data` goes first, where it is easy to write and to find. The
result is an ordinary message, and any other encoding of one is decoded too.
"""

from __future__ import annotations

from offramp.transport import protobuf
from offramp.v1 import export_pb2 as pb

_DATA = pb.PutChunkRequest.DATA_FIELD_NUMBER
_DATA_TAG = protobuf.tag(_DATA)
_MAX_LENGTH_BYTES = 4


def encode(digest: pb.Digest | None, data: bytes | memoryview) -> bytes:
    rest = pb.PutChunkRequest(digest=digest).SerializeToString()
    return b"".join((*protobuf.field(_DATA, [data]), rest))


def decode(message: bytes) -> tuple[pb.Digest | None, memoryview]:
    """Raises protobuf's `DecodeError`."""
    if span := _leading_data(message):
        rest = message[span.stop :]
        request = pb.PutChunkRequest.FromString(rest)
        if not request.data and request.ByteSize() == len(rest):  # A second `data` would win.
            return _digest(request), memoryview(message)[span]
    request = pb.PutChunkRequest.FromString(message)
    return _digest(request), memoryview(request.data)


def _digest(request: pb.PutChunkRequest) -> pb.Digest | None:
    return request.digest if request.HasField("digest") else None


def _leading_data(message: bytes) -> slice | None:
    if not message.startswith(_DATA_TAG):
        return None
    length = 0
    for index, byte in enumerate(message[1 : 1 + _MAX_LENGTH_BYTES]):
        length |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            start = index + 2
            return slice(start, start + length) if start + length <= len(message) else None
    return None
