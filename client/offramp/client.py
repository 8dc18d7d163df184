"""Finds jobs and runs. Needs no torch."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

from offramp.config import names, settings
from offramp.errors import AuthenticationError, ServerUnavailable, WaitTimeout
from offramp.job import Job
from offramp.remote import wire
from offramp.remote.connection import Connection
from offramp.remote.status import JobStatus, RunStatus, WorkerStatus
from offramp.upload.delivery import Progress
from offramp.upload.flush import flush
from offramp.upload.spool import Spool
from offramp.upload.spool.record import Record, in_memory
from offramp.v1 import export_pb2 as pb

_PAGE_SIZE = 200
_UNFINISHED = (pb.JOB_STATE_PENDING, pb.JOB_STATE_QUEUED, pb.JOB_STATE_RUNNING)


class Client:
    """Finds the jobs and runs of one server, and the jobs that wait for it on this node.

    A client needs no torch, connects on first use, and can be pickled. Each method that asks the
    server raises `ServerUnavailable` if it does not answer, and `AuthenticationError` if it does
    not accept the token.

    Args:
        address: The server, as `HOST:PORT`, or `grpcs://HOST:PORT` for TLS. The default is
            `OFFRAMP_ADDRESS`, else `127.0.0.1:50051`.
        token: The default is `OFFRAMP_TOKEN`, else the token of a server on this machine.
        spool_dir: The folder in which this node's snapshots wait, as given to `Exporter`.

    Raises:
        UsageError: The address or the token is malformed.
    """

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
        """The server's address."""
        return str(self._connection.address)

    def job(self, id: str) -> Job:
        """Look up one job.

        Args:
            id: A job's id, or `RUN@best`, `RUN@latest` or `RUN@ALIAS`.

        Returns:
            The job that `id` names now. The handle stays with that job if the alias moves.

        Raises:
            JobNotFound: Neither the server nor this node's spool has such a job.
        """
        return self._job(self._job(id).status().id)

    def jobs(self, run: str | None = None) -> list[Job]:
        """List the jobs that the server has.

        Args:
            run: Only those of this run. The default is all runs.

        Returns:
            The jobs in order of submission, without dry runs.
        """
        return [self._job(status.id) for status in self.statuses(run)]

    def statuses(
        self, run: str | None = None, *, newest_first: bool = False
    ) -> Iterator[JobStatus]:
        """List the statuses of the server's jobs, in far fewer calls than asking each job.

        Args:
            run: Only those of this run. The default is all runs.
            newest_first: Reverse the order of submission.

        Returns:
            An iterator that asks for one page at a time.
        """
        run = "" if run is None else names.check_run(run)
        request = pb.ListJobsRequest(run=run, newest_first=newest_first, page_size=_PAGE_SIZE)
        for page in self._pages("ListJobs", request):
            yield from map(wire.job_status, page.jobs)

    def unsent(self, run: str | None = None) -> list[JobStatus]:
        """List the jobs that are still on this node. This needs no server.

        Args:
            run: Only those of this run. The default is all runs.

        Returns:
            Their statuses, in order of submission.
        """
        return [record.status() for record in self._unsent(run)]

    def latest(self, run: str, wait: float | None = None) -> Job:
        """Find a run's newest export.

        Args:
            run: The run's name.
            wait: First give the run's unfinished jobs this many seconds, and send those that wait
                in this node's spool.

        Returns:
            The successful job that was submitted last.

        Raises:
            JobNotFound: No job of the run has succeeded.
        """
        return self._find(run, "latest", wait)

    def best(self, run: str, wait: float | None = None) -> Job:
        """Find a run's best export.

        Args:
            run: The run's name.
            wait: As for `latest`.

        Returns:
            The successful job with the best value of the monitored metric.

        Raises:
            JobNotFound: The run monitors no metric, or no successful job has it.
        """
        return self._find(run, "best", wait)

    def runs(self) -> list[RunStatus]:
        """List the server's runs.

        Returns:
            Each run's policy, job counts and aliases, in order of name.
        """
        pages = self._pages("ListRuns", pb.ListRunsRequest(page_size=_PAGE_SIZE))
        return [wire.run_status(run) for page in pages for run in page.runs]

    def workers(self) -> list[WorkerStatus]:
        """List the server's workers.

        Returns:
            Those that were heard from lately, with their jobs and library versions.
        """
        response = self._connection.call("ListWorkers", pb.ListWorkersRequest())
        return [wire.worker_status(worker) for worker in response.workers]

    def delete_alias(self, run: str, alias: str) -> None:
        """Remove an alias. Its job stays, unless retention now removes it.

        Args:
            run: The run's name.
            alias: The part of `RUN@ALIAS` after the `@`.

        Raises:
            JobNotFound: The run has no such alias.
        """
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
            record.submission.key: record
            for record in (*buffered, *spooled)
            if record.is_unsent
            and not record.submission.dry_run
            and run in (None, record.submission.run)
            and self._connection.address.is_same(record.submission.address)
        }
        return sorted(found.values(), key=lambda record: record.submission.submitted_ns)


def _until(deadline: float) -> Progress:
    def progress(count: int) -> None:
        if not count and time.monotonic() > deadline:
            raise WaitTimeout

    return progress
