"""In the uploader: follows delivered jobs, so that a failure is logged though nobody polls."""

from __future__ import annotations

import time

from offramp.errors import JobNotFound, OfframpError
from offramp.remote import wire
from offramp.remote.connection import Connection
from offramp.remote.status import JobState
from offramp.upload import messages
from offramp.upload.submission import Submission
from offramp.v1 import export_pb2 as pb

_PAUSE_SECONDS = 1.0
_UNFINISHED_PER_LOOK = 8
"""Jobs end roughly in order, so a long queue need not be polled in full."""


class Watcher:
    def __init__(self, connection: Connection, link: messages.Link) -> None:
        self._connection = connection
        self._link = link
        self._watched: dict[str, Submission] = {}
        self._warnings: set[str] = set()

    def watch(self, submission: Submission) -> None:
        self._watched[submission.job_id] = submission

    def run(self) -> None:
        while True:
            time.sleep(_PAUSE_SECONDS)
            self.look()

    def look(self) -> None:
        unfinished = 0
        for submission in list(self._watched.values()):
            try:
                response = self._connection.call(
                    "GetJob", pb.GetJobRequest(job=submission.job_id), 2
                )
            except JobNotFound:
                self._watched.pop(submission.job_id, None)
                continue
            except OfframpError:
                return
            status = wire.job_status(response.job)
            if not status.state.is_final:
                unfinished += 1
                if unfinished == _UNFINISHED_PER_LOOK:
                    return
            elif self._watched.pop(submission.job_id, None):
                if status.state is JobState.FAILED:
                    text = f"{submission.label} FAILED. {status.error}"
                    self._link.send(messages.Notice(text, is_error=True))
                for warning in status.warnings if submission.rank == 0 else ():
                    if warning not in self._warnings:
                        self._warnings.add(warning)
                        self._link.send(messages.Notice(f"{submission.label}: {warning}"))
