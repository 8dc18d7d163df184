"""A snapshot's files, read from its stored chunks."""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from itertools import accumulate

from offramp.snapshot.format.description import DESCRIPTION, MAX_DESCRIPTION_BYTES
from offramp_service.base.errors import Corrupt
from offramp_service.base.settings import spell
from offramp_service.db.model import Digest, Part
from offramp_service.jobs.pools import Needs
from offramp_service.storage import MissingObject, Storage

READ_AHEAD = 3


class DamagedChunk(Corrupt):
    def __init__(self, digest: Digest, key: str | None) -> None:
        super().__init__(
            f"The stored chunk {digest.sha256} is missing or no longer matches its digest: "
            "something else has changed the storage. Submit the model again."
        )
        self.digest = digest
        self.key = key


class TooLarge(Exception):
    pass


def fetch(storage: Storage, digest: Digest, key: str | None) -> bytes:
    try:
        data = storage.get(key) if key else b""
    except MissingObject:
        data = b""
    if hashlib.sha256(data).hexdigest() != digest.sha256:
        raise DamagedChunk(digest, key)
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
        while len(self._chunks) > READ_AHEAD + 1:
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
        self._digests = digests
        self._cache = cache
        self._starts = [0, *accumulate(digest.size for digest in digests)]
        self.size = self._starts[-1]

    def read(self, offset: int, length: int) -> bytes | memoryview:
        end = min(offset + length, self.size)
        # A read from the very start is a look at the header, and another file may be next.
        ahead = READ_AHEAD if offset else 0
        views = []
        while offset < end:
            index = bisect_right(self._starts, offset) - 1
            following = self._digests[index + 1 : index + 1 + ahead]
            chunk = memoryview(self._cache.get(self._digests[index], following))
            views.append(chunk[offset - self._starts[index] : end - self._starts[index]])
            offset = self._starts[index + 1]
        return views[0] if len(views) == 1 else b"".join(views)


def open_parts(parts: Sequence[Part], cache: ChunkCache) -> list[dict[str, ChunkedFile]]:
    return [
        {name: ChunkedFile(digests, cache) for name, digests in part.files.items()}
        for part in parts
    ]


def check_size(parts: Sequence[Mapping[str, ChunkedFile]], most: int | None) -> int:
    """Returns the size of the snapshot."""
    size = sum(file.size for part in parts for file in part.values())
    if most is not None and size > most:
        raise TooLarge(
            f"The snapshot has {size:,} bytes, and this worker has room for {most:,}. Give it more "
            f"disk and a higher {spell('job_input_bytes')}, and retry the job."
        )
    return size


def needs(files: Mapping[str, ChunkedFile]) -> Needs:
    """What rank 0's files ask of a worker."""
    file = files.get(DESCRIPTION)
    if file is None or file.size > MAX_DESCRIPTION_BYTES:
        return Needs()
    return Needs.of(bytes(file.read(0, file.size)))
