"""A job as its manifest tells it, and back again for a database that has lost it."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta

import msgspec

from offramp_export.manifest import File, Manifest, metrics
from offramp_service.db.model import Job, Launch, Policy, Result, Spec, State

_EPOCH = datetime.fromtimestamp(0, UTC)


def describe(job: Job, result: Result, versions: dict[str, str], found: Manifest) -> Manifest:
    """`found` comes from the job's process, and cannot replace what the worker knows."""
    return msgspec.structs.replace(
        found,
        job_id=job.id,
        run=job.run,
        name=job.spec.name,
        step=job.spec.step,
        metrics=metrics(job.spec.metrics),
        submit_time=_time(job.spec.submit_micros or job.submit_micros),
        order_time=_time(job.submit_micros),
        policy=msgspec.to_builtins(job.spec.policy),
        launch=msgspec.to_builtins(job.spec.launch),
        series=job.series,
        pushed=job.spec.pushed,
        diverged=result.diverged,
        error=result.failure,
        files={name: File(each.sha256, each.size) for name, each in result.artifacts.items()},
        timings=job.timings | result.timings,
        trainer_versions=versions,
        warnings=(*job.notices, *result.warnings),
        graph_reused=result.graph_reused,
        proof=result.proof,
    )


def job_of(manifest: Manifest, written: float) -> Job:
    """Without its files. Raises `ValueError` if no server wrote the manifest."""
    if manifest.submit_time is None or not manifest.files:
        raise ValueError("it lacks `submit_time` or `files`")
    stated = _micros(manifest.submit_time)
    if manifest.order_time:
        micros = _micros(manifest.order_time)
    else:  # The trainer's clock is all there is, but no job is newer than its files.
        micros = min(stated, int(written * 1e6))
    return Job(
        id=manifest.job_id,
        spec=Spec(
            run=manifest.run,
            name=manifest.name,
            step=manifest.step,
            metrics={name: float(value) for name, value in manifest.metrics.items()},
            policy=msgspec.convert(manifest.policy, Policy),
            submit_micros=stated,
            launch=msgspec.convert(manifest.launch, Launch),
            pushed=manifest.pushed,
        ),
        owner="",
        submit_micros=micros,
        create_time=micros / 1e6,
        finish_time=written,
        state=State.FAILED if manifest.error else State.SUCCEEDED,
        stage="",
        error=manifest.error,
        **{name: getattr(manifest, name) for name in Result.KEPT},
        arrived=1,
        holds_snapshot=False,
        series=manifest.series,
        adopted=True,
    )


def _micros(time: datetime) -> int:
    return max(0, (time - _EPOCH) // timedelta(microseconds=1))


def _time(micros: int) -> datetime:
    return _EPOCH + timedelta(microseconds=micros)
