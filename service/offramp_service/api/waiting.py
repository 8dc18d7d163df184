"""WaitJob and WatchEvents, which hold no thread while they wait."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from offramp.v1 import export_pb2 as pb
from offramp_service.api import requests, responses
from offramp_service.api.routing import Rpc, ThreadPool
from offramp_service.api.scope import Scope
from offramp_service.backend import Backend
from offramp_service.base.errors import Outage
from offramp_service.db import events, records, schema
from offramp_service.db.model import Job
from offramp_service.db.signals import HAPPENED

_LOOK_SECONDS = 5
"""In case a signal was lost."""
_SILENCE_SECONDS = 15
"""Proxies end a stream that is quiet for long."""
_BATCH = 200


class Waiting:
    def __init__(self, backend: Backend, reads: ThreadPool) -> None:
        self._backend = backend
        self._reads = reads
        self._closing = False

    async def wait_job(self, call: Rpc[pb.WaitJobRequest]) -> pb.WaitJobResponse:
        request = await call.request()
        reference = requests.reference(request.job)
        deadline = time.monotonic() + requests.wait_seconds(request.timeout_seconds)
        # RUN@NAME is always a final job, so only an id is ever waited for.
        with self._pausing(reference) as pause:
            while True:
                job = await self._reads(self._look, reference)
                if job.state.is_final or time.monotonic() >= deadline or self._closing:
                    break
                await pause(deadline - time.monotonic())
        return pb.WaitJobResponse(job=responses.job(job, self._backend.storage))

    async def watch_events(self, call: Rpc[pb.WatchEventsRequest]) -> None:
        request = await call.request()
        run, cursor = request.run and requests.name(request.run), request.cursor
        last_sent = -math.inf
        with self._pausing(HAPPENED) as pause:
            while not self._closing:
                response = await self._reads(self._events, cursor, run, call.authenticate().scope)
                cursor = response.cursor
                if response.events or time.monotonic() - last_sent >= _SILENCE_SECONDS:
                    await call.send(response)
                    last_sent = time.monotonic()
                if not response.events:
                    await pause(_LOOK_SECONDS)
        raise Outage("The server is stopping.")

    @contextmanager
    def _pausing(self, topic: str) -> Iterator[Callable[[float], Awaitable[None]]]:
        """Gives a pause that ends early if there has been a signal since the last one."""
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        async def pause(seconds: float) -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(seconds, _LOOK_SECONDS)):
                    await changed.wait()
            changed.clear()

        signals = self._backend.database.signals
        with signals.listening(topic, lambda: loop.call_soon_threadsafe(changed.set)):
            yield pause

    def _events(self, after: str, run: str, scope: Scope) -> pb.WatchEventsResponse:
        column = schema.events.c.run
        conditions = [scope.holds_for(column), *([column == run] if run else [])]
        with self._backend.database.read() as tx:
            start, end = events.place(tx, after), events.newest(tx)
            found = events.between(tx, start.sequence, end.sequence, *conditions, limit=_BATCH)
            events.check(tx, start)  # Only now, since the janitor may have been at work.
        page = responses.fitting(responses.event(each, self._backend.storage) for each in found)
        return pb.WatchEventsResponse(events=page, cursor=page[-1].cursor if page else str(end))

    def close(self) -> None:
        """Answer every waiter now, so that none holds up the server's stop."""
        self._closing = True
        self._backend.database.signals.send_all()

    def _look(self, reference: str) -> Job:
        try:
            with self._backend.database.read() as tx:
                return records.resolve(tx, reference)
        except records.Removed as removed:
            return removed.job
