"""The snapshots that a run could resume from, in an order that no trainer's clock affects."""

from __future__ import annotations

import hashlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

from offramp.client import Client
from offramp.errors import IntegrityError, SnapshotError
from offramp.remote import wire
from offramp.remote.status import JobState, JobStatus
from offramp.snapshot.format.assemble import Region
from offramp.snapshot.format.description import WEIGHTS
from offramp.upload.spool import Spool
from offramp.upload.spool.record import Phase, Record, in_memory
from offramp.upload.submission import Submission
from offramp.v1 import export_pb2 as pb

log = logging.getLogger("offramp")

_ARRIVAL_SECONDS = 60.0
_RIGHT_CLOCK_NS = 5 * 10**9
"""As on the server: a clock this close to the estimate is the more exact of the two."""


@dataclass(frozen=True)
class Local:
    """A snapshot in this node's spool, with each rank's files open."""

    submission: Submission
    parts: list[dict[str, Region]]
    diverged: bool

    @property
    def candidate(self) -> Candidate:
        status = replace(self.submission.status(JobState.PENDING), diverged=self.diverged)
        return Candidate(status, self.submission.pushed, is_local=True)


@dataclass(frozen=True)
class Candidate:
    status: JobStatus
    pushed: bool
    is_local: bool = False

    def __str__(self) -> str:
        step = self.status.step
        return f"job {self.status.id}" + ("" if step is None else f" (step {step})")

    @property
    def is_unfinished(self) -> bool:
        return self.status.state in (JobState.QUEUED, JobState.RUNNING)

    def is_past(self, other: Candidate) -> bool:
        step, others = self.status.step, other.status.step
        return step is not None and others is not None and step > others


def newest_first(
    client: Client, run: str, name: str | None, local: Local | None
) -> Iterator[Candidate]:
    """The server's jobs that have weights or soon will, with `local` in its place among them."""
    own = local.submission if local else None
    here = [local.candidate] if local else []
    taken_ns = _by_the_server(client, own) if own else 0
    for job in client._listed(run=run, newest_first=True):
        if own and here and not _is_newer(job, own, taken_ns):
            yield here.pop()
        found = Candidate(wire.job_status(job), job.spec.pushed)
        is_wanted = name in (None, job.spec.name) and not (own and own.job_id == job.id)
        if is_wanted and (found.is_unfinished or WEIGHTS in found.status.artifacts):
            yield found
    yield from here


def spooled(client: Client, run: str) -> list[Record]:
    """The run's entries in the spool. Another server's run of that name is another run."""
    is_ours = client._connection.address.is_same
    found = [record for record in client._spool.records() if record.submission.run == run]
    for address in sorted({r.submission.address for r in found}):
        if not is_ours(address):
            log.warning("Offramp: passing over the spool's snapshots of %s for %s.", run, address)
    return [record for record in found if is_ours(record.submission.address)]


def on_this_node(client: Client, run: str, name: str | None, files: ExitStack) -> Iterator[Local]:
    """The snapshots that are here whole and undamaged, newest first. Diverged ones come last, and
    before those the pushed ones.
    """

    def wanted(submission: Submission) -> bool:
        return submission.run == run and name in (None, submission.name)

    def merit(records: list[Record]) -> tuple[bool, bool, int]:
        return (
            not _has_diverged(records),
            not (first := records[0].submission).pushed,
            first.taken_ns,
        )

    spool = client._spool
    _await_arrivals(spool, wanted)
    jobs: dict[str, list[Record]] = defaultdict(list)
    for record in spooled(client, run):
        if record.chunks and not record.submission.dry_run and wanted(record.submission):
            jobs[record.submission.job_id].append(record)
    for records in jobs.values():
        records.sort(key=lambda record: record.submission.rank)
    for records in sorted(jobs.values(), key=merit, reverse=True):
        first = records[0].submission
        if len(records) == (first.part.world_size if first.part else 1):
            try:
                parts = [_open(spool, record, files) for record in records]
                yield Local(first, parts, _has_diverged(records))
            except FileNotFoundError:
                continue  # The server has just taken it.
            except (IntegrityError, SnapshotError) as error:
                log.warning("Offramp: passing over %s. %s", first.label, error)


def _has_diverged(records: list[Record]) -> bool:
    return any(record.submission.diverged for record in records)


def _by_the_server(client: Client, submission: Submission) -> int:
    """When the snapshot was taken, by the server's clock."""
    age_ns = int(submission.age() * 1e9)
    info = client._connection.call("GetServerInfo", pb.GetServerInfoRequest())
    estimate: int = info.time.ToNanoseconds() - age_ns
    is_right = (
        not info.HasField("time") or abs(estimate - submission.submitted_ns) < _RIGHT_CLOCK_NS
    )
    return submission.submitted_ns if is_right else estimate


def _is_newer(job: pb.Job, local: Submission, taken_ns: int) -> bool:
    if job.id == local.job_id:
        return False
    if local.launch and job.spec.launch.id == local.launch:
        return job.spec.submit_time.ToNanoseconds() > local.submitted_ns
    place = job.order_time if job.HasField("order_time") else job.spec.submit_time
    return place.ToNanoseconds() > taken_ns


def _await_arrivals(spool: Spool, wanted: Callable[[Submission], bool]) -> None:
    """An uploader may still be writing the last snapshots of a trainer that has just died."""
    deadline = time.monotonic() + _ARRIVAL_SECONDS
    while time.monotonic() < deadline and any(
        record.phase is Phase.ARRIVING
        and wanted(record.submission)
        and not spool.is_abandoned(record)
        for record in (*in_memory.values(), *spool.records())
    ):
        time.sleep(0.02)


def _open(spool: Spool, record: Record, files: ExitStack) -> dict[str, Region]:
    descriptor = files.enter_context(spool.data(record.submission).open("rb")).fileno()
    for name, chunks in record.chunks.items():
        for chunk in chunks:
            data = Region(descriptor, chunk.start, chunk.size).read(0, chunk.size)
            if hashlib.sha256(data).hexdigest() != chunk.sha256:
                raise IntegrityError(f"Its {name} was damaged in the spool.")
    return {
        name: Region(descriptor, e.start, e.size) for name, e in record.submission.files.items()
    }
