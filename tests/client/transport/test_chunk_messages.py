"""The shortcut for chunk messages must agree with protobuf on every input."""

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from offramp.transport import chunk_messages
from offramp.v1 import export_pb2 as pb

DIGEST = pb.Digest(sha256="ab" * 32, size=2**23)
FRAGMENTS = st.sampled_from(
    [
        chunk_messages.encode(None, b""),
        chunk_messages.encode(None, b"data"),
        chunk_messages.encode(DIGEST, bytes(200)),
        pb.PutChunkRequest(digest=DIGEST).SerializeToString(),
        b"\x12",
        b"\x80",
        b"\x18\x01",  # A field of some later version.
    ]
)


def by_protobuf(message):
    request = pb.PutChunkRequest.FromString(message)
    return request.digest if request.HasField("digest") else None, request.data


@pytest.mark.parametrize("digest", [None, DIGEST])
@pytest.mark.parametrize("size", [0, 1, 127, 128, 2**14 - 1, 2**14, 2**21 - 1, 2**21])
def test_a_piece_is_an_ordinary_message_and_is_decoded_in_place(digest, size):
    data = b"\x12" * size
    message = chunk_messages.encode(digest, data)
    assert by_protobuf(message) == chunk_messages.decode(message) == (digest, data)
    assert chunk_messages.decode(message)[1].obj is message


@settings(derandomize=True, deadline=None, database=None, max_examples=500)
@given(st.lists(FRAGMENTS | st.binary(max_size=4), max_size=4).map(b"".join))
def test_any_bytes_mean_what_they_mean_to_protobuf(message):
    try:
        expected = by_protobuf(message)
    except DecodeError:
        with pytest.raises(DecodeError):
            chunk_messages.decode(message)
    else:
        assert chunk_messages.decode(message) == expected
