"""What is known about a job, a run or a worker at one moment."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

STAGES = ("upload", "queue", "rebuild", "trace", "convert", "validate", "publish")


class JobState(enum.StrEnum):
    PENDING = "PENDING"
    """Still on a training node, in whole or in part."""
    QUEUED = "QUEUED"
    RUNNING = "RUNNING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"
    SKIPPED = "SKIPPED"
    """This rank had nothing to send, or a policy passed the snapshot over."""

    @property
    def is_final(self) -> bool:
        return self not in (JobState.PENDING, JobState.QUEUED, JobState.RUNNING)


@dataclass(frozen=True)
class JobError:
    """Why a job did not succeed. Its `str()` is the whole message."""

    code: str
    message: str
    traceback: str = ""

    def __str__(self) -> str:
        return f"{self.message}\n{self.traceback}".rstrip()


@dataclass(frozen=True)
class Artifact:
    size: int
    sha256: str


@dataclass(frozen=True)
class JobStatus:
    id: str
    run: str
    state: JobState
    stage: str = ""
    """The stage in progress, or the one in which the job stopped."""
    name: str = ""
    step: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    error: JobError | None = None
    """Set when the job is FAILED, CANCELLED or SKIPPED."""
    warnings: tuple[str, ...] = ()
    artifacts: Mapping[str, Artifact] = field(default_factory=dict)
    timings: Mapping[str, float] = field(default_factory=dict)
    """Seconds by stage."""
    graph_reused: bool = False
    uploaded_bytes: int = 0
    attempts: int = 0
    pinned: bool = False
    aliases: tuple[str, ...] = ()
    location: str = ""
    """Where the server keeps the artifacts."""
    submitted_at: datetime | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None


@dataclass(frozen=True)
class RunStatus:
    name: str
    monitor: str | None
    mode: str
    keep_best: int | None
    keep_last: int | None
    job_counts: Mapping[JobState, int]
    aliases: Mapping[str, str]
    """Job ids by alias, with `latest` and `best` where the run has them."""
    last_submitted_at: datetime | None


@dataclass(frozen=True)
class WorkerStatus:
    id: str
    host: str
    alive: bool
    job_ids: tuple[str, ...]
    versions: Mapping[str, str]
    last_seen_at: datetime | None
