"""What the page may know and do. It asks the API's own handlers, through the API's own gate."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from google.protobuf.message import Message

from offramp.errors import IntegrityError
from offramp.remote import wire
from offramp.remote.status import AliasMove, JobState, JobStatus, RunStatus
from offramp.v1 import export_pb2 as pb
from offramp_export import manifest
from offramp_service.api import requests, responses, transfers
from offramp_service.api.gate import Gate, method_of, note_change
from offramp_service.api.handlers import Handlers
from offramp_service.api.tokens import Caller, Role
from offramp_service.backend import Backend
from offramp_service.base.errors import Corrupt, NotFound
from offramp_service.db import records
from offramp_service.db.model import Digest, Job
from offramp_service.runs import listing, marks, pointers

_BLOCK_BYTES = 16 * 2**20
_IN_THE_SNAPSHOT = (
    *("non_finite_weights", "non_finite_output", "random_output", "stateful", "no_proof"),
    *("bad_snapshot", "bad_inputs", "bad_outputs", "weights_mismatch", "tokens_differ"),
)
"""The failures that no other worker and no other setting would change."""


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
        """Also one that retention has removed."""
        try:
            return wire.job_status(self.ask(pb.GetJobRequest(job=reference)).job)
        except records.Removed as removed:
            return wire.job_status(responses.job(removed.job, self._backend.storage))

    def jobs(self, ids: Sequence[str]) -> list[JobStatus]:
        with self._backend.database.read() as tx:
            found = [records.find(tx, each) or records.in_history(tx, each) for each in ids]
        page = pb.ListJobsResponse(
            jobs=[responses.job(j, self._backend.storage) for j in found if j]
        )
        self._gate.release(self.caller, page)
        return list(map(wire.job_status, page.jobs))

    def record(self, job_id: str) -> Job:
        self._gate.admit(self.caller, pb.GetJobRequest(job=job_id))
        with self._backend.database.read() as tx:
            return records.resolve(tx, job_id)

    def may_retry(self, status: JobStatus) -> bool:
        if status.state not in (JobState.FAILED, JobState.CANCELLED):
            return False
        job = self.record(status.id)
        is_allowed = self.caller.role is Role.CODE or not job.has_code
        is_vain = job.error is not None and job.error.code in _IN_THE_SNAPSHOT
        return job.holds_snapshot and job.is_whole and is_allowed and not is_vain

    def unfinished(self) -> list[str]:
        with self._backend.database.read() as tx:
            return records.unfinished(tx, self.caller.scope.holds_for)

    def run_names(self, text: str, *, by_name: bool) -> list[str]:
        with self._backend.database.read() as tx:
            return listing.names(tx, text, self.caller.scope.holds_for, by_name=by_name)

    def runs(self, names: Sequence[str]) -> list[RunStatus]:
        with self._backend.database.read() as tx:
            found = listing.page(tx, "", len(names), lambda column: column.in_(names))
        page = pb.ListRunsResponse(runs=map(responses.run, found))
        self._gate.release(self.caller, page)
        return sorted(map(wire.run_status, page.runs), key=lambda run: names.index(run.name))

    def run(self, name: str) -> tuple[RunStatus, list[records.Logged]]:
        """With what each of its jobs has logged."""
        self._gate.admit(self.caller, pb.ListJobsRequest(run=requests.name(name)))
        for run in self.runs([name]):
            with self._backend.database.read() as tx:
                return run, records.logged(tx, name)
        raise NotFound(f"There is no run {name!r}.")

    def history(self, run: str, alias: str) -> list[AliasMove]:
        page = self.ask(pb.ListAliasMovesRequest(run=run, alias=alias))
        return list(map(wire.alias_move, page.moves))

    def holder_id(self, run: str, alias: str, *, previous: bool = False) -> str | None:
        self._gate.admit(self.caller, pb.ListJobsRequest(run=run))
        name = requests.name(alias, "alias")
        with self._backend.database.read() as tx:
            return pointers.target(tx, run, marks.previous_name(name) if previous else name)

    def holder(self, run: str, alias: str, *, previous: bool = False) -> JobStatus | None:
        found = self.holder_id(run, alias, previous=previous)
        return self.job(found) if found else None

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
