"""A spooled snapshot as the protocol's messages."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from msgspec import structs

from offramp.upload.spool.record import Chunk, Record
from offramp.v1 import export_pb2 as pb


def digests(chunks: Iterable[Chunk]) -> list[pb.Digest]:
    return [pb.Digest(sha256=chunk.sha256, size=chunk.size) for chunk in chunks]


def create_job(record: Record) -> pb.CreateJobRequest:
    submission, policy = record.submission, record.submission.policy
    request = pb.CreateJobRequest(
        job_id=submission.job_id,
        spec=pb.JobSpec(
            run=submission.run,
            name=submission.name,
            step=submission.step,
            metrics=submission.metrics,
            policy=pb.Policy(
                monitor=policy.monitor,
                mode=pb.MODE_MAX if policy.mode == "max" else pb.MODE_MIN,
                keep_best=policy.keep_best,
                keep_last=policy.keep_last,
                skip_superseded=policy.skip_superseded,
                mode_is_guessed=policy.mode_is_guessed,
            ),
            dry_run=submission.dry_run,
            launch=pb.Launch(id=submission.launch, first_step=submission.first_step),
            pushed=submission.pushed,
        ),
        files=[pb.File(name=name, chunks=digests(file)) for name, file in record.chunks.items()],
    )
    request.spec.submit_time.FromNanoseconds(submission.submitted_ns)
    if rule := submission.promotion:
        mode = pb.MODE_MAX if rule.direction == "max" else pb.MODE_MIN
        fields: dict[str, Any] = structs.asdict(rule) | {"mode": mode}
        request.spec.promotion.CopyFrom(pb.Promotion(**fields))
    if part := submission.part:
        reason = record.outcome.message if record.outcome and not record.chunks else ""
        request.shard.CopyFrom(
            pb.Shard(
                rank=part.rank, world_size=part.world_size, nonce=part.nonce, skip_reason=reason
            )
        )
    return request
