"""Learns how a callback's exports end, on a thread, so that no step waits for the server."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from offramp.errors import OfframpError, WaitTimeout
from offramp.job import Job
from offramp.remote.status import JobState, JobStatus

log = logging.getLogger("offramp")

_TURN_SECONDS = 2.0


class Follower:
    """`on_success` is called on the thread, before a job counts as finished."""

    def __init__(self, on_success: Callable[[Job], object] | None) -> None:
        self._on_success = on_success
        self._open: list[Job] = []
        self._finished: queue.SimpleQueue[JobStatus] = queue.SimpleQueue()
        self._lock = threading.Lock()

    def add(self, job: Job) -> None:
        with self._lock:
            self._open.append(job)
            if len(self._open) == 1:
                threading.Thread(target=self._run, name="offramp-follower", daemon=True).start()

    def finished(self) -> Iterator[JobStatus]:
        """Those that have ended since the last call."""
        while not self._finished.empty():
            yield self._finished.get()

    def wait(self, seconds: float) -> int:
        """Returns how many jobs are still open."""
        deadline = time.monotonic() + seconds
        while self._open and time.monotonic() < deadline:
            time.sleep(0.05)
        return len(self._open)

    def _run(self) -> None:
        turn = 0
        while True:
            # A backlog's newest job overtakes the others, so both ends get their turns.
            turn += 1
            job = self._open[-(turn % 2)]
            with suppress(WaitTimeout):
                self._follow(job)
                with self._lock:
                    self._open.remove(job)
                    if not self._open:
                        return

    def _follow(self, job: Job) -> None:
        try:
            status = job.wait(_TURN_SECONDS)
        except WaitTimeout:
            raise
        except OfframpError as error:
            log.warning("Offramp: the outcome of job %s is not known. %s", job.id, error)
            return
        if self._on_success and status.state is JobState.SUCCEEDED and not status.removed:
            try:
                self._on_success(job)
            except Exception:
                log.exception("Offramp: job %s could not be registered. Training goes on.", job.id)
        self._finished.put(status)


def numbers_of(status: JobStatus) -> dict[str, float]:
    """For a logger. `offramp/proof` is 2 for `"trainer"`, 1 for `"rebuild"`, and else 0."""
    return {
        "offramp/step": status.step or 0,
        "offramp/succeeded": float(status.state is JobState.SUCCEEDED),
        "offramp/proof": float((None, "rebuild", "trainer").index(status.proof)),
        "offramp/seconds": sum(status.timings.values()),
    }


def texts_of(status: JobStatus) -> dict[str, str]:
    texts = {"job": status.id, "state": status.state.value, "location": status.location}
    texts["error"] = status.error.message if status.error else ""
    return {f"offramp/{name}": text for name, text in texts.items() if text}
