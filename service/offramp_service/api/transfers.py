"""PutChunk and ReadArtifact. Neither holds more than a message or two in memory."""

from __future__ import annotations

import asyncio
import hashlib
import shutil
from contextlib import closing
from pathlib import Path

from offramp.v1 import export_pb2 as pb
from offramp_service import metrics
from offramp_service.api import requests
from offramp_service.api.routing import Call, Lane
from offramp_service.backend import Backend
from offramp_service.errors import (
    Changed,
    Corrupt,
    DiskFull,
    Invalid,
    NotFound,
    OutOfRange,
    disk_errors,
)
from offramp_service.jobs import chunks, garbage, records
from offramp_service.jobs.model import Digest
from offramp_service.settings import ServeSettings
from offramp_service.storage import MissingObject, layout

_UPLOADS = 32
"""Chunks that are received at once. Flow control holds back the senders of the others."""
_THREADS = 6
_WHAT = "its data folder"


class _IncomingChunk:
    """A file that fills as a chunk arrives. Folder storage can adopt it without a copy."""

    def __init__(self, digest: Digest, path: Path) -> None:
        self.digest = digest
        self.path = path
        self._hash = hashlib.sha256()
        self._size = 0
        with disk_errors(_WHAT):
            self._file = path.open("xb", buffering=0)

    def append(self, data: bytes) -> None:
        self._size += len(data)
        if self._size > self.digest.size:
            raise Corrupt(f"Chunk {self.digest.sha256} has more than its {self.digest.size} bytes.")
        self._hash.update(data)
        rest = memoryview(data)
        with disk_errors(_WHAT):
            while rest:
                rest = rest[self._file.write(rest) :]

    def verify(self) -> None:
        sha256, size = self.digest.sha256, self.digest.size
        if self._size != size:
            raise Corrupt(f"Chunk {sha256} ended after {self._size} of its {size} bytes.")
        if self._hash.hexdigest() != sha256:
            raise Corrupt(
                f"The bytes sent for chunk {sha256} have the hash {self._hash.hexdigest()}."
            )

    def close(self) -> None:
        self._file.close()
        self.path.unlink(missing_ok=True)


class Transfers:
    def __init__(self, settings: ServeSettings, backend: Backend, reads: Lane) -> None:
        self._settings = settings
        self._backend = backend
        self._reads = reads
        self._receiving = Lane("receive", 2)
        self._storing = Lane("store", _THREADS)
        self._sending = Lane("send", _THREADS)
        self._admission = asyncio.Semaphore(_UPLOADS)

    async def put_chunk(self, call: Call[pb.PutChunkRequest]) -> pb.PutChunkResponse:
        async with self._admission:
            message: pb.PutChunkRequest | None = await call.request()
            if message is None or not message.HasField("digest"):
                raise Invalid("The first message of a chunk must hold its digest.")
            digest = requests.digest(message.digest)
            with closing(_IncomingChunk(digest, self._backend.scratch.new_path())) as chunk:
                await self._receiving(self._check_room)
                while message is not None:
                    await self._receiving(chunk.append, message.data)
                    del message  # Or a slow sender would keep it in memory.
                    message = await call.next()
                chunk.verify()
                await self._storing(self._store, chunk)
        return pb.PutChunkResponse()

    async def read_artifact(self, call: Call[pb.ReadArtifactRequest]) -> None:
        request = await call.request()
        key, size = await self._reads(self._locate, request)
        position = request.offset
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
                if await self._reads(self._locate, request) != (key, size):
                    raise Changed(
                        f"{request.name} has just been replaced. Read it again."
                    ) from None
                raise
        if position != size:
            raise Corrupt(f"The stored {request.name} has {position} bytes instead of {size}.")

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

    def _store(self, chunk: _IncomingChunk) -> None:
        key = layout.new_chunk(chunk.digest.sha256)
        with self._backend.database.write() as tx:
            garbage.reserve(tx, key)
        self._backend.storage.put_file(key, chunk.path)
        with self._backend.database.write() as tx:
            chunks.add(tx, chunk.digest, key, self._settings.lease_seconds)
        metrics.RECEIVED_BYTES.inc(chunk.digest.size)

    def _locate(self, request: pb.ReadArtifactRequest) -> tuple[str, int]:
        with self._backend.database.read() as tx:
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
        return f"{job.prefix}{request.name}", digest.size
