"""What the trainer says about a snapshot: its job, run, step, metrics and files."""

from __future__ import annotations

import math
import time
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from offramp.config import direction
from offramp.config.direction import Mode
from offramp.config.promotion import Promotion
from offramp.remote.status import JobError, JobState, JobStatus
from offramp.snapshot.format.description import Extent
from offramp.transport.protocol import PROTOCOL

_EPOCH = datetime.fromtimestamp(0, UTC)


class Policy(Struct, frozen=True):
    monitor: str | None = None
    mode: Mode = "min"
    keep_best: int | None = None
    keep_last: int | None = None
    skip_superseded: bool = False
    mode_is_guessed: bool = False

    def directed(self, trainers: Mode | None = None) -> Policy:
        """For a user who gave no mode: the trainer's, else that of the metric's name.

        A trainer's may be only its default, so it is a guess where the name contradicts it.
        """
        named = direction.of_name(self.monitor) if self.monitor else "min"
        is_clear = len({trainers, named} - {None}) == 1 or not self.monitor
        return structs.replace(self, mode=trainers or named or "min", mode_is_guessed=not is_clear)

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
    launch: str = ""
    first_step: int | None = None
    """The step with which the launch began."""
    pushed: bool = False
    boot: str = ""
    uptime_ns: int = 0
    """When it was taken, by the clock that began with `boot` and that nobody can set."""
    is_witness: bool = False
    """Whether later jobs may need this one for their proof."""
    protocol: int = 1
    """What its server must speak."""
    diverged: bool = False
    """Whether its weights hold NaN, which the uploader finds out."""
    promotion: Promotion | None = None

    def age(self) -> float:
        """The seconds since it was taken, even if the node's clock has been set meanwhile."""
        if self.boot and self.boot == _boot():
            return max(0, _uptime_ns() - self.uptime_ns) / 1e9
        return max(0, time.time_ns() - self.submitted_ns) / 1e9

    @property
    def taken_ns(self) -> int:
        """Orders a node's snapshots, even if its clock was set between two launches."""
        is_of_this_boot = self.boot and self.boot == _boot()
        return _booted_ns() + self.uptime_ns if is_of_this_boot else self.submitted_ns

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
        self._id = uuid.uuid4().hex[:16]
        self._last_ns = self._last_uptime_ns = 0
        self._first_step: int | None = None
        self._last_step: int | None = None

    def submission(self, address: str, run: str, policy: Policy, **fields: Any) -> Submission:
        # It keeps rising even if the clock is set back: it is what orders a launch's jobs.
        now_ns, uptime_ns = time.time_ns(), _uptime_ns()
        if now_ns < self._last_ns + 1000:
            now_ns = self._last_ns + max(1000, uptime_ns - self._last_uptime_ns)
        self._last_ns = now_ns
        self._last_uptime_ns = uptime_ns
        if (step := fields.get("step")) is not None and not fields.get("dry_run"):
            self._reach(step)
        return Submission(
            uuid.uuid4().hex[:24],
            address,
            run,
            self._last_ns,
            policy=policy,
            launch=self._id,
            first_step=self._first_step,
            boot=_boot(),
            uptime_ns=uptime_ns,
            protocol=PROTOCOL,
            **fields,
        )

    def begin_at(self, step: int) -> None:
        """Become another launch, which starts from the weights of this step."""
        self._id, self._first_step, self._last_step = uuid.uuid4().hex[:16], step, step

    def go_back(self, step: int) -> None:
        """Stay this launch, though the next submission has the weights of that earlier step."""
        self._last_step = step

    def _reach(self, step: int) -> None:
        if self._first_step is None or self._last_step is None:
            self._first_step = step
        elif max(step, self._first_step) < self._last_step:
            # One exporter can outlive a training, as in a notebook whose cell is run again.
            self.begin_at(step)
        self._last_step = step


@cache
def _boot() -> str:
    """Names this boot of this node. Empty where that is not known."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


@cache
def _booted_ns() -> int:
    return time.time_ns() - _uptime_ns()


def _uptime_ns() -> int:
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) if _boot() else 0
