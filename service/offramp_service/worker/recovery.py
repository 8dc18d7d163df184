"""Sends this worker's heartbeats, and tells DBOS which workers have died."""

from __future__ import annotations

import math
import time
from collections.abc import Container, Mapping
from contextlib import suppress

from offramp_service.backend import Backend
from offramp_service.base.errors import Outage
from offramp_service.db.database import outages
from offramp_service.db.model import State
from offramp_service.jobs import lifecycle, pools, workers

_RESIZE_SECONDS = 20


class Recovery:
    def __init__(
        self, backend: Backend, me: workers.Identity, pool: pools.Pool, tickets: Container[str]
    ) -> None:
        """`tickets` holds, at any time, those that this worker is busy with."""
        self._database = backend.database
        self._lifecycle = backend.lifecycle
        self._me = me
        self._pool = pool
        self._tickets = tickets
        self._last_beat = -math.inf
        self._steady_since = math.inf
        self._suspects: set[str] = set()
        self._queue_slots = 0
        self._resized = -math.inf

    def join(self) -> None:
        if not self._database.is_shared:
            # We hold the data folder's lock, so whoever worked here before is dead.
            with self._database.write() as tx:
                for heartbeat in workers.heartbeats(tx):
                    workers.forget(tx, heartbeat.worker.id)
                pools.forget_all(tx)
        self.beat()
        self._resize_queue()

    def leave(self) -> None:
        with suppress(Outage), self._database.write() as tx:
            workers.forget(tx, self._me.id)

    def beat(self) -> None:
        with self._database.read() as tx:
            pools.announce(tx, self._pool)
            workers.beat(tx, self._me)
        now = time.monotonic()
        if now - self._last_beat > self._me.timeout_seconds / 2:
            self._steady_since = now
        self._last_beat = now

    def rescue(self) -> None:
        self._resize_queue()
        with outages():
            taken = self._database.queue.taken()
        with self._database.read() as tx:
            taken |= {job.ticket or "": job.worker for job in workers.running(tx)}
            heartbeats = workers.heartbeats(tx)
        # If our own heartbeats were interrupted, the same outage may have stopped the others'.
        # So nobody counts as dead until ours have been regular for a while.
        present = {each.worker.id for each in heartbeats if each.alive or not self._is_steady()}
        self._recover({ticket: worker for ticket, worker in taken.items() if worker not in present})
        # DBOS may list a ticket as ours that none of our threads is working on. That is normal
        # for a moment while it is delivered, so it is replaced only if it is still so next time.
        strays = {t for t, worker in taken.items() if worker == self._me.id} - {
            ticket for ticket in taken if ticket in self._tickets
        }
        self._replace(list(strays & self._suspects))
        self._suspects = strays
        self._recall_stranded()
        for heartbeat in heartbeats:
            if heartbeat.forgettable and self._is_steady():
                with self._database.write() as tx:
                    workers.forget(tx, heartbeat.worker.id)

    def _recall_stranded(self) -> None:
        with self._database.read() as tx:
            if not pools.stranded(tx):
                return
        with self._database.write() as tx:
            for job in pools.stranded(tx):
                tx.withdraw(job.ticket or "")
                lifecycle.enqueue(tx, job, pool=None, awaits_pool=False)

    def _is_steady(self) -> bool:
        now, timeout = time.monotonic(), self._me.timeout_seconds
        return now - self._steady_since > timeout and now - self._last_beat < timeout / 2

    def _recover(self, abandoned: Mapping[str, str | None]) -> None:
        if not abandoned:
            return
        with self._database.write() as tx:
            for ticket, worker in abandoned.items():
                job = lifecycle.holder(tx, ticket)
                if job and job.state is State.RUNNING and job.worker == worker:
                    why = f"The worker {worker} died in the stage {job.stage!r}."
                    self._lifecycle.lose_attempt(tx, job, why, is_recovered=True)
        with outages():
            self._database.queue.recover(set(filter(None, abandoned.values())))

    def _replace(self, tickets: list[str]) -> None:
        """Give new tickets to the jobs that still depend on these."""
        if not tickets:
            return
        with self._database.write() as tx:
            for ticket in tickets:
                if job := lifecycle.holder(tx, ticket):
                    lifecycle.enqueue(tx, job)
        with outages():
            self._database.queue.withdraw(tickets)

    def _resize_queue(self) -> None:
        with self._database.read() as tx:
            others = [each.worker.slots for each in workers.heartbeats(tx) if each.alive]
        slots = max([self._me.slots, *others])
        # Also now and then, since a restored database may not have this pool's queue.
        if slots != self._queue_slots or time.monotonic() - self._resized > _RESIZE_SECONDS:
            with outages():
                self._database.queue.resize(slots, self._me.pool)
            self._queue_slots, self._resized = slots, time.monotonic()
