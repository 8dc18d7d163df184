"""A snapshot's files, read from its stored chunks."""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from itertools import accumulate

from offramp.snapshot.format.assemble import Assembly
from offramp_service.base.errors import Corrupt
from offramp_service.blobs import chunks, packs
from offramp_service.db.database import Database
from offramp_service.db.model import Digest, Part
from offramp_service.storage import MissingObject, Storage

_READ_AHEAD = 3


class DamagedChunk(Corrupt):
    def __init__(self, digest: Digest, key: str | None) -> None:
        super().__init__(
            f"The stored chunk {digest.sha256} is missing or no longer matches its digest: "
            "something else has changed the storage. Submit the model again."
        )
        self.digest = digest
        self.key = key


def fetch(database: Database, storage: Storage, digest: Digest) -> bytes:
    """It looks again after a miss, since the janitor may have just moved the chunk."""
    tried = None
    while True:
        with database.read() as tx:
            key = chunks.locate(tx, [digest]).get(digest)
        if key is None or key == tried:
            raise DamagedChunk(digest, key)
        with suppress(MissingObject):
            data = packs.get(storage, tried := key)
            if hashlib.sha256(data).hexdigest() == digest.sha256:
                return data


class ChunkCache:
    """The few chunks that are being read or are next. One serves all the files of a snapshot."""

    def __init__(self, pool: Executor, load: Callable[[Digest], bytes]) -> None:
        self._pool = pool
        self._load = load
        self._chunks: OrderedDict[Digest, Future[bytes]] = OrderedDict()

    def get(self, digest: Digest, following: Sequence[Digest]) -> bytes:
        wanted = self._request(digest)
        for each in following:
            self._request(each)
        while len(self._chunks) > _READ_AHEAD + 1:
            self._chunks.popitem(last=False)[1].cancel()
        return wanted.result()

    def _request(self, digest: Digest) -> Future[bytes]:
        if digest not in self._chunks:
            self._chunks[digest] = self._pool.submit(self._load, digest)
        self._chunks.move_to_end(digest)
        return self._chunks[digest]


class ChunkedFile:
    """An `assemble.Source`."""

    def __init__(self, digests: Sequence[Digest], cache: ChunkCache) -> None:
        self.digests = digests
        self._cache = cache
        self._starts = [0, *accumulate(digest.size for digest in digests)]
        self.size = self._starts[-1]

    def spans(self, offset: int, length: int) -> Iterator[tuple[int, slice]]:
        """The chunks that hold a stretch of the file, each by its index and with its share."""
        end = min(offset + length, self.size)
        while offset < end:
            index = bisect_right(self._starts, offset) - 1
            start, stop = self._starts[index : index + 2]
            yield index, slice(offset - start, min(end, stop) - start)
            offset = stop

    def read(self, offset: int, length: int) -> bytes | memoryview:
        # A read from the very start is a look at the header, and another file may be next.
        ahead = _READ_AHEAD if offset else 0
        views = []
        for index, span in self.spans(offset, length):
            following = self.digests[index + 1 : index + 1 + ahead]
            views.append(memoryview(self._cache.get(self.digests[index], following))[span])
        return views[0] if len(views) == 1 else b"".join(views)


def open_parts(parts: Sequence[Part], cache: ChunkCache) -> list[dict[str, ChunkedFile]]:
    return [
        {name: ChunkedFile(digests, cache) for name, digests in part.files.items()}
        for part in parts
    ]


def moves(assembly: Assembly) -> list[tuple[ChunkedFile, int, slice, int]]:
    """Each stretch of a chunk, by its file and index, and where it goes in the whole weights."""
    joined: list[tuple[ChunkedFile, int, slice, int]] = []
    follower = None
    for file, position, size, target in assembly.moves():
        assert isinstance(file, ChunkedFile)
        for index, span in file.spans(position, size):
            start, begins = span.start, target
            if follower == (file, index, span.start, target):
                *_, earlier, begins = joined.pop()
                start = earlier.start
            joined.append((file, index, slice(start, span.stop), begins))
            target += span.stop - span.start
            follower = file, index, span.stop, target
    return joined
