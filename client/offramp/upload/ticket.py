"""What travels with a snapshot on the training node, and which snapshots may be given up."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Literal

from msgspec import Struct

from offramp.snapshot.description import Extent
from offramp.status import JobError, JobState, JobStatus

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


class Ticket(Struct, frozen=True):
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


def expendable(tickets: Iterable[Ticket]) -> list[Ticket]:
    """The snapshots that a budget may claim, oldest first: all but each run's newest and best."""
    tickets = sorted(tickets, key=lambda ticket: ticket.submitted_ns)
    series: dict[tuple[object, ...], list[Ticket]] = defaultdict(list)
    for ticket in tickets:
        series[ticket.address, ticket.run, ticket.rank, ticket.dry_run, ticket.local_only].append(
            ticket
        )
    protected = set()
    for members in series.values():
        newest = members[-1]
        protected.add(newest.job_id)
        losses = [(newest.policy.loss(t.metrics), t.submitted_ns, t.job_id) for t in members]
        if ranked := [entry for entry in losses if entry[0] is not None]:
            protected.add(min(ranked)[2])
    return [ticket for ticket in tickets if ticket.job_id not in protected]
