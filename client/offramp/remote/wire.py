"""The protocol's messages, read into plain values."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any, Literal

from offramp.remote.status import (
    STAGES,
    AliasMove,
    Artifact,
    Decision,
    Event,
    JobError,
    JobState,
    JobStatus,
    RunStatus,
    WorkerStatus,
)
from offramp.v1 import export_pb2 as pb

_PROOFS: dict[int, Literal["trainer", "rebuild"]] = {
    pb.PROOF_TRAINER: "trainer",
    pb.PROOF_REBUILD: "rebuild",
}


def job_status(job: pb.Job) -> JobStatus:
    error = JobError(job.error.code, job.error.message, job.error.traceback)
    decision = Decision(job.decision.alias, job.decision.moved, job.decision.reason)
    order = {stage: index for index, stage in enumerate(STAGES)}
    return JobStatus(
        id=job.id,
        run=job.spec.run,
        state=JobState[pb.JobState.Name(job.state).removeprefix("JOB_STATE_")],
        stage=job.stage,
        name=job.spec.name,
        step=_optional(job.spec, "step"),
        metrics=dict(sorted(job.spec.metrics.items())),
        error=error if job.HasField("error") else None,
        warnings=tuple(job.warnings),
        artifacts={a.name: Artifact(a.digest.size, a.digest.sha256) for a in job.artifacts},
        timings=dict(sorted(job.timings.items(), key=lambda item: order.get(item[0], len(order)))),
        graph_reused=job.graph_reused,
        uploaded_bytes=job.uploaded_bytes,
        attempts=job.attempts,
        pinned=job.pinned,
        aliases=tuple(job.aliases),
        location=job.location,
        submitted_at=_time(job, "order_time") or _time(job.spec, "submit_time"),
        started_at=_time(job, "start_time"),
        finished_at=_time(job, "finish_time"),
        proof=_PROOFS.get(job.proof),
        removed=job.removed,
        diverged=job.diverged,
        previous_aliases=tuple(job.previous_aliases),
        kept_until=_time(job, "kept_until"),
        launch=job.spec.launch.id,
        scores={
            format: dict(sorted(job.scores[format].values.items()))
            for format in sorted(job.scores, key=lambda name: (name != "pytorch", name))
        },
        evaluation=job.evaluation,
        decision=decision if job.HasField("decision") else None,
    )


def alias_move(move: pb.AliasMove) -> AliasMove:
    step, time = _optional(move, "step"), _time(move, "time")
    return AliasMove(move.job_id, step, time, move.kind, move.by, move.reason)


def event(message: pb.Event) -> Event:
    return Event(
        cursor=message.cursor,
        sequence=message.sequence,
        type=message.type,
        time=message.time.ToDatetime(UTC),
        run=message.run,
        job=job_status(message.job) if message.HasField("job") else None,
        alias=message.alias or None,
        previous_job_id=message.previous_job_id or None,
        reason=message.reason,
    )


def run_status(run: pb.Run) -> RunStatus:
    counts = {state: run.job_counts.get(state.lower(), 0) for state in JobState}
    return RunStatus(
        name=run.name,
        monitor=run.policy.monitor or None,
        mode="max" if run.policy.mode == pb.MODE_MAX else "min",
        keep_best=_optional(run.policy, "keep_best"),
        keep_last=_optional(run.policy, "keep_last"),
        job_counts={state: count for state, count in counts.items() if count},
        aliases=dict(sorted(run.aliases.items())),
        last_submitted_at=_time(run, "last_submit_time"),
        mode_is_guessed=run.policy.mode_is_guessed,
    )


def worker_status(worker: pb.Worker) -> WorkerStatus:
    return WorkerStatus(
        id=worker.id,
        host=worker.host,
        alive=worker.alive,
        job_ids=tuple(worker.job_ids),
        versions=dict(worker.versions),
        last_seen_at=_time(worker, "heartbeat_time"),
    )


def _optional(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


def _time(message: Any, name: str) -> datetime | None:
    return getattr(message, name).ToDatetime(UTC) if message.HasField(name) else None
