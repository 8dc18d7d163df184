"""How a callback's exports end, for the trainer's logger and for MLflow.

During training the uploader asks the server, and a process of its own registers: gRPC calls on a
thread of the trainer's would disturb its forked DataLoader workers.
"""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from contextlib import suppress

from offramp.errors import OfframpError
from offramp.job import Job
from offramp.remote.status import JobState, JobStatus

log = logging.getLogger("offramp")


class Follower:
    """`on_success` is called on a thread, for one job after another."""

    def __init__(self, on_success: Callable[[Job], object] | None) -> None:
        self._on_success = on_success
        self._open: dict[str, Job] = {}
        self._thread = futures.ThreadPoolExecutor(1, "offramp-registry")
        self._pending: list[futures.Future[None]] = []
        self._finished: list[JobStatus] = []

    def add(self, job: Job) -> None:
        self._open[job.id] = job

    def hear(self, statuses: Iterable[JobStatus]) -> None:
        for status in statuses:
            if job := self._open.pop(status.id, None):
                self._finished.append(status)
                if self._on_success and status.state is JobState.SUCCEEDED and not status.removed:
                    self._pending.append(self._thread.submit(self._follow_up, job))

    def take_finished(self) -> list[JobStatus]:
        finished, self._finished = self._finished, []
        return finished

    def wait(self, seconds: float) -> int:
        """Once training has ended, ask the server. Returns how many jobs are still not done."""
        deadline = time.monotonic() + seconds
        for job in list(self._open.values()):
            with suppress(OfframpError):
                self.hear([job.wait(max(0, deadline - time.monotonic()))])
        _, late = futures.wait(self._pending, max(0, deadline - time.monotonic()))
        self._pending = [each for each in late if not each.cancel()]
        return len(self._open) + len(late)

    def _follow_up(self, job: Job) -> None:
        try:
            if self._on_success:
                self._on_success(job)
        except Exception as error:
            log.error("Offramp: job %s could not be registered. %s", job.id, error)


def numbers_of(status: JobStatus) -> dict[str, float]:
    """For a logger. `offramp/proof` is 2 for `"trainer"`, 1 for `"rebuild"`, and else 0."""
    return {
        "offramp/step": status.step or 0,
        "offramp/succeeded": float(status.state is JobState.SUCCEEDED),
        "offramp/proof": float((None, "rebuild", "trainer").index(status.proof)),
        "offramp/seconds": sum(status.timings.values()),
        **{f"offramp/{name}": score for name, score in scores_of(status).items()},
        **({"offramp/promoted": float(status.decision.moved)} if status.decision else {}),
    }


def scores_of(status: JobStatus) -> dict[str, float]:
    """As `FORMAT/NAME`, in the characters that every logger takes."""
    return {
        metric_name(f"{format}/{name}"): score
        for format, own in status.scores.items()
        for name, score in own.items()
    }


def metric_name(name: str) -> str:
    return re.sub(r"[^\w ./-]", "_", name)


def texts_of(status: JobStatus) -> dict[str, str]:
    texts = {"job": status.id, "state": status.state.value, "location": status.location}
    texts["error"] = status.error.message if status.error else ""
    texts["promotion"] = status.decision.reason if status.decision else ""
    return {f"offramp/{name}": text for name, text in texts.items() if text}
