"""Finds jobs and runs. Needs no torch."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

from offramp import names, settings, wire
from offramp.connection import Connection
from offramp.errors import AuthenticationError, ServerUnavailable, WaitTimeout
from offramp.job import Job
from offramp.status import JobStatus, RunStatus, WorkerStatus
from offramp.upload.delivery import Progress
from offramp.upload.flush import flush
from offramp.upload.record import Record, in_memory
from offramp.upload.spool import Spool
from offramp.v1 import export_pb2 as pb

_PAGE_SIZE = 200
_UNFINISHED = (pb.JOB_STATE_PENDING, pb.JOB_STATE_QUEUED, pb.JOB_STATE_RUNNING)


class Client:
    """A view of one server, and of what waits for it in this node's spool."""

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        spool_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._connection = Connection(address, token)
        self._spool = Spool(settings.spool_dir(spool_dir))

    def __repr__(self) -> str:
        return f"Client({self.address!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._connection.close()

    @property
    def address(self) -> str:
        return str(self._connection.address)

    def job(self, id: str) -> Job:
        """The job with this id, or that `RUN@best`, `RUN@latest` or `RUN@ALIAS` names now."""
        return self._job(self._job(id).status().id)

    def jobs(self, run: str | None = None) -> list[Job]:
        """The jobs that the server has, of one run or of all, in order of submission."""
        return [self._job(status.id) for status in self.statuses(run)]

    def statuses(
        self, run: str | None = None, *, newest_first: bool = False
    ) -> Iterator[JobStatus]:
        """Like `jobs`, but with every status, in few calls."""
        run = "" if run is None else names.check_run(run)
        request = pb.ListJobsRequest(run=run, newest_first=newest_first, page_size=_PAGE_SIZE)
        for page in self._pages("ListJobs", request):
            yield from map(wire.job_status, page.jobs)

    def unsent(self, run: str | None = None) -> list[JobStatus]:
        """The jobs that are still on this node, in order of submission."""
        return [record.status() for record in self._unsent(run)]

    def latest(self, run: str, wait: float | None = None) -> Job:
        """The successful job submitted last. Unfinished jobs first get `wait` seconds."""
        return self._find(run, "latest", wait)

    def best(self, run: str, wait: float | None = None) -> Job:
        """The successful job with the best monitored metric. See `latest` for `wait`."""
        return self._find(run, "best", wait)

    def runs(self) -> list[RunStatus]:
        pages = self._pages("ListRuns", pb.ListRunsRequest(page_size=_PAGE_SIZE))
        return [wire.run_status(run) for page in pages for run in page.runs]

    def workers(self) -> list[WorkerStatus]:
        response = self._connection.call("ListWorkers", pb.ListWorkersRequest())
        return [wire.worker_status(worker) for worker in response.workers]

    def delete_alias(self, run: str, alias: str) -> None:
        self._connection.call("DeleteAlias", pb.DeleteAliasRequest(run=run, alias=alias))

    def _job(self, id: str) -> Job:
        return Job(id, self._connection, self._spool)

    def _pages(self, method: str, request: Any) -> Iterator[Any]:
        while True:
            page = self._connection.call(method, request)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def _find(self, run: str, alias: str, wait: float | None) -> Job:
        names.check_run(run)
        deadline = time.monotonic() + (wait or 0)
        while time.monotonic() < deadline:
            with suppress(ServerUnavailable, WaitTimeout):
                if self._advance(run, deadline):
                    break
            time.sleep(0.05)
        return self.job(f"{run}@{alias}")

    def _advance(self, run: str, deadline: float) -> bool:
        """Wait a while for the run's unfinished jobs. True if there were none."""
        if unsent := self._unsent(run):
            # Their uploader may be gone, and then nobody else would send them.
            with suppress(AuthenticationError):
                flush(self._connection, self._spool, unsent, _until(deadline))
        request = pb.ListJobsRequest(run=run, states=_UNFINISHED, newest_first=True, page_size=1)
        for job in self._connection.call("ListJobs", request).jobs:
            self._job(job.id).wait(max(0.0, deadline - time.monotonic()))
            return False
        return not unsent and not self._unsent(run)

    def _unsent(self, run: str | None) -> list[Record]:
        buffered = list(in_memory.values())
        spooled = [r for r in self._spool.records() if not self._spool.is_abandoned(r)]
        found = {
            record.ticket.key: record
            for record in (*buffered, *spooled)
            if record.is_unsent
            and not record.ticket.dry_run
            and run in (None, record.ticket.run)
            and self._connection.address.is_same(record.ticket.address)
        }
        return sorted(found.values(), key=lambda record: record.ticket.submitted_ns)


def _until(deadline: float) -> Progress:
    def progress(count: int) -> None:
        if not count and time.monotonic() > deadline:
            raise WaitTimeout

    return progress
