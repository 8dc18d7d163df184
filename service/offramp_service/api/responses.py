"""The service's own types as protobuf messages."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from offramp.transport import paths
from offramp.v1 import export_pb2 as pb
from offramp_service.db import records
from offramp_service.db.events import Event
from offramp_service.db.model import Digest, Job, Policy, State
from offramp_service.jobs.pools import Pool
from offramp_service.jobs.workers import Heartbeat
from offramp_service.runs.listing import Run
from offramp_service.storage import Storage

M = TypeVar("M", bound=Message)

_PAGE_BYTES = 3 * 2**20  # Most clients take no message past 4 MiB unless they are told to.

STATES = {
    State.PENDING: pb.JOB_STATE_PENDING,
    State.QUEUED: pb.JOB_STATE_QUEUED,
    State.RUNNING: pb.JOB_STATE_RUNNING,
    State.SUCCEEDED: pb.JOB_STATE_SUCCEEDED,
    State.FAILED: pb.JOB_STATE_FAILED,
    State.CANCELLED: pb.JOB_STATE_CANCELLED,
    State.SKIPPED: pb.JOB_STATE_SKIPPED,
}


def digest(value: Digest) -> pb.Digest:
    return pb.Digest(sha256=value.sha256, size=value.size)


def job(value: Job, storage: Storage) -> pb.Job:
    spec, error = value.spec, value.error
    return pb.Job(
        id=value.id,
        spec=pb.JobSpec(
            run=spec.run,
            name=spec.name,
            step=spec.step,
            metrics=spec.metrics,
            policy=_policy(spec.policy, skip_superseded=spec.skip_superseded),
            submit_time=_from_micros(spec.submit_micros or value.submit_micros),
            dry_run=spec.dry_run,
            launch=pb.Launch(id=spec.launch.id, first_step=spec.launch.first_step),
            pushed=spec.pushed,
        ),
        state=STATES[value.state],
        stage=value.stage,
        error=pb.JobError(code=error.code, message=error.message, traceback=error.traceback)
        if error
        else None,
        warnings=records.warnings(value),
        artifacts=[
            pb.Artifact(name=name, digest=digest(each))
            for name, each in sorted(value.artifacts.items())
        ],
        timings=value.timings,
        graph_reused=value.graph_reused,
        proof=_proof(value),
        uploaded_bytes=value.uploaded_bytes,
        attempts=value.attempts,
        create_time=time(value.create_time),
        start_time=time(value.start_time),
        finish_time=time(value.finish_time),
        pinned=value.pinned,
        aliases=value.aliases,
        location=storage.location(value.prefix) if value.prefix else "",
        order_time=_from_micros(value.submit_micros),
        removed=value.removal is not None,
    )


def event(value: Event, storage: Storage) -> pb.Event:
    change = value.change
    return pb.Event(
        cursor=str(value.cursor),
        sequence=value.cursor.sequence,
        type=change.type,
        time=time(value.time),
        run=value.run,
        job=job(change.job, storage) if change.job else None,
        alias=change.alias,
        previous_job_id=change.previous_job_id,
    )


def run(value: Run) -> pb.Run:
    return pb.Run(
        name=value.name,
        policy=_policy(value.policy),
        job_counts=value.job_counts,
        last_submit_time=_from_micros(value.last_submit_micros),
        aliases=value.aliases,
    )


def worker(value: Heartbeat, running: list[Job]) -> pb.Worker:
    return pb.Worker(
        id=value.worker.id,
        host=value.worker.host,
        alive=value.alive,
        heartbeat_time=time(value.time),
        job_ids=[each.id for each in running if each.worker == value.worker.id],
        versions=value.worker.versions,
        pool=value.worker.pool,
    )


def pool(value: Pool) -> pb.Pool:
    return pb.Pool(
        name=value.name,
        python=value.python,
        formats=value.formats,
        packages=value.packages,
        allowed_packages=value.allowed_packages,
        fixed_packages=value.fixed_packages,
    )


def _proof(value: Job) -> pb.Proof:
    if value.proof == "trainer":
        return pb.PROOF_TRAINER
    # A record from before proofs were stored has model files, and no proof.
    has_model = any(n.startswith("model.") and paths.is_offramps(n) for n in value.artifacts)
    return pb.PROOF_REBUILD if value.proof or has_model else pb.PROOF_UNSPECIFIED


def _policy(value: Policy, *, skip_superseded: bool = False) -> pb.Policy:
    return pb.Policy(
        monitor=value.monitor,
        mode=pb.MODE_MAX if value.maximize else pb.MODE_MIN,
        keep_best=value.keep_best,
        keep_last=value.keep_last,
        skip_superseded=skip_superseded,
    )


def time(seconds: float | None) -> Timestamp | None:
    return None if seconds is None else _from_micros(round(seconds * 1e6))


def _from_micros(micros: int) -> Timestamp:
    return Timestamp(seconds=micros // 10**6, nanos=micros % 10**6 * 1000)


def fitting(messages: Iterable[M]) -> list[M]:
    """As many as make a page, and at least one."""
    page: list[M] = []
    size = 0
    for message in messages:
        size += message.ByteSize()
        if page and size > _PAGE_BYTES:
            break
        page.append(message)
    return page
