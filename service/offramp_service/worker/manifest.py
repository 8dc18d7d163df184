"""`manifest.json`: what an export holds, and how it was made and checked."""

from __future__ import annotations

import math
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from offramp_service.db.model import Job, Result

FORMAT_VERSION = 1

_EPOCH = datetime.fromtimestamp(0, UTC)


def encode(
    job: Job, result: Result, trainer_versions: dict[str, str], details: dict[str, Any]
) -> bytes:
    """`details` come from the job's process, and cannot replace what the worker knows."""
    own = {
        "format": FORMAT_VERSION,
        "job_id": job.id,
        "run": job.run,
        "name": job.spec.name,
        "step": job.spec.step,
        "metrics": _metrics(job),
        "submit_time": _time(job.spec.submit_micros or job.submit_micros),
        "order_time": _time(job.submit_micros),
        "policy": job.spec.policy,
        "launch": job.spec.launch,
        "series": job.series,
        "pushed": job.spec.pushed,
        "error": result.failure,
        "warnings": (*job.notices, *result.warnings),
        "files": {name: msgspec.structs.asdict(each) for name, each in result.artifacts.items()},
        "timings": job.timings | result.timings,
        "graph_reused": result.graph_reused,
        "proof": result.proof,
        "trainer_versions": trainer_versions,
    }
    others = {key: value for key, value in details.items() if key not in own}
    return msgspec.json.format(msgspec.json.encode(own | others)) + b"\n"


def labels(job: Job) -> dict[str, str]:
    """What lets a file that was copied away be traced to its job."""
    found = {"job": job.id, "run": job.run, "step": job.spec.step}
    found["metrics"] = msgspec.json.encode(_metrics(job)).decode()
    return {f"offramp.{key}": str(value) for key, value in found.items() if value is not None}


def _metrics(job: Job) -> dict[str, float | str]:
    return {name: _number(value) for name, value in sorted(job.spec.metrics.items())}


def _time(micros: int) -> datetime:
    return _EPOCH + timedelta(microseconds=micros)


def _number(value: float) -> float | str:
    """JSON has no NaN and no infinity. Both Python's `float` and JavaScript's read these."""
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
