"""Sends what waits in a spool from the calling process, with no uploader."""

from __future__ import annotations

from collections.abc import Iterable

from offramp.errors import AuthenticationError
from offramp.remote.connection import Connection
from offramp.upload import delivery
from offramp.upload.spool import Spool, budget
from offramp.upload.spool.index import Index
from offramp.upload.spool.record import Phase, Record


def flush(
    connection: Connection, spool: Spool, records: Iterable[Record], progress: delivery.Progress
) -> dict[str, AuthenticationError]:
    """Send each of these that no other process is sending, even if it was rejected before.

    Returns the keys of those that the token may not send, which hold up no others.
    """
    index, denied = Index(spool), {}
    for record in records:
        if entry := spool.claim(record.submission):
            with entry:
                if entry.record.phase is Phase.REJECTED:
                    entry.update(phase=Phase.WAITING, outcome=None)
                if entry.record.phase is Phase.WAITING:
                    try:
                        delivery.send_entry(connection, entry, progress)
                    except AuthenticationError as error:
                        denied[record.submission.key] = error
            if entry.record.phase is Phase.KEPT:
                index.refresh()
                index.reread(record.submission.key)
                budget.trim_kept(index, record.submission)
    return denied
