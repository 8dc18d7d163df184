"""In the uploader: follows delivered jobs, so that a failure is logged though nobody polls."""

from __future__ import annotations

import time

from offramp import wire
from offramp.connection import Connection
from offramp.errors import JobNotFound, OfframpError
from offramp.status import JobState
from offramp.upload import messages
from offramp.upload.ticket import Ticket
from offramp.v1 import export_pb2 as pb

_PAUSE_SECONDS = 1.0
_UNFINISHED_PER_LOOK = 8
"""Jobs end roughly in order, so a long queue need not be polled in full."""


class Watcher:
    def __init__(self, connection: Connection, link: messages.Link) -> None:
        self._connection = connection
        self._link = link
        self._watched: dict[str, Ticket] = {}
        self._warnings: set[str] = set()

    def watch(self, ticket: Ticket) -> None:
        self._watched[ticket.job_id] = ticket

    def run(self) -> None:
        while True:
            time.sleep(_PAUSE_SECONDS)
            self.look()

    def look(self) -> None:
        unfinished = 0
        for ticket in list(self._watched.values()):
            try:
                response = self._connection.call("GetJob", pb.GetJobRequest(job=ticket.job_id), 2)
            except JobNotFound:
                self._watched.pop(ticket.job_id, None)
                continue
            except OfframpError:
                return
            status = wire.job_status(response.job)
            if not status.state.is_final:
                unfinished += 1
                if unfinished == _UNFINISHED_PER_LOOK:
                    return
            elif self._watched.pop(ticket.job_id, None):
                if status.state is JobState.FAILED:
                    text = f"{ticket.label} FAILED. {status.error}"
                    self._link.send(messages.Notice(text, is_error=True))
                for warning in status.warnings if ticket.rank == 0 else ():
                    if warning not in self._warnings:
                        self._warnings.add(warning)
                        self._link.send(messages.Notice(f"{ticket.label}: {warning}"))
