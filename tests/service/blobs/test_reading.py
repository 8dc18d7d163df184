from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from offramp_service.blobs.reading import ChunkCache, ChunkedFile
from offramp_service.db.model import Digest

DATA = bytes(range(60))
positions = st.integers(0, len(DATA))


def chunked(pool, cuts, loads):
    digests = [Digest(DATA[a:b].hex(), b - a) for a, b in pairwise([0, *sorted(cuts), len(DATA)])]

    def load(digest):
        loads.append(digest)
        return bytes.fromhex(digest.sha256)

    return ChunkedFile(digests, ChunkCache(pool, load))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(positions, max_size=12), st.lists(st.tuples(positions, positions), min_size=1))
def test_any_read_gives_the_file_s_bytes_however_it_was_cut(cuts, reads):
    with ThreadPoolExecutor(2) as pool:
        file = chunked(pool, cuts, [])
        for offset, length in reads:
            assert bytes(file.read(offset, length)) == DATA[offset : offset + length]


def test_reading_forward_loads_each_chunk_once():
    loads = []
    with ThreadPoolExecutor(2) as pool:
        file = chunked(pool, range(5, 60, 5), loads)
        assert b"".join(file.read(offset, 3) for offset in range(0, 60, 3)) == DATA
    assert len(loads) == 12
