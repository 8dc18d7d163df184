"""Reads a job's artifacts from the server: resumed when the stream breaks, checked by digest."""

from __future__ import annotations

import hashlib
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from offramp.errors import IntegrityError, ServerUnavailable, UsageError
from offramp.remote.connection import Connection
from offramp.remote.status import Artifact
from offramp.transport import folders, paths
from offramp.v1 import export_pb2 as pb

_PATIENCE_SECONDS = 30.0


def stream(connection: Connection, job_id: str, name: str, artifact: Artifact) -> Iterator[bytes]:
    """The artifact's bytes. They are to be trusted only once the iterator has ended."""
    digest, offset, last_progress = hashlib.sha256(), 0, time.monotonic()
    while True:
        request = pb.ReadArtifactRequest(
            job=job_id, name=name, offset=offset, sha256=artifact.sha256
        )
        try:
            for response in connection.stream("ReadArtifact", request):
                data = response.data
                offset, last_progress = offset + len(data), time.monotonic()
                if offset > artifact.size:
                    break
                digest.update(data)
                yield data
            break
        except ServerUnavailable:
            if time.monotonic() - last_progress > _PATIENCE_SECONDS:
                raise
            time.sleep(0.5)
    if (offset, digest.hexdigest()) != (artifact.size, artifact.sha256):
        raise IntegrityError(
            f"{name} of job {job_id} does not match its digest. It was damaged in storage or on "
            "the way, and was not delivered."
        )


def download(
    connection: Connection,
    job_id: str,
    artifacts: Mapping[str, Artifact],
    folder: Path,
    progress: Callable[[int], object],
) -> None:
    """No file in `folder` changes until all have arrived whole."""
    twice = paths.clash(artifacts)
    for name in artifacts:
        if not paths.is_name(name) or name == twice:
            raise IntegrityError(f"The server named an artifact {name!r}, not a plain file name.")
        if not (folder / name).parent.resolve().is_relative_to(folder.resolve()):
            raise UsageError(f"{(folder / name).parent} is a link that leads out of {folder}.")
    folder.mkdir(parents=True, exist_ok=True)
    drafts = {name: folder / f".offramp-{uuid.uuid4().hex}" for name in artifacts}
    arrived: dict[Artifact, Path] = {}  # A large model's weights may have several names.
    with ExitStack() as cleanup:
        for name, draft in drafts.items():
            cleanup.callback(draft.unlink, missing_ok=True)
            twin = arrived.setdefault(artifacts[name], draft)
            source = stream(connection, job_id, name, artifacts[name])
            with draft.open("xb") as file:
                for data in source if twin is draft else _blocks(twin):
                    file.write(data)
                    progress(len(data))
        folders.remove_earlier(folder, job_id, but=drafts)
        for name in drafts:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        for name in sorted(drafts, key=lambda name: name == "manifest.json"):  # That comes last.
            drafts[name].replace(folder / name)


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, 2**22), b"")
