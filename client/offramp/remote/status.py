"""What is known about a job, a run or a worker at one moment."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

STAGES = ("upload", "queue", "rebuild", "trace", "convert", "validate", "publish")


class JobState(enum.StrEnum):
    """Where a job stands.

    A `PENDING` job is still on a training node, in whole or in part. It is then `QUEUED` and
    `RUNNING`, and ends as `SUCCEEDED`, `FAILED` or `CANCELLED`. A job is `SKIPPED` if its rank had
    nothing to send, or if a policy or a budget passed it over.
    """

    PENDING = "PENDING"
    QUEUED = "QUEUED"
    RUNNING = "RUNNING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"
    SKIPPED = "SKIPPED"

    @property
    def is_final(self) -> bool:
        """Whether the job has ended."""
        return self not in (JobState.PENDING, JobState.QUEUED, JobState.RUNNING)


@dataclass(frozen=True)
class JobError:
    """Why a job did not succeed. Its `str()` is the whole text.

    Attributes:
        code: A short, stable name for the kind of fault, such as `mismatch`.
        message: What is wrong, where, and what to do.
        traceback: The lines of your own code that led there, if any did.
    """

    code: str
    message: str
    traceback: str = ""

    def __str__(self) -> str:
        return f"{self.message}\n{self.traceback}".rstrip()


@dataclass(frozen=True)
class Artifact:
    """One of a job's files.

    Attributes:
        size: In bytes.
        sha256: The digest of its contents, in hexadecimal.
    """

    size: int
    sha256: str


@dataclass(frozen=True)
class Decision:
    """What came of a job's `Promotion`.

    Attributes:
        alias: The rule's.
        moved: Whether the job got it.
        reason: The scores, and what followed from them.
    """

    alias: str
    moved: bool
    reason: str


@dataclass(frozen=True)
class AliasMove:
    """An entry in an alias's history.

    Attributes:
        job_id: The job that got the alias.
        step: That job's.
        time: None for a move from before histories were kept.
        kind: `"set"`, `"promotion"` or `"rollback"`.
        by: The name of the token that moved it, or `"its rule"` for a promotion.
        reason: As given, or a promotion's own.
    """

    job_id: str
    step: int | None
    time: datetime | None
    kind: str
    by: str
    reason: str


@dataclass(frozen=True)
class JobStatus:
    """A job at one moment.

    Attributes:
        id: The job's id.
        run: The run that it belongs to.
        state: Where it stands.
        stage: The stage in progress, or the one in which the job stopped.
        name: As submitted.
        step: As submitted.
        metrics: As submitted.
        error: Why the job is `FAILED`, `CANCELLED` or `SKIPPED`.
        warnings: What you should know even if it succeeded.
        artifacts: Its stored files, by name.
        timings: The seconds that it spent in each stage.
        graph_reused: Whether an earlier job's graphs spared it the conversion.
        uploaded_bytes: How much of its snapshot the server did not have yet.
        attempts: How many times a worker has started it.
        pinned: Whether a pin protects it from retention and deletion.
        aliases: The aliases that name it.
        location: Where the server keeps its files.
        submitted_at: When `submit` was called. Once the server has the job, by the server's clock.
        started_at: When a worker last started it.
        finished_at: When it ended.
        proof: `"trainer"` if its model files matched outputs that the trainer computed with these
            weights, `"rebuild"` if they matched only the worker's copy of the model, and None if
            it has none.
        removed: Whether its files are gone, so that it is only part of its run's history.
        diverged: Whether its weights hold NaN. That is known once it has ended.
        previous_aliases: The aliases that it had last before their present holders. They protect
            it from retention.
        kept_until: It has lost its pin or its alias, and retention leaves it until then.
        launch: Names the start of the training program that submitted it.
        scores: What its `Evaluation` gave, by format, and under `"pytorch"` for the model itself.
        evaluation: The SHA-256 of the set that those scores are of.
        decision: What came of its `Promotion`, once it has succeeded.
    """

    id: str
    run: str
    state: JobState
    stage: str = ""
    name: str = ""
    step: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    error: JobError | None = None
    warnings: tuple[str, ...] = ()
    artifacts: Mapping[str, Artifact] = field(default_factory=dict)
    timings: Mapping[str, float] = field(default_factory=dict)
    graph_reused: bool = False
    uploaded_bytes: int = 0
    attempts: int = 0
    pinned: bool = False
    aliases: tuple[str, ...] = ()
    location: str = ""
    submitted_at: datetime | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    proof: Literal["trainer", "rebuild"] | None = None
    removed: bool = False
    diverged: bool = False
    previous_aliases: tuple[str, ...] = ()
    kept_until: datetime | None = None
    launch: str = ""
    scores: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    evaluation: str = ""
    decision: Decision | None = None


@dataclass(frozen=True)
class RunStatus:
    """A run at one moment.

    Attributes:
        name: The run's name.
        monitor: The metric by which its best job is chosen.
        mode: Whether `"min"` or `"max"` of that metric is better.
        keep_best: How many of the best exports are kept.
        keep_last: How many of the newest exports are kept.
        job_counts: How many of its jobs are in each state.
        aliases: Job ids by alias, with `latest` and `best` where the run has them.
        last_submitted_at: When its newest job was submitted.
        mode_is_guessed: Whether nobody has given `mode`, so that both ends of the metric are kept.
    """

    name: str
    monitor: str | None
    mode: str
    keep_best: int | None
    keep_last: int | None
    job_counts: Mapping[JobState, int]
    aliases: Mapping[str, str]
    last_submitted_at: datetime | None
    mode_is_guessed: bool = False


@dataclass(frozen=True)
class WorkerStatus:
    """A worker at one moment.

    Attributes:
        id: Differs with each start of the worker.
        host: The name of its machine.
        alive: Whether it is still sending heartbeats.
        job_ids: The jobs that it is running.
        versions: Those of its Python and its libraries, by name.
        last_seen_at: The time of its last heartbeat.
    """

    id: str
    host: str
    alive: bool
    job_ids: tuple[str, ...]
    versions: Mapping[str, str]
    last_seen_at: datetime | None


@dataclass(frozen=True)
class Event:
    """A job's outcome, or the move of `best`, `latest` or an alias.

    Attributes:
        cursor: Give it to `Client.events` to go on after this event.
        sequence: Rises with each event of a server.
        type: `"job.succeeded"`, `"job.failed"`, `"job.cancelled"`, `"job.skipped"`,
            `"alias.moved"` or `"promotion.declined"`.
        time: When it happened, by the server's clock.
        run: The run's name.
        job: The job as it was then. None if an alias was removed.
        alias: The name that moved, if one did.
        previous_job_id: The job that had that name before, if any.
        reason: Why an alias moved, or a promotion was declined.
    """

    cursor: str
    sequence: int
    type: str
    time: datetime
    run: str
    job: JobStatus | None
    alias: str | None = None
    previous_job_id: str | None = None
    reason: str = ""
