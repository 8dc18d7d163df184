"""WaitJob, which holds no thread while it waits."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from offramp.v1 import export_pb2 as pb
from offramp_service.api import requests, responses
from offramp_service.api.routing import Rpc, ThreadPool
from offramp_service.backend import Backend
from offramp_service.db import records
from offramp_service.db.model import Job

_LOOK_SECONDS = 5
"""In case a signal was lost."""


class Waiting:
    def __init__(self, backend: Backend, reads: ThreadPool) -> None:
        self._backend = backend
        self._reads = reads
        self._closing = False

    async def wait_job(self, call: Rpc[pb.WaitJobRequest]) -> pb.WaitJobResponse:
        request = await call.request()
        reference = requests.reference(request.job)
        loop = asyncio.get_running_loop()
        deadline = loop.time() + requests.wait_seconds(request.timeout_seconds)
        changed = asyncio.Event()
        signals = self._backend.database.signals
        # RUN@NAME is always a final job, so only an id is ever waited for.
        with signals.listening(reference, lambda: loop.call_soon_threadsafe(changed.set)):
            while True:
                changed.clear()
                job = await self._reads(self._look, reference)
                if job.state.is_final or loop.time() >= deadline or self._closing:
                    break
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(min(deadline, loop.time() + _LOOK_SECONDS)):
                        await changed.wait()
        return pb.WaitJobResponse(job=responses.job(job, self._backend.storage))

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
