"""In the uploader: follows delivered jobs, so that a failure is logged though nobody polls."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections import OrderedDict
from contextlib import suppress

from offramp.errors import JobNotFound, OfframpError
from offramp.remote import wire
from offramp.remote.connection import Connection
from offramp.remote.status import JobState, JobStatus
from offramp.upload import messages
from offramp.upload.submission import Submission
from offramp.v1 import export_pb2 as pb

_PAUSE_SECONDS = 1.0
_CALL_SECONDS = 2.0
_UNFINISHED_PER_LOOK = 8
"""A long queue is polled in turns, so that a look costs the same however long it is."""
_ENDED = (pb.JOB_STATE_SUCCEEDED, pb.JOB_STATE_FAILED)


class Watcher:
    def __init__(self, connection: Connection, link: messages.Link) -> None:
        self._connection = connection
        self._link = link
        self._lock = threading.Lock()
        self._watched: OrderedDict[str, Submission] = OrderedDict()
        self._warnings: set[str] = set()
        self._is_answering = True

    def watch(self, submission: Submission) -> None:
        """Its first look is at once: the trainer may be about to end, and must hear any warning."""
        with self._lock:
            self._watched[submission.job_id] = submission
        if self._is_answering:
            try:
                self._ask(submission.job_id)
            except OfframpError:
                self._is_answering = False

    def run(self) -> None:
        while True:
            time.sleep(_PAUSE_SECONDS)
            self.look()

    def look(self) -> None:
        try:
            unfinished: dict[str, Submission] = {}
            while len(unfinished) < _UNFINISHED_PER_LOOK and (due := self._next()):
                if due.job_id in unfinished:
                    break
                if self._ask(due.job_id):
                    unfinished[due.job_id] = due
            if len(unfinished) == _UNFINISHED_PER_LOOK:
                self._look_at_the_newest({submission.run for submission in unfinished.values()})
        except OfframpError:
            self._is_answering = False
        else:
            self._is_answering = True

    def _next(self) -> Submission | None:
        with self._lock:
            submission = next(iter(self._watched.values()), None)
            if submission:
                self._watched.move_to_end(submission.job_id)
            return submission

    def _look_at_the_newest(self, runs: set[str]) -> None:
        """The server exports those first, and their turn to be polled may be far off."""
        for run in runs:
            request = pb.ListJobsRequest(
                run=run, states=_ENDED, newest_first=True, page_size=_UNFINISHED_PER_LOOK
            )
            for job in self._connection.call("ListJobs", request, _CALL_SECONDS).jobs:
                self._report(wire.job_status(job))

    def _ask(self, job_id: str) -> bool:
        """Whether the job has yet to end."""
        try:
            response = self._connection.call("GetJob", pb.GetJobRequest(job=job_id), _CALL_SECONDS)
        except JobNotFound:
            with suppress(JobNotFound):  # Unlike GetJob, this finds one that retention removed.
                request = pb.WaitJobRequest(job=job_id, timeout_seconds=0.001)
                removed = self._connection.call("WaitJob", request, _CALL_SECONDS).job
                self._report(dataclasses.replace(wire.job_status(removed), warnings=()))
            with self._lock:
                self._watched.pop(job_id, None)
            return False
        status = wire.job_status(response.job)
        self._report(status)
        return not status.state.is_final

    def _report(self, status: JobStatus) -> None:
        with self._lock:
            if (submission := self._watched.get(status.id)) is None:
                return
            if status.state.is_final:
                del self._watched[status.id]
                self._link.send(messages.Ended(status))
            if status.state is JobState.FAILED:
                text = f"{submission.label} FAILED. {status.error}"
                self._link.send(messages.Notice(text, is_error=True))
            for warning in status.warnings if submission.rank == 0 else ():
                if warning not in self._warnings:
                    self._warnings.add(warning)
                    self._link.send(messages.Notice(f"{submission.label}: {warning}"))
