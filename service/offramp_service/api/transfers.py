"""PutChunk and ReadArtifact. Neither holds more than a message or two in memory."""

from __future__ import annotations

import asyncio
import hashlib
import shutil
from contextlib import ExitStack, closing
from pathlib import Path

from offramp.v1 import export_pb2 as pb
from offramp_service.api import requests
from offramp_service.api.routing import Rpc, ThreadPool
from offramp_service.backend import Backend
from offramp_service.base import metrics
from offramp_service.base.errors import (
    Changed,
    Corrupt,
    DiskFull,
    Invalid,
    NotFound,
    OutOfRange,
    disk_errors,
)
from offramp_service.base.settings import ServeSettings
from offramp_service.blobs import chunks, garbage, packs
from offramp_service.db import records
from offramp_service.db.model import Digest, stored_as
from offramp_service.storage import FolderStorage, MissingObject, layout

_TURNS = 6
"""Messages that are read into memory at once. Flow control holds back the other senders."""
_TURN_SECONDS = 0.25
_THREADS = 6
_WHAT = "its data folder"


class _IncomingChunk:
    """A file that fills as a chunk arrives. Folder storage can adopt it without a copy."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._claimed: Digest | None = None
        self._hash = hashlib.sha256()
        self._size = 0
        with disk_errors(_WHAT):
            self._file = path.open("xb", buffering=0)

    def append(self, message: pb.PutChunkRequest) -> None:
        data = memoryview(message.data)
        if self._claimed is None:
            if not message.HasField("digest"):
                raise Invalid("The first message of a chunk must hold its digest.")
            self._claimed = requests.digest(message.digest)
        self._size += len(data)
        if self._size > self._claimed.size:
            raise Corrupt(
                f"Chunk {self._claimed.sha256} has more than its {self._claimed.size} bytes."
            )
        self._hash.update(data)
        with disk_errors(_WHAT):
            while data:
                data = data[self._file.write(data) :]

    def verify(self) -> Digest:
        claimed, found = self._claimed, self._hash.hexdigest()
        if claimed is None:
            raise Invalid("The call has no request.")
        if self._size != claimed.size:
            raise Corrupt(
                f"Chunk {claimed.sha256} ended after {self._size} of its {claimed.size} bytes."
            )
        if found != claimed.sha256:
            raise Corrupt(f"The bytes sent for chunk {claimed.sha256} have the hash {found}.")
        return claimed

    def close(self) -> None:
        self._file.close()
        self.path.unlink(missing_ok=True)


class Transfers:
    def __init__(self, settings: ServeSettings, backend: Backend, reads: ThreadPool) -> None:
        self._settings = settings
        self._backend = backend
        self._reads = reads
        self._receiving = ThreadPool("receive", 2)
        self._storing = ThreadPool("store", _THREADS)
        self._sending = ThreadPool("send", _THREADS)
        self._turns = asyncio.Semaphore(_TURNS)

    async def put_chunk(self, call: Rpc[pb.PutChunkRequest]) -> pb.PutChunkResponse:
        with closing(_IncomingChunk(self._backend.scratch.new_path())) as chunk:
            await self._receiving(self._check_room)
            while await self._receive(call, chunk):
                pass
            digest, seconds = chunk.verify(), self._settings.lease_seconds
            await self._storing(
                store, self._backend, digest, chunk.path, seconds, call.caller.holder
            )
        metrics.RECEIVED_BYTES.inc(digest.size)
        return pb.PutChunkResponse()

    async def read_artifact(self, call: Rpc[pb.ReadArtifactRequest]) -> None:
        request = await call.request()
        key, digest = await self._reads(locate, self._backend, request)
        position, size = request.offset, digest.size
        if position == size:
            return
        with closing(self._backend.storage.read(key, position)) as blocks:
            try:
                while block := await self._sending(next, blocks, b""):
                    position += len(block)
                    await call.send(pb.ReadArtifactResponse(data=block))
                    metrics.SENT_BYTES.inc(len(block))
            except MissingObject:
                # A deletion or a retry in the meantime is the likely cause, and the better answer.
                if await self._reads(locate, self._backend, request) != (key, digest):
                    raise Changed(
                        f"{request.name} has just been replaced. Read it again."
                    ) from None
                raise
        if position != size:
            raise Corrupt(f"The stored {request.name} has {position} bytes instead of {size}.")

    async def _receive(self, call: Rpc[pb.PutChunkRequest], chunk: _IncomingChunk) -> bool:
        """Move the next message to the disk, if there is one."""
        await self._turns.acquire()
        with ExitStack() as turn:
            turn.callback(self._turns.release)
            # A sender that is slow or frozen must not keep the others waiting.
            timer = asyncio.get_running_loop().call_later(_TURN_SECONDS, turn.close)
            try:
                message = await call.next()
            finally:
                timer.cancel()
            if message is not None:
                await self._receiving(chunk.append, message)
        return message is not None

    def _check_room(self) -> None:
        for folder in filter(None, (self._backend.scratch.root, self._backend.storage.folder)):
            with disk_errors(_WHAT):
                free = shutil.disk_usage(folder).free
            if free < self._settings.min_free_bytes:
                raise DiskFull(
                    f"The server's disk is full: {free >> 20} MiB are left, and it keeps "
                    f"{self._settings.min_free_bytes >> 20} MiB for the jobs that it has accepted. "
                    "Delete old exports or enlarge the disk."
                )


def store(
    backend: Backend, digest: Digest, path: Path, lease_seconds: float, holder: str | None = None
) -> None:
    """Keep the chunk that is in a file: in its pack if it has a place there, and else by itself."""
    storage = backend.storage
    with backend.database.write() as tx:
        place = packs.place_of(tx, digest) if storage.folder else None
        key = layout.new_chunk(digest.sha256, place.pack if place else None)
        garbage.reserve(tx, key)
    if place:
        assert isinstance(storage, FolderStorage)
        packs.put(storage, key, path, place)
    else:
        storage.put_file(key, path)
    with backend.database.write() as tx:
        chunks.add(tx, digest, key, lease_seconds, holder)


def locate(backend: Backend, request: pb.ReadArtifactRequest) -> tuple[str, Digest]:
    """An artifact's key and digest."""
    with backend.database.read() as tx:
        job = records.resolve(tx, requests.reference(request.job))
    digest = job.artifacts.get(request.name)
    if digest is None:
        raise NotFound(
            f"Job {job.id} is {job.state.name} and has no artifact "
            f"{requests.quote(request.name)}. It has: {', '.join(job.artifacts) or 'none'}."
        )
    if request.sha256 and request.sha256 != digest.sha256:
        raise Changed(f"{request.name} of job {job.id} has another hash now. Read it again.")
    if request.offset < 0:
        raise Invalid(f"The offset is {request.offset}, and must be 0 or more.")
    if request.offset > digest.size:
        raise OutOfRange(f"The offset is {request.offset}, past the {digest.size} bytes.")
    return f"{job.prefix}{stored_as(job.artifacts, request.name)}", digest
