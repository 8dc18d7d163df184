"""The service's own types as protobuf messages."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any, TypeVar

from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from offramp.transport import paths
from offramp.v1 import export_pb2 as pb
from offramp_service.db import records
from offramp_service.db.events import StoredEvent
from offramp_service.db.model import Digest, Job, Move, Policy, Rule, State
from offramp_service.jobs.pools import Pool
from offramp_service.jobs.workers import Heartbeat
from offramp_service.runs.listing import Run
from offramp_service.storage import Storage

M = TypeVar("M", bound=Message)

_PAGE_BYTES = 3 * 2**20  # Most clients take no message past 4 MiB unless they are told to.

STATES = {state: pb.JobState.Value(f"JOB_STATE_{state.name}") for state in State}


def _message(kind: type[M], value: object, /, **given: Any) -> M:
    """Each field that is not given comes from the value's attribute of the same name."""
    for name in _others(kind.DESCRIPTOR, *given):
        given[name] = getattr(value, name)
    return kind(**given)


@cache
def _others(descriptor: Any, *given: str) -> list[str]:
    return [field.name for field in descriptor.fields if field.name not in given]


def digest(value: Digest) -> pb.Digest:
    return pb.Digest(sha256=value.sha256, size=value.size)


def job(value: Job, storage: Storage) -> pb.Job:
    return _message(
        pb.Job,
        value,
        spec=_spec(value),
        state=STATES[value.state],
        error=value.error and _message(pb.JobError, value.error),
        warnings=records.warnings(value),
        artifacts=[  # Protobuf would copy a message, and builds a dict's in place.
            {"name": name, "digest": {"sha256": each.sha256, "size": each.size}}
            for name, each in sorted(value.artifacts.items())
        ],
        proof=_proof(value),
        create_time=time(value.create_time),
        start_time=time(value.start_time),
        finish_time=time(value.finish_time),
        location=storage.location(value.prefix) if value.prefix else "",
        order_time=_from_micros(value.submit_micros),
        removed=value.removal is not None,
        kept_until=time(value.kept_until),
        scores={
            format: pb.Scores(values={name: float(score) for name, score in own.items()})
            for format, own in value.scores.items()
        },
        decision=value.decision and _message(pb.Decision, value.decision),
    )


def move(value: Move) -> pb.AliasMove:
    return _message(pb.AliasMove, value, time=time(value.time))


def event(value: StoredEvent, storage: Storage) -> pb.Event:
    return _message(
        pb.Event,
        value.change,
        cursor=str(value.cursor),
        sequence=value.cursor.sequence,
        time=time(value.time),
        run=value.run,
        job=value.change.job and job(value.change.job, storage),
    )


def run(value: Run) -> pb.Run:
    last = _from_micros(value.last_submit_micros)
    return _message(pb.Run, value, policy=_policy(value.policy), last_submit_time=last)


def worker(value: Heartbeat, running: list[Job]) -> pb.Worker:
    ids = [each.id for each in running if each.worker == value.worker.id]
    beat = time(value.time)
    return _message(pb.Worker, value.worker, alive=value.alive, heartbeat_time=beat, job_ids=ids)


def pool(value: Pool) -> pb.Pool:
    return _message(pb.Pool, value)


def _spec(of: Job) -> pb.JobSpec:
    spec = of.spec
    return _message(
        pb.JobSpec,
        spec,
        policy=_policy(spec.policy, skip_superseded=spec.skip_superseded),
        submit_time=_from_micros(spec.submit_micros or of.submit_micros),
        launch=_message(pb.Launch, spec.launch),
        promotion=spec.promotion
        and _message(pb.Promotion, spec.promotion, mode=_mode(spec.promotion)),
    )


def _proof(value: Job) -> pb.Proof:
    if value.proof == "trainer":
        return pb.PROOF_TRAINER
    # A record from before proofs were stored has model files, and no proof.
    has_model = any(n.startswith("model.") and paths.is_offramps(n) for n in value.artifacts)
    return pb.PROOF_REBUILD if value.proof or has_model else pb.PROOF_UNSPECIFIED


def _policy(value: Policy, *, skip_superseded: bool = False) -> pb.Policy:
    return _message(pb.Policy, value, mode=_mode(value), skip_superseded=skip_superseded)


def _mode(value: Policy | Rule) -> pb.Mode:
    return pb.MODE_MAX if value.maximize else pb.MODE_MIN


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
