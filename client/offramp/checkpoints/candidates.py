"""The snapshots that a run could resume from, in an order that no trainer's clock affects."""

from __future__ import annotations

import hashlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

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
    here = [Candidate(own.status(JobState.PENDING), own.pushed, is_local=True)] if own else []
    taken_ns = _by_the_server(client, own) if own else 0
    for job in client._listed(run=run, newest_first=True):
        if own and here and not _is_newer(job, own, taken_ns):
            yield here.pop()
        found = Candidate(wire.job_status(job), job.spec.pushed)
        is_wanted = name in (None, job.spec.name) and not (own and own.job_id == job.id)
        if is_wanted and (found.is_unfinished or WEIGHTS in found.status.artifacts):
            yield found
    yield from here


def on_this_node(spool: Spool, run: str, name: str | None, files: ExitStack) -> Iterator[Local]:
    """The snapshots that are here whole and undamaged, newest first, and pushed ones last."""

    def wanted(submission: Submission) -> bool:
        return submission.run == run and name in (None, submission.name)

    _await_arrivals(spool, wanted)
    jobs: dict[str, list[Record]] = defaultdict(list)
    for record in spool.records():
        if record.chunks and not record.submission.dry_run and wanted(record.submission):
            jobs[record.submission.job_id].append(record)
    for records in jobs.values():
        records.sort(key=lambda record: record.submission.rank)
    firsts = (records[0].submission for records in jobs.values())
    for first in sorted(firsts, key=lambda each: (not each.pushed, each.taken_ns), reverse=True):
        records = jobs[first.job_id]
        if len(records) == (first.part.world_size if first.part else 1):
            try:
                yield Local(first, [_open(spool, record, files) for record in records])
            except FileNotFoundError:
                continue  # The server has just taken it.
            except (IntegrityError, SnapshotError) as error:
                log.warning("Offramp: passing over %s. %s", first.label, error)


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
