"""A job's snapshot, from the storage into its workspace."""

from __future__ import annotations

from concurrent.futures import Executor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

from offramp.snapshot.format.assemble import Assembly
from offramp.snapshot.format.description import (
    DESCRIPTION,
    MAX_DESCRIPTION_BYTES,
    WEIGHTS,
    Description,
)
from offramp_service.backend import Backend
from offramp_service.base.errors import NotFound
from offramp_service.base.settings import spell
from offramp_service.blobs import chunks, packs, reading, snapshots
from offramp_service.db import records
from offramp_service.db.model import Digest, Job, Part
from offramp_service.jobs.pools import Needs
from offramp_service.storage import FolderStorage, Stretch, layout
from offramp_service.worker.claim import Claim, Halted


class TooLarge(Exception):
    pass


class StoredSnapshot:
    def __init__(self, backend: Backend, job: Job, claim: Claim, threads: Executor) -> None:
        self._backend, self._job, self._claim = backend, job, claim
        self._parts = claim.patiently(self._load)
        self._files = reading.open_parts(self._parts, reading.ChunkCache(threads, self._fetch))

    def needs(self) -> Needs:
        """What rank 0's files ask of a worker."""
        file = self._files[0].get(DESCRIPTION)
        if file is None or file.size > MAX_DESCRIPTION_BYTES:
            return Needs()
        return Needs.of(bytes(file.read(0, file.size)))

    def write(self, folder: Path, most_bytes: int | None) -> Description:
        size = sum(file.size for part in self._files for file in part.values())
        if most_bytes is not None and size > most_bytes:
            raise TooLarge(
                f"The snapshot has {size:,} bytes, and this worker has room for {most_bytes:,}. "
                f"Give it more disk and a higher {spell('job_input_bytes')}, and retry the job."
            )
        if isinstance(storage := self._backend.storage, FolderStorage):
            self._claim.patiently(partial(self._begin, storage, folder / WEIGHTS))
        return self._assembly.write(folder)

    def publish(self, key: str, weights: Path) -> None:
        """Store the weights that were written, out of their chunks where the storage can."""
        keys = self._keys()
        held = (
            Stretch(target, span.stop - span.start, chunk, span.start)
            for file, index, span, target in reading.moves(self._assembly)
            if (chunk := keys.get(file.digests[index])) and not layout.pack_of(chunk)
        )
        self._backend.storage.join(key, weights, held)

    @cached_property
    def _assembly(self) -> Assembly:
        return Assembly(self._files)

    def _keys(self) -> dict[Digest, str]:
        with self._backend.database.read() as tx:
            return chunks.locate(tx, (each for part in self._parts for each in part.digests))

    def _begin(self, storage: FolderStorage, weights: Path) -> None:
        """Start from the job's pack, or else from the run's last weights, for the frozen ones."""
        fingerprint = packs.fingerprint(self._parts, self._assembly.header)
        pack = packs.among(self._keys().values(), fingerprint)
        with self._backend.database.read() as tx, suppress(NotFound):
            if pack:
                storage.link(pack, weights)
            elif prefix := records.resolve(tx, f"{self._job.run}@latest").prefix:
                storage.clone(f"{prefix}{WEIGHTS}", weights)

    def _load(self) -> list[Part]:
        with self._backend.database.read() as tx:
            if parts := snapshots.load(tx, self._job.id):
                return parts
        raise Halted  # Cancelled and deleted since we claimed it.

    def _fetch(self, digest: Digest) -> bytes:
        backend = self._backend
        return self._claim.patiently(
            partial(reading.fetch, backend.database, backend.storage, digest)
        )
