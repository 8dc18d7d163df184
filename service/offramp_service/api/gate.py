"""Decides what a token may ask and see. Every request and response passes here, from any door.

It goes by the messages' fields, and not by the calls, so a new call is covered as it is.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import Message

from offramp.v1 import export_pb2 as pb
from offramp_service.api import requests
from offramp_service.api.tokens import Caller, Role
from offramp_service.base.errors import Forbidden, NotFound
from offramp_service.base.logs import log
from offramp_service.db import records
from offramp_service.db.database import Database

_READING = ("Get", "List", "Read", "Wait", "Watch")
_UPLOADING = ("FindMissingChunks", "PutChunk")


def method_of(request: Message) -> str:
    return str(request.DESCRIPTOR.name).removesuffix("Request")


def role_for(method: str) -> Role:
    return Role.READ if method.startswith(_READING) else Role.NAMED


class Gate:
    def __init__(self, database: Database) -> None:
        self._database = database

    def admit(self, caller: Caller, request: Message) -> None:
        """Raise unless the token has the call's role, and every run that the request names."""
        caller.require(role_for(method_of(request)))
        if not caller.scope.is_limited:
            return
        runs = list(_runs_in(request))
        if reference := getattr(request, "job", ""):
            run, at, _ = requests.reference(reference).partition("@")
            if at:
                runs.append(run)
            elif not self._has_job(caller, reference):
                raise NotFound(f"There is no job {reference}.")
        for run in runs:
            if not caller.scope.has(run):
                raise Forbidden(
                    f"This token is limited to the runs {', '.join(caller.scope.patterns or ())}, "
                    f"and {requests.quote(run)} is not among them."
                )

    def release(self, caller: Caller, response: Message) -> None:
        """A list narrows its own query. One that forgot to would fail here, and show nothing."""
        if caller.scope.is_limited and not all(map(caller.scope.has, _runs_in(response))):
            raise RuntimeError(f"A {response.DESCRIPTOR.name} holds a run that its token lacks.")

    def _has_job(self, caller: Caller, job_id: str) -> bool:
        with self._database.read() as tx:
            job = records.find(tx, job_id) or records.in_history(tx, job_id)
        return job is not None and caller.scope.has(job.run)


def note_change(caller: Caller, request: Message, door: str) -> None:
    """Log who did it, after a call that has changed something."""
    method = method_of(request)
    if role_for(method) is Role.READ or method in _UPLOADING:
        return
    if isinstance(request, pb.PruneRunRequest) and not request.job_ids:
        return
    names = ("job", "job_id", "alias", "pinned")
    fields: dict[str, Any] = {n: getattr(request, n) for n in names if hasattr(request, n)}
    if run := next(_runs_in(request), None):
        fields["run"] = run
    log.info("changed", call=method, by=caller.label, through=door, **fields)


def _runs_in(message: Message) -> Iterator[str]:
    if isinstance(message, pb.Run):
        yield message.name
    for field, value in message.ListFields():
        if field.name == "run":
            yield value
        elif field.message_type and field.message_type.name in _WITH_RUNS:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _runs_in(inner)


def _leads_to_run(message: Any) -> bool:
    inner = (field.message_type for field in message.fields if field.message_type)
    is_own = message.name == "Run" or "run" in message.fields_by_name
    return is_own or any(map(_leads_to_run, inner))


_WITH_RUNS = {n for n, each in pb.DESCRIPTOR.message_types_by_name.items() if _leads_to_run(each)}
