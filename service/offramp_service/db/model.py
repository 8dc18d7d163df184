"""What the service knows of a job. These are also the stored records: only add fields."""

from __future__ import annotations

import math
from collections.abc import Mapping
from enum import StrEnum
from typing import ClassVar, Literal

from msgspec import Struct

from offramp.snapshot.format.description import CODE, WEIGHTS
from offramp_export.manifest import Failure, Proof, Scores

LATEST = "latest"
BEST = "best"


class State(StrEnum):
    PENDING = "pending"
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    SKIPPED = "skipped"

    @property
    def is_final(self) -> bool:
        return self not in (State.PENDING, State.QUEUED, State.RUNNING)


class Digest(Struct, frozen=True, array_like=True, gc=False):
    sha256: str
    size: int


class Policy(Struct, frozen=True, omit_defaults=True):
    monitor: str = ""
    maximize: bool = False
    keep_best: int | None = None
    keep_last: int | None = None
    mode_is_guessed: bool = False

    @property
    def removes(self) -> bool:
        return self.keep_best is not None or self.keep_last is not None

    def score(self, metrics: dict[str, float]) -> float | None:
        """Lower is better. None if the metric is absent or NaN."""
        value = metrics.get(self.monitor, math.nan) if self.monitor else math.nan
        if math.isnan(value):
            return None
        return -value if self.maximize else value


class Launch(Struct, frozen=True, omit_defaults=True):
    """One start of a training program. Both fields are empty if the client does not say."""

    id: str = ""
    first_step: int | None = None


class Rule(Struct, frozen=True):
    """See `runs.promotion`."""

    alias: str
    metric: str
    format: str
    max_drop: float
    maximize: bool


class Decision(Struct, frozen=True):
    alias: str
    moved: bool
    reason: str


class Move(Struct, frozen=True, omit_defaults=True):
    """An entry in an alias's history."""

    job_id: str
    step: int | None = None
    time: float | None = None
    kind: str = "set"
    by: str = ""
    reason: str = ""

    def overrules(self, job: Job) -> bool:
        """Whether a person has decided since the job was submitted."""
        return self.kind != "promotion" and (self.time or 0) * 1e6 > job.submit_micros


class Spec(Struct, frozen=True, omit_defaults=True):
    run: str
    name: str = ""
    step: int | None = None
    metrics: dict[str, float] = {}
    policy: Policy = Policy()
    submit_micros: int | None = None
    """By the submitter's clock."""
    dry_run: bool = False
    launch: Launch = Launch()
    pushed: bool = False
    skip_superseded: bool = False
    promotion: Rule | None = None


def stored_as(artifacts: Mapping[str, Digest], name: str) -> str:
    """The object that has an artifact's bytes. A second name of the weights need not be one."""
    return WEIGHTS if artifacts[name] == artifacts.get(WEIGHTS) else name


class Part(Struct, frozen=True):
    """One rank's share of a snapshot. A whole snapshot is rank 0 of 1."""

    files: dict[str, tuple[Digest, ...]]
    rank: int = 0
    world_size: int = 1
    nonce: str = ""
    skip_reason: str = ""

    @property
    def digests(self) -> list[Digest]:
        """Each once, in order of appearance."""
        return list(dict.fromkeys(digest for file in self.files.values() for digest in file))

    @property
    def has_code(self) -> bool:
        return CODE in self.files


class Job(Struct, frozen=True, omit_defaults=True, kw_only=True):
    id: str
    spec: Spec
    owner: str
    """Stands for the token that submitted the job."""
    submit_micros: int
    """By the server's clock: the job's place in its run."""
    create_time: float
    state: State = State.PENDING
    stage: str = "upload"
    error: Failure | None = None
    warnings: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    """Warnings about the job's place in its run. Unlike the others, they outlast an attempt."""
    timings: dict[str, float] = {}
    graph_reused: bool = False
    proof: Proof | None = None
    proved_by: str | None = None
    """The job in which the worker's model matched the trainer's. Even a failed job may have one."""
    diverged: bool = False
    scores: Scores = {}
    evaluation: str = ""
    decision: Decision | None = None
    uploaded_bytes: int = 0
    queue_time: float | None = None
    start_time: float | None = None
    finish_time: float | None = None

    world_size: int = 1
    arrived: int = 0
    """How many parts the server has taken."""
    has_code: bool = False
    holds_snapshot: bool = True
    due: float | None = None
    """When a pending job stops waiting for its parts, or a final one gives up its snapshot."""

    ticket: str | None = None
    """Names the job's one valid place in the queue. It fences off workers that lost the job."""
    turn: int = 0
    """The ticket's priority among those of its token."""
    pool: str | None = None
    """The pool of workers in whose queue the ticket is. None is the queue that all share."""
    awaits_pool: bool = False
    """It was sent to that pool while that had no worker."""
    awaits: str | None = None
    """The job that has to run before it, for its proof."""
    worker: str | None = None
    worker_pool: str | None = None
    attempts: int = 0
    setbacks: int = 0
    """A measure of the attempts that ended without a result."""
    verdict: Failure | None = None
    """Set once those are too many. A last attempt runs none of its code, and saves the weights."""
    draft: str | None = None
    """The prefix that the running attempt writes under."""
    prefix: str | None = None
    """The prefix of the attempt whose files count."""
    artifacts: dict[str, Digest] = {}

    pinned: bool = False
    aliases: tuple[str, ...] = ()
    previous_aliases: tuple[str, ...] = ()
    kept_until: float | None = None
    """The end of the week that it gets when it loses the last of those three."""
    series: str | None = None
    """Retention compares a job only with others of its series, and spares one that has none."""
    adopted: bool = False
    """All that is known of it comes from its manifest."""
    removal: Literal["retention", "missing"] | None = None
    """In a run's history, why the job has no files any more."""

    @property
    def run(self) -> str:
        return self.spec.run

    @property
    def first_step(self) -> int | None:
        """The step with which the job's launch began, as far as is known."""
        first = self.spec.launch.first_step
        return self.spec.step if first is None else first

    @property
    def is_whole(self) -> bool:
        return self.arrived == self.world_size

    @property
    def is_marked(self) -> bool:
        return self.pinned or bool(self.aliases or self.previous_aliases)

    @property
    def is_protected(self) -> bool:
        return self.is_marked or self.kept_until is not None


class Result(Struct, frozen=True):
    """How an attempt ended."""

    KEPT: ClassVar = (
        "warnings",
        "timings",
        "graph_reused",
        "proof",
        "proved_by",
        "diverged",
        "scores",
        "evaluation",
    )
    """What a job and its manifest hold too, under the same names."""

    failure: Failure | None = None
    stage: str = ""
    warnings: tuple[str, ...] = ()
    timings: dict[str, float] = {}
    graph_reused: bool = False
    proof: Proof | None = None
    proved_by: str | None = None
    diverged: bool = False
    scores: Scores = {}
    evaluation: str = ""
    artifacts: dict[str, Digest] = {}
    log: str = ""
