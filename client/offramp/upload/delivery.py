"""Gets one snapshot to the server: asks which chunks are missing, sends those, creates the job."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from offramp.errors import IntegrityError, RequestRejected, ServerUnavailable
from offramp.remote.connection import Connection
from offramp.remote.status import JobState
from offramp.upload import requests
from offramp.upload.spool import Entry
from offramp.upload.spool.record import Chunk, Outcome, Phase, Record
from offramp.v1 import export_pb2 as pb

Reader = Callable[[int, int], bytes | memoryview]
"""Gives the snapshot's bytes from an offset, for a length."""
Progress = Callable[[int], None]
"""Called from any thread with the bytes just sent, or with 0 for any other step forward."""

_MESSAGE_BYTES = 2 * 2**20
_PARALLEL_CHUNKS = 8  # Some stream while the server syncs the others to its disk.
_DIGESTS_PER_CALL = 10_000
_CHUNK_SECONDS = 900.0
_ROUNDS = 5
_ANNOUNCED_BYTES = 32 * 2**20


def send_entry(
    connection: Connection,
    entry: Entry,
    progress: Progress,
    on_stored: Callable[[], None] = lambda: None,
    *,
    is_resumed: bool = False,
) -> None:
    """Deliver a claimed entry and settle it: removed, kept, or marked as rejected.

    Where trying again may help, this raises and leaves the entry as it was.
    """
    record = entry.record

    def moved(count: int) -> None:
        entry.touch()
        progress(count)

    try:
        with (entry.data if record.chunks else Path(os.devnull)).open("rb") as file:
            read = partial(_read, file.fileno())
            deliver(connection, record, read, moved, on_stored, is_resumed=is_resumed)
    except (IntegrityError, FileNotFoundError) as error:
        entry.give_up(Outcome(JobState.FAILED, "spool_damaged", f"Its spool is damaged: {error}"))
    except RequestRejected as error:
        if record.chunks:
            entry.update(phase=Phase.REJECTED, outcome=rejection(error))
        else:
            entry.end(record.outcome or rejection(error))
    else:
        if record.chunks and record.submission.keep_local:
            entry.update(phase=Phase.KEPT, outcome=None)
            entry.sync()
        elif record.outcome and not record.chunks:
            entry.end(record.outcome)
        else:
            entry.remove()


def rejection(error: Exception) -> Outcome:
    return Outcome(JobState.FAILED, "rejected", f"The server refused the snapshot: {error}")


def deliver(
    connection: Connection,
    record: Record,
    read: Reader,
    progress: Progress,
    on_stored: Callable[[], None] = lambda: None,
    *,
    is_resumed: bool = False,
) -> None:
    """Return once the server has taken responsibility for the snapshot.

    `on_stored` is called for each chunk that the server confirms, which no failure can undo.
    """
    connection.require(record.submission.protocol)
    chunks = {chunk.sha256: chunk for file in record.chunks.values() for chunk in file}
    request = requests.create_job(record)

    def put(chunk: Chunk) -> int:
        _put(connection, read, progress, chunk)
        on_stored()
        return chunk.size

    def create_job() -> pb.CreateJobResponse:
        request.upload_seconds = record.submission.age()
        response: pb.CreateJobResponse = connection.call("CreateJob", request)
        return response

    def send(digests: Iterable[pb.Digest]) -> None:
        with ThreadPoolExecutor(_PARALLEL_CHUNKS) as pool:
            request.uploaded_bytes += sum(pool.map(put, [chunks[d.sha256] for d in digests]))

    # Each question about a chunk leases it again, and the job takes over only one of the leases.
    missing = list(
        create_job().missing if is_resumed else _find_missing(connection, [*chunks.values()])
    )
    if sum(digest.size for digest in missing) >= _ANNOUNCED_BYTES:
        # From the files' headers, the server can put the other chunks where it will publish them.
        firsts = {file[0].sha256 for file in record.chunks.values() if file}
        send(digest for digest in missing if digest.sha256 in firsts)
        missing = list(create_job().missing)
    for _ in range(_ROUNDS):
        send(missing)
        response = create_job()
        if response.HasField("job"):
            return
        missing = list(response.missing)
    raise ServerUnavailable(f"The server at {connection.address} keeps losing the chunks it gets.")


def _read(descriptor: int, start: int, size: int) -> bytes:
    return os.pread(descriptor, size, start)


def _find_missing(connection: Connection, chunks: list[Chunk]) -> Iterator[pb.Digest]:
    for first in range(0, len(chunks), _DIGESTS_PER_CALL):
        digests = requests.digests(chunks[first : first + _DIGESTS_PER_CALL])
        request = pb.FindMissingChunksRequest(digests=digests)
        yield from connection.call("FindMissingChunks", request).missing


def _put(connection: Connection, read: Reader, progress: Progress, chunk: Chunk) -> None:
    unreadable: list[OSError] = []

    def messages() -> Iterator[pb.PutChunkRequest]:
        digest: pb.Digest | None = requests.digests([chunk])[0]
        end = chunk.start + chunk.size
        for start in range(chunk.start, end, _MESSAGE_BYTES):
            try:
                piece = read(start, min(_MESSAGE_BYTES, end - start))
            except OSError as error:  # gRPC would swallow it.
                unreadable.append(error)
                return
            yield pb.PutChunkRequest(digest=digest, data=bytes(piece))
            digest = None
            progress(len(piece))

    progress(0)
    try:
        connection.call("PutChunk", messages(), _CHUNK_SECONDS)
    finally:
        if unreadable:  # The server's complaint of a short chunk would condemn the snapshot.
            raise unreadable[0]
