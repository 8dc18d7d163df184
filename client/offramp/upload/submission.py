"""What the trainer says about a snapshot: its job, run, step, metrics and files."""

from __future__ import annotations

import math
import time
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from msgspec import Struct

from offramp.remote.status import JobError, JobState, JobStatus
from offramp.snapshot.format.description import Extent

_EPOCH = datetime.fromtimestamp(0, UTC)


class Policy(Struct, frozen=True):
    monitor: str | None = None
    mode: Literal["min", "max"] = "min"
    keep_best: int | None = None
    keep_last: int | None = None

    def loss(self, metrics: Mapping[str, float]) -> float | None:
        """The monitored value, signed so that less is better. None where it cannot be ranked."""
        value = metrics.get(self.monitor, math.nan) if self.monitor else math.nan
        return None if math.isnan(value) else value if self.mode == "min" else -value


class Part(Struct, frozen=True):
    """One rank's share in a sharded job."""

    rank: int
    world_size: int
    nonce: str


class Submission(Struct, frozen=True):
    job_id: str
    address: str
    run: str
    submitted_ns: int
    name: str = ""
    step: int | None = None
    metrics: dict[str, float] = {}
    policy: Policy = Policy()
    part: Part | None = None
    files: dict[str, Extent] = {}
    dry_run: bool = False
    keep_local: int = 0
    local_only: bool = False

    @property
    def rank(self) -> int:
        return self.part.rank if self.part else 0

    @property
    def key(self) -> str:
        """Unique on a node, where several ranks may hold parts of one job."""
        return f"{self.job_id}.{self.rank}"

    @property
    def size(self) -> int:
        return max((extent.start + extent.size for extent in self.files.values()), default=0)

    @property
    def label(self) -> str:
        step = "" if self.step is None else f", step {self.step}"
        return f"job {self.job_id} (run {self.run}{step})"

    def status(self, state: JobState, error: JobError | None = None) -> JobStatus:
        return JobStatus(
            id=self.job_id,
            run=self.run,
            state=state,
            stage="upload",
            name=self.name,
            step=self.step,
            metrics=self.metrics,
            error=error,
            submitted_at=_EPOCH + timedelta(microseconds=self.submitted_ns // 1000),
        )


class Launch:
    """Makes the submissions of one exporter in one process, and so decides their order."""

    def __init__(self) -> None:
        self._last_ns = 0

    def submission(self, address: str, run: str, policy: Policy, **fields: Any) -> Submission:
        # Strictly rising, even if the clock is set back: it is what orders a run's jobs.
        self._last_ns = max(time.time_ns(), self._last_ns + 1000)
        job_id = uuid.uuid4().hex[:24]
        return Submission(job_id, address, run, self._last_ns, policy=policy, **fields)
