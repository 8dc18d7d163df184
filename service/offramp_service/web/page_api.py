"""What the page may know and do. It asks the API's own handlers, through the API's own gate."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from google.protobuf.message import Message

from offramp.errors import IntegrityError
from offramp.remote import wire
from offramp.remote.status import JobStatus, RunStatus
from offramp.v1 import export_pb2 as pb
from offramp_export import manifest
from offramp_service.api import requests, responses, transfers
from offramp_service.api.gate import Gate, method_of, note_change
from offramp_service.api.handlers import Handlers
from offramp_service.api.tokens import Caller
from offramp_service.backend import Backend
from offramp_service.base.errors import Corrupt, NotFound
from offramp_service.db import records
from offramp_service.db.model import Digest
from offramp_service.runs import listing

_BLOCK_BYTES = 16 * 2**20


class PageApi:
    def __init__(self, handlers: Handlers, backend: Backend, caller: Caller) -> None:
        self._handlers = handlers
        self._backend = backend
        self._gate = Gate(backend.database)
        self.caller = caller

    def ask(self, request: Message) -> Any:
        self._gate.admit(self.caller, request)
        name = re.sub("(?<=.)(?=[A-Z])", "_", method_of(request)).lower()
        response = getattr(self._handlers, name)(request, self.caller)
        note_change(self.caller, request, "web")
        self._gate.release(self.caller, response)
        return response

    def job(self, reference: str) -> JobStatus:
        return wire.job_status(self.ask(pb.GetJobRequest(job=reference)).job)

    def run(self, name: str) -> tuple[RunStatus, list[records.Logged]]:
        """With what each of its jobs has logged."""
        self._gate.admit(self.caller, pb.ListJobsRequest(run=requests.name(name)))
        with self._backend.database.read() as tx:
            for run in listing.page(tx, "", 1, lambda column: column == name):
                return wire.run_status(responses.run(run)), records.logged(tx, name)
        raise NotFound(f"There is no run {name!r}.")

    def open(self, reference: str, name: str) -> tuple[Iterator[bytes], int]:
        """An artifact's bytes, and their count."""
        request = pb.ReadArtifactRequest(job=reference, name=name)
        self._gate.admit(self.caller, request)
        key, digest = transfers.locate(self._backend, request)
        blocks = _checked(self._backend.storage.read(key, 0, _BLOCK_BYTES), digest, name)
        return chain([next(blocks)], blocks), digest.size  # So that most faults raise here.

    def manifest(self, job: JobStatus) -> manifest.Manifest:
        try:
            return manifest.decode(b"".join(self.open(job.id, manifest.NAME)[0]), job.id)
        except (NotFound, Corrupt, IntegrityError):
            return manifest.Manifest()


def _checked(blocks: Iterator[bytes], digest: Digest, name: str) -> Iterator[bytes]:
    """The last block waits for the digest, so a damaged file is never a complete download."""
    found, size, held = hashlib.sha256(), 0, b""
    for block in blocks:
        if (size := size + len(block)) > digest.size:
            break
        found.update(block)
        if held:
            yield held
        held = block
    if Digest(found.hexdigest(), size) != digest:
        raise Corrupt(f"{name} does not match its digest. It was damaged in storage.")
    yield held
