"""Follows a server's events through any outage."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from offramp.errors import ServerUnavailable
from offramp.remote import wire
from offramp.remote.connection import Connection
from offramp.remote.status import Event
from offramp.v1 import export_pb2 as pb

_PAUSE_SECONDS = 0.5


def follow(connection: Connection, run: str, cursor: str) -> Iterator[Event]:
    """Not a generator itself, so that "from now on" means the moment of this call."""
    request = pb.WatchEventsRequest(run=run, cursor=cursor)
    responses = connection.stream("WatchEvents", request)
    if (first := next(responses, None)) is None:
        raise ServerUnavailable(f"The server at {connection.address} ended the stream.")

    def events(responses: Iterator[pb.WatchEventsResponse]) -> Iterator[Event]:
        while True:
            with suppress(ServerUnavailable):
                for response in responses:
                    yield from map(wire.event, response.events)
                    request.cursor = response.cursor
            time.sleep(_PAUSE_SECONDS)
            responses = connection.stream("WatchEvents", request)

    return events(chain([first], responses))
