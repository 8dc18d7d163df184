"""Creating a job from its parts."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from itertools import groupby

import msgspec

from offramp_export.manifest import Failure
from offramp_service.base.errors import Conflict, Forbidden, WrongState
from offramp_service.blobs import announcements, chunks, snapshots
from offramp_service.db import records
from offramp_service.db.database import Transaction
from offramp_service.db.model import Digest, Job, Part, Spec, State
from offramp_service.jobs.lifecycle import Lifecycle, enqueue
from offramp_service.runs import arrival, order, ranking

_MIXED = Failure(
    "mixed_launches",
    "Training was restarted while this job's shards were being sent, so some are from before the "
    "restart and some from after it. They were not combined. Later steps are not affected.",
)


@dataclass(frozen=True)
class Upload:
    job_id: str
    spec: Spec
    part: Part
    owner: str
    may_send_code: bool
    uploaded_bytes: int
    upload_seconds: float
    holder: str | None = None
    """See `blobs.chunks`."""

    @property
    def fingerprint(self) -> str:
        contents = msgspec.msgpack.encode((self.spec, self.part), order="deterministic")
        return hashlib.sha256(contents).hexdigest()


def submit(
    tx: Transaction, lifecycle: Lifecycle, new: Upload, shard_seconds: float
) -> Job | list[Digest]:
    """Take a part and return its job, or else the chunks that it lacks."""
    part = new.part
    job = records.find(tx, new.job_id)
    check_code(part.has_code or bool(job and job.has_code), new.may_send_code)
    if job is None:
        removed = records.in_history(tx, new.job_id)
        if removed and removed.run == new.spec.run:
            return removed  # The sender never heard that it had arrived.
        if records.is_gone(tx, new.job_id):
            raise WrongState(f"Job {new.job_id} was deleted, and its id cannot be used again.")
    elif answer := _answer_without_taking(tx, lifecycle, job, new):
        return answer

    if missing := chunks.missing(tx, part.digests, new.holder):
        return missing
    job = _describe(tx, job, new)
    if part.skip_reason:
        sender = f"Rank {part.rank}: " if part.world_size > 1 else ""
        why = Failure("skipped", sender + part.skip_reason)
        return lifecycle.abandon(tx, job, State.SKIPPED, why)

    snapshots.add(tx, job, part, new.fingerprint)
    job = records.update(
        tx,
        job,
        arrived=job.arrived + 1,
        has_code=job.has_code or part.has_code,
        uploaded_bytes=job.uploaded_bytes + new.uploaded_bytes,
        timings={"upload": max(job.timings.get("upload", 0.0), new.upload_seconds)},
    )
    if job.is_whole and not snapshots.join_team(tx, job):
        return lifecycle.abandon(tx, job, State.FAILED, _MIXED)
    if job.state is State.CANCELLED:
        return job
    if job.is_whole:
        lifecycle.skip_superseded(tx, enqueue(tx, job))
        announcements.drop(tx, job.id)
        return records.resolve(tx, job.id)
    due = tx.now + shard_seconds
    return records.update(tx, job, state=State.PENDING, error=None, finish_time=None, due=due)


def check_code(has_code: bool, allowed: bool) -> None:
    if has_code and not allowed:
        raise Forbidden(
            "This job holds a captured model, which is code, and the token lacks the role `code`. "
            "Use a token that has it, or name the architecture."
        )


def stop_waiting(tx: Transaction, lifecycle: Lifecycle, job: Job) -> None:
    """Fail a job whose parts did not all come."""
    absent = sorted(set(range(job.world_size)) - set(snapshots.nonces(tx, job)))
    message = (
        f"No shard came from rank{'s' * (len(absent) > 1)} {_spans(absent)} of {job.world_size}. "
        "With a sharded model, every rank must call submit() with the same step, and must reach "
        "the server. If the shards still arrive, the job is queued by itself."
    )
    lifecycle.end(tx, job, State.FAILED, Failure("missing_ranks", message))


def _answer_without_taking(
    tx: Transaction, lifecycle: Lifecycle, job: Job, new: Upload
) -> Job | None:
    """The job, if the part is a repetition or of no use to it."""
    part = new.part
    conflict = Conflict(f"The id {job.id} belongs to a job with other contents. Use a new id.")
    if job.adopted and job.run == new.spec.run:
        return job
    if (job.run, job.spec.dry_run, job.world_size) != (
        new.spec.run,
        new.spec.dry_run,
        part.world_size,
    ):
        raise conflict
    earlier = snapshots.earlier(tx, job, part.rank)
    if earlier is None:
        return None if job.holds_snapshot else job
    nonce, fingerprint = earlier
    if fingerprint == new.fingerprint:
        return job
    if nonce != part.nonce and not job.is_whole:
        return lifecycle.abandon(tx, job, State.FAILED, _MIXED) if job.holds_snapshot else job
    if part.skip_reason:
        return job  # The sender never heard that its part had arrived.
    raise conflict


def _describe(tx: Transaction, job: Job | None, new: Upload) -> Job:
    """Create the job from the first part to arrive. Rank 0's spec replaces that of any other."""
    decides = new.part.rank == 0
    if job and not decides:
        return job
    micros = order.place(tx, new.job_id, new.spec, new.upload_seconds)
    if job is None:
        job = Job(
            id=new.job_id,
            spec=new.spec,
            owner=new.owner,
            submit_micros=micros,
            create_time=tx.now,
            world_size=new.part.world_size,
        )
        records.insert(tx, job)
    else:
        job = records.update(tx, job, spec=new.spec, owner=new.owner, submit_micros=micros)
    if job.spec.dry_run:
        return job
    ranking.open_run(tx, job)
    return arrival.enter(tx, job) if decides else job


def _spans(numbers: list[int]) -> str:
    """Such as `1, 2, 4-7`."""
    words: list[str] = []
    for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        span = [number for _, number in pairs]
        words += map(str, span) if len(span) < 4 else [f"{span[0]}-{span[-1]}"]
    return ", ".join(words[:100]) + (" and more" if len(words) > 100 else "")
