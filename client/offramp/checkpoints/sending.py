"""Uploads weights from the files that they are mapped from, with no buffer and no spool."""

from __future__ import annotations

import time
from typing import Any, Unpack

import msgspec

from offramp.config import names
from offramp.errors import ServerUnavailable
from offramp.remote.connection import Connection
from offramp.submit import arguments, once
from offramp.submit.arguments import ExportOptions
from offramp.transport.meter import Meter
from offramp.upload import delivery
from offramp.upload.spool.record import Phase, Record, cut
from offramp.upload.submission import Launch, Policy

_PATIENCE_SECONDS = 30.0


def push(
    connection: Connection,
    run: str,
    *,
    model: Any,
    args: Any,
    kwargs: Any,
    step: int | None,
    name: str,
    **options: Unpack[ExportOptions],
) -> str:
    """Returns the job's id once the server has it."""
    submission = Launch().submission(
        str(connection.address),
        run,
        Policy(),
        name=names.check_label("`name`", name),
        step=arguments.parse_step(step),
        pushed=True,
    )
    snapshot = once.snapshot(model, args, kwargs, options)
    submission = msgspec.structs.replace(submission, files=snapshot.extents)
    with Meter("reading", submission.size) as meter:
        chunks = cut(snapshot.extents, snapshot.read, meter.advance)
    _deliver(connection, Record(submission, Phase.WAITING, chunks), snapshot.read)
    return submission.job_id


def _deliver(connection: Connection, record: Record, read: delivery.Reader) -> None:
    moved = time.monotonic()

    def on_stored() -> None:
        nonlocal moved
        moved = time.monotonic()

    with Meter("uploading", record.submission.size) as meter:
        while True:
            try:
                return delivery.deliver(connection, record, read, meter.advance, on_stored)
            except ServerUnavailable as error:
                if time.monotonic() - moved > _PATIENCE_SECONDS:
                    advice = "The same command sends only what has not arrived."
                    raise ServerUnavailable(f"{error} {advice}") from None
                time.sleep(1)
