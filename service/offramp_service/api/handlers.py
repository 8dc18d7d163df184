"""The calls that move no files. Each blocks, and so runs in a thread pool."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from google.protobuf.message import Message

from offramp.transport.protocol import PROTOCOL
from offramp.v1 import export_pb2 as pb
from offramp_service.api import requests, responses
from offramp_service.api.tokens import Caller, Role
from offramp_service.backend import Backend
from offramp_service.base.errors import Outage
from offramp_service.base.settings import ServeSettings
from offramp_service.base.versions import versions
from offramp_service.blobs import announcements, chunks
from offramp_service.db import records
from offramp_service.db.database import Transaction
from offramp_service.db.model import Job
from offramp_service.jobs import lifecycle, pools, receipts, submission, workers
from offramp_service.runs import aliases, listing, marks, removal


class Handlers:
    def __init__(self, settings: ServeSettings, backend: Backend) -> None:
        self._settings = settings
        self._database = backend.database
        self._storage = backend.storage
        self._lifecycle = backend.lifecycle
        self._guard = backend.guard
        self._janitor = backend.janitor

    def get_server_info(self, request: pb.GetServerInfoRequest, caller: Caller) -> Message:
        with self._database.read() as tx:
            now = responses.time(tx.now)
        return pb.GetServerInfoResponse(
            protocol=PROTOCOL,
            versions=versions(),
            limits=requests.LIMITS,
            time=now,
            role=caller.role.name.lower(),
        )

    def find_missing_chunks(self, request: pb.FindMissingChunksRequest, caller: Caller) -> Message:
        digests = requests.digests(request.digests)
        with self._database.write() as tx:
            missing = chunks.missing(tx, digests, caller.holder)
            chunks.lease(
                tx, chunks.known_to(tx, caller.holder, digests), self._settings.lease_seconds
            )
        return pb.FindMissingChunksResponse(missing=map(responses.digest, missing))

    def create_job(self, request: pb.CreateJobRequest, caller: Caller) -> Message:
        new = submission.Upload(
            requests.job_id(request.job_id),
            requests.spec(request.spec),
            requests.part(request),
            caller.identity,
            caller.role is Role.CODE,
            *requests.upload_record(request),
            caller.holder,
        )
        seconds = self._settings.shard_timeout_seconds
        answer = self._guard.change(lambda tx: submission.submit(tx, self._lifecycle, new, seconds))
        if isinstance(answer, Job):
            receipts.keep(self._database, self._storage, answer, new)
            return pb.CreateJobResponse(job=self._show(answer))
        if self._storage.folder:
            lease_seconds = self._settings.lease_seconds
            announcements.announce(
                self._database, self._storage, new.job_id, new.part, lease_seconds
            )
        return pb.CreateJobResponse(missing=map(responses.digest, answer))

    def get_job(self, request: pb.GetJobRequest, _: Caller) -> Message:
        with self._database.read() as tx:
            job = _find(tx, request.job)
        return pb.GetJobResponse(job=self._show(job))

    def list_jobs(self, request: pb.ListJobsRequest, caller: Caller) -> Message:
        run = request.run and requests.name(request.run)
        states = requests.states(request.states)
        after = requests.position(request.page_token)
        size = requests.page_size(request.page_size)
        with self._database.read() as tx:
            jobs = records.page(
                tx,
                run,
                states,
                request.newest_first,
                after,
                size + 1,
                with_history=request.include_removed,
                among=caller.scope.holds_for,
            )
        response = pb.ListJobsResponse(jobs=responses.fitting(map(self._show, jobs[:size])))
        if len(jobs) > len(response.jobs):
            last = jobs[len(response.jobs) - 1]
            response.next_page_token = requests.page_token(last.submit_micros, last.id)
        return response

    def cancel_job(self, request: pb.CancelJobRequest, _: Caller) -> Message:
        with self._database.write() as tx:
            job = self._lifecycle.cancel(tx, _find(tx, request.job))
        return pb.CancelJobResponse(job=self._show(job))

    def retry_job(self, request: pb.RetryJobRequest, caller: Caller) -> Message:
        with self._database.write() as tx:
            job = _find(tx, request.job)
            submission.check_code(job.has_code, caller.role is Role.CODE)
            return pb.RetryJobResponse(job=self._show(lifecycle.retry(tx, job)))

    def get_job_logs(self, request: pb.GetJobLogsRequest, _: Caller) -> Message:
        with self._database.read() as tx:
            job = _find(tx, request.job)
            return pb.GetJobLogsResponse(text=records.read_log(tx, job.id))

    def delete_job(self, request: pb.DeleteJobRequest, _: Caller) -> Message:
        with self._curating() as tx:
            removal.delete(tx, _find(tx, request.job))
        return pb.DeleteJobResponse()

    def pin_job(self, request: pb.PinJobRequest, _: Caller) -> Message:
        with self._curating() as tx:
            job = _find(tx, request.job)
            return pb.PinJobResponse(job=self._show(marks.pin(tx, job, request.pinned)))

    def set_alias(self, request: pb.SetAliasRequest, caller: Caller) -> Message:
        alias, reason = requests.alias(request.alias), requests.reason(request.reason)
        with self._curating() as tx:
            job = aliases.give(tx, _find(tx, request.job), alias, caller.label, reason)
            return pb.SetAliasResponse(job=self._show(job))

    def roll_back_alias(self, request: pb.RollBackAliasRequest, caller: Caller) -> Message:
        run, alias = requests.name(request.run), requests.alias(request.alias)
        seen, reason = request.job_id, requests.reason(request.reason)
        with self._curating() as tx:
            job = aliases.roll_back(tx, run, alias, seen, caller.label, reason)
            return pb.RollBackAliasResponse(job=self._show(job))

    def list_alias_moves(self, request: pb.ListAliasMovesRequest, _: Caller) -> Message:
        run, alias = requests.name(request.run), requests.alias(request.alias)
        with self._database.read() as tx:
            _find(tx, f"{run}@{alias}")
            moves = aliases.history(tx, run, alias)
        return pb.ListAliasMovesResponse(moves=map(responses.move, moves))

    def delete_alias(self, request: pb.DeleteAliasRequest, _: Caller) -> Message:
        with self._curating() as tx:
            aliases.delete(tx, requests.name(request.run), requests.alias(request.alias))
        return pb.DeleteAliasResponse()

    def prune_run(self, request: pb.PruneRunRequest, _: Caller) -> Message:
        run = requests.name(request.run)
        policy = requests.policy(request.policy) if request.HasField("policy") else None
        if request.job_ids:
            with self._curating() as tx:
                jobs = removal.prune(tx, run, policy, set(request.job_ids))
        else:
            with self._database.read() as tx:
                jobs = removal.prunable(tx, run, policy)
        return pb.PruneRunResponse(job_ids=[job.id for job in jobs])

    def list_runs(self, request: pb.ListRunsRequest, caller: Caller) -> Message:
        after = requests.position(request.page_token)
        size = requests.page_size(request.page_size)
        with self._database.read() as tx:
            found = listing.page(tx, after[1] if after else "", size + 1, caller.scope.holds_for)
        response = pb.ListRunsResponse(runs=responses.fitting(map(responses.run, found[:size])))
        if len(found) > len(response.runs):
            response.next_page_token = requests.page_token(0, response.runs[-1].name)
        return response

    def list_workers(self, request: pb.ListWorkersRequest, caller: Caller) -> Message:
        with self._database.read() as tx:
            running = [job for job in workers.running(tx) if caller.scope.has(job.run)]
            heartbeats = [each for each in workers.heartbeats(tx) if not each.forgettable]
            known = pools.known(tx)
        return pb.ListWorkersResponse(
            workers=[responses.worker(each, running) for each in heartbeats],
            pools=map(responses.pool, known.values()),
        )

    @contextmanager
    def _curating(self) -> Iterator[Transaction]:
        """For a change of what is protected, which only the storage can keep past a restore.

        It is decided on an up-to-date database, and stored before the answer. While the storage
        is down it is made all the same, and the janitor stores it later.
        """
        with suppress(Outage):
            self._guard.catch_up()
        with self._database.write() as tx:
            yield tx
        with suppress(Outage):
            self._janitor.write_pointers()

    def _show(self, job: Job) -> pb.Job:
        return responses.job(job, self._storage)


def _find(tx: Transaction, reference: str) -> Job:
    return records.resolve(tx, requests.reference(reference))
