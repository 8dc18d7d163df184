"""Finds jobs and runs. Needs no torch."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, Literal, Self

from offramp.config import names, settings
from offramp.errors import (
    JobNotFound,
    ServerUnavailable,
    UsageError,
    WaitTimeout,
)
from offramp.job import Job
from offramp.remote import following, wire
from offramp.remote.connection import Connection
from offramp.remote.status import AliasMove, Event, JobState, JobStatus, RunStatus, WorkerStatus
from offramp.upload.delivery import Progress
from offramp.upload.flush import flush
from offramp.upload.spool import Spool
from offramp.upload.spool.record import Record, in_memory
from offramp.upload.submission import Policy
from offramp.v1 import export_pb2 as pb

log = logging.getLogger("offramp")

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
        self, run: str | None = None, *, newest_first: bool = False, include_removed: bool = False
    ) -> Iterator[JobStatus]:
        """List the statuses of the server's jobs, in far fewer calls than asking each job.

        Args:
            run: Only those of this run. The default is all runs.
            newest_first: Reverse the order of submission.
            include_removed: Also list the jobs that retention removed, with their steps and
                metrics but no files.

        Returns:
            An iterator that asks for one page at a time.
        """
        run = "" if run is None else names.check_run(run)
        listed = self._listed(run=run, newest_first=newest_first, include_removed=include_removed)
        yield from map(wire.job_status, listed)

    def unsent(self, run: str | None = None) -> list[JobStatus]:
        """List the jobs that are still on this node. This needs no server.

        Args:
            run: Only those of this run. The default is all runs.

        Returns:
            Their statuses, in order of submission.
        """
        return [record.status() for record in self._unsent(run)]

    def latest(self, run: str, wait: float | None = None) -> Job:
        """Find a run's newest export, and log a warning if a newer job failed or has not ended.

        Args:
            run: The run's name.
            wait: First give the run's unfinished jobs this many seconds, and send those that wait
                in this node's spool.

        Returns:
            The successful job that was submitted last. A diverged one only if all are.

        Raises:
            JobNotFound: No job of the run has succeeded.
        """
        job = self._find(run, "latest", wait)
        with suppress(JobNotFound):  # Retention has just removed it for a newer one.
            self._warn_of_newer(job.status())
        return job

    def best(self, run: str, wait: float | None = None) -> Job:
        """Find a run's best export, and log a warning if a better job failed or has not ended.

        Args:
            run: The run's name.
            wait: As for `latest`.

        Returns:
            The successful job with the best value of the monitored metric.

        Raises:
            JobNotFound: The run monitors no metric, or no successful job has it.
        """
        job = self._find(run, "best", wait)
        with suppress(JobNotFound):  # Retention has just removed it for a better one.
            self._warn_of_better(job.status())
        return job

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

    def events(self, run: str | None = None, *, after: str | None = None) -> Iterator[Event]:
        """Follow jobs' outcomes and the moves of `best`, `latest` and aliases, as they happen.

        Args:
            run: Only those of this run. The default is all runs.
            after: The `cursor` of the last event that you have handled, or `"oldest"` for all that
                the server still has. The default is to begin now.

        Returns:
            An iterator without end. It waits through any outage, and misses and repeats nothing.

        Raises:
            RequestRejected: Events after that cursor are no longer kept, or the server's database
                was restored. The iterator can raise it too.
        """
        run = "" if run is None else names.check_run(run)
        return following.follow(self._connection, run, after or "")

    def rollback(self, run: str, alias: str, *, reason: str = "") -> Job:
        """Give an alias back to its previous holder. Calling again goes further back.

        Args:
            run: The run's name.
            alias: The part of `RUN@ALIAS` after the `@`.
            reason: For the alias's history.

        Returns:
            The job that has the alias now.

        Raises:
            JobNotFound: The run has no such alias.
            RequestRejected: No job had it before, or that job is gone.
        """
        holder = self.job(f"{names.check_run(run)}@{alias}").id
        request = pb.RollBackAliasRequest(run=run, alias=alias, job_id=holder, reason=reason)
        return self._job(self._connection.call("RollBackAlias", request).job.id)

    def history(self, run: str, alias: str) -> list[AliasMove]:
        """List an alias's last 100 moves.

        Args:
            run: The run's name.
            alias: The part of `RUN@ALIAS` after the `@`.

        Returns:
            The moves, oldest first, each with who made it and why.

        Raises:
            JobNotFound: The run has no such alias.
        """
        request = pb.ListAliasMovesRequest(run=run, alias=alias)
        return list(map(wire.alias_move, self._connection.call("ListAliasMoves", request).moves))

    def delete_alias(self, run: str, alias: str) -> None:
        """Remove an alias and its history. Retention may remove its last two jobs a week later.

        Args:
            run: The run's name.
            alias: The part of `RUN@ALIAS` after the `@`.

        Raises:
            JobNotFound: The run has no such alias.
        """
        self._connection.call("DeleteAlias", pb.DeleteAliasRequest(run=run, alias=alias))

    def prune(
        self,
        run: str,
        confirm: Callable[[list[JobStatus]], bool],
        *,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        keep_best: int | None = None,
        keep_last: int | None = None,
    ) -> list[JobStatus]:
        """Apply one policy to all of a run's exports, whatever policy and launch they came from.

        The newest always stays, and so does whatever a pin or an alias protects.

        Args:
            run: The run's name.
            confirm: Called with the jobs that would go, if there are any. They are removed only
                if it returns True.
            monitor: The metric that `keep_best` goes by. The default is the run's.
            mode: Whether `"min"` or `"max"` of it is better. The default is the run's.
            keep_best: How many of the best exports to keep.
            keep_last: How many of the newest exports to keep. With neither count, the run's hold.

        Returns:
            The jobs that were removed, as they were before.

        Raises:
            JobNotFound: There is no such run.
            UsageError: An argument is wrong, or another `monitor` comes without its `mode`.
        """
        names.check_run(run)
        own = self._run(run)
        if mode not in ("min", "max") and (mode is not None or monitor not in (None, own.monitor)):
            raise UsageError(f'`mode` must be "min" or "max", for {monitor or own.monitor!r}.')
        if keep_best is None and keep_last is None:
            keep_best, keep_last = own.keep_best, own.keep_last
        else:
            keep_best = names.check_count("keep_best", keep_best, least=1)
            keep_last = names.check_count("keep_last", keep_last, least=1)
        policy = pb.Policy(
            monitor=monitor or own.monitor,
            mode=pb.MODE_MAX if (mode or own.mode) == "max" else pb.MODE_MIN,
            keep_best=keep_best,
            keep_last=keep_last,
            mode_is_guessed=mode is None and own.mode_is_guessed,
        )

        def ask(jobs: list[JobStatus]) -> set[str]:
            request = pb.PruneRunRequest(run=run, policy=policy, job_ids=[job.id for job in jobs])
            return set(self._connection.call("PruneRun", request).job_ids)

        ids = ask([])
        surplus = [status for status in self.statuses(run) if status.id in ids]
        if not (surplus and confirm(surplus)):
            return []
        removed: set[str] = set()
        for start in range(0, len(surplus), _PAGE_SIZE):  # Each call holds up the server's writes.
            removed |= ask(surplus[start : start + _PAGE_SIZE])
        return [status for status in surplus if status.id in removed]

    def _job(self, id: str) -> Job:
        return Job(id, self._connection, self._spool)

    def _listed(self, page_size: int = _PAGE_SIZE, **fields: Any) -> Iterator[pb.Job]:
        for page in self._pages("ListJobs", pb.ListJobsRequest(page_size=page_size, **fields)):
            yield from page.jobs

    def _warn_of_newer(self, found: JobStatus) -> None:
        states = (*_UNFINISHED, pb.JOB_STATE_FAILED, pb.JOB_STATE_SUCCEEDED)
        listed = self._listed(1, run=found.run, states=states, newest_first=True)
        # What is still on this node is usually newer than all that the server has.
        for other in (*map(wire.job_status, islice(listed, 1)), *self.unsent(found.run)[-1:]):
            if other.id != found.id and (other.state is not JobState.SUCCEEDED or other.diverged):
                _warn("latest", found, "older", other)
                return

    def _warn_of_better(self, found: JobStatus) -> None:
        run = self._run(found.run)
        policy = Policy(run.monitor, "max" if run.mode == "max" else "min")
        listed = self._listed(run=run.name, states=(*_UNFINISHED, pb.JOB_STATE_FAILED))
        others = (found, *map(wire.job_status, listed), *self.unsent(run.name))
        ranked = [(loss, job) for job in others if (loss := policy.loss(job.metrics)) is not None]
        better = min(ranked, key=lambda each: each[0], default=(0, found))[1]
        if better.id != found.id and run.monitor:
            score = f", with {run.monitor} {better.metrics[run.monitor]:g},"
            _warn("best", found, "worse", better, score)

    def _run(self, name: str) -> RunStatus:
        if (run := next((each for each in self.runs() if each.name == name), None)) is None:
            raise JobNotFound(f"There is no run {name!r}.")
        return run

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
            flush(self._connection, self._spool, unsent, _until(deadline))
        for job in self._listed(1, run=run, states=_UNFINISHED, newest_first=True):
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
        return sorted(found.values(), key=lambda record: record.submission.taken_ns)


def _warn(alias: str, found: JobStatus, fault: str, other: JobStatus, detail: str = "") -> None:
    state = "diverged" if other.state is JobState.SUCCEEDED else other.state
    log.warning(
        "Offramp: the %s export of the run %s is %s. It may be %s than you expect, since %s is "
        "%s.%s",
        *(alias, found.run, _label(found), fault, _label(other) + detail, state),
        f" {other.error.message}" if other.error else "",
    )


def _label(status: JobStatus) -> str:
    return f"job {status.id}" + ("" if status.step is None else f" (step {status.step})")


def _until(deadline: float) -> Progress:
    def progress(count: int) -> None:
        if not count and time.monotonic() > deadline:
            raise WaitTimeout

    return progress
