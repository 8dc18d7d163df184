"""Posts every event to the operator's URLs, in the Standard Webhooks form and at least once."""

from __future__ import annotations

import hashlib
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime

import httpx
import msgspec
import sqlalchemy as sa
from standardwebhooks import Webhook

from offramp.remote import wire
from offramp_service.api import responses
from offramp_service.backend import Backend
from offramp_service.base import metrics
from offramp_service.base.errors import BadSetting, Outage
from offramp_service.base.logs import log
from offramp_service.base.settings import ServeSettings, spell, variable
from offramp_service.base.threads import Periodic, patiently
from offramp_service.db import events
from offramp_service.db.database import Transaction, outages
from offramp_service.db.outbox import Delivery
from offramp_service.db.schema import receivers
from offramp_service.db.signals import HAPPENED

_TIMEOUT_SECONDS = 15
_LONGEST_PAUSE = 3600
_OPEN_SECONDS = 60
_BATCH = 100


@contextmanager
def delivering(settings: ServeSettings, backend: Backend) -> Iterator[None]:
    """Enter it before the process's worker starts, which then launches DBOS for both."""
    queue, sender = backend.database.queue, _Sender(settings, backend)
    queue.outbox.serve(list(sender.urls), sender.attempt)
    patiently(sender.dispatch, settings.startup_seconds)

    def launch() -> None:
        with outages():
            queue.launch(f"webhooks-{secrets.token_hex(4)}")

    dispatcher = Periodic("webhooks", 1, sender.dispatch, rest=0.1)
    with ExitStack() as stack:
        if not settings.workers:
            patiently(launch, settings.startup_seconds)
            stack.callback(queue.stop_consuming)
        stack.enter_context(backend.database.signals.listening(HAPPENED, dispatcher.wake))
        dispatcher.start()
        stack.callback(dispatcher.stop)
        yield


class _Sender:
    def __init__(self, settings: ServeSettings, backend: Backend) -> None:
        assert settings.webhook_secret is not None
        urls = [each.get_secret_value() for each in settings.webhook]
        try:
            # A URL may hold a secret, so only its digest is stored and only its host is logged.
            self.urls = {hashlib.sha256(u.encode()).hexdigest()[:16]: httpx.URL(u) for u in urls}
            self._signer = Webhook(settings.webhook_secret.get_secret_value().strip())
        except httpx.InvalidURL:
            raise BadSetting(f"{spell('webhook')}: a URL is malformed.") from None
        except ValueError:
            raise BadSetting(f"{variable('webhook_secret')} is not base64.") from None
        self._http = httpx.Client(timeout=_TIMEOUT_SECONDS, limits=httpx.Limits())
        self._database = backend.database
        self._outbox = backend.database.queue.outbox
        self._storage = backend.storage
        self._patience = settings.event_seconds + _LONGEST_PAUSE
        self._opened = -float("inf")

    def dispatch(self) -> None:
        """Queue the new events, and another attempt for each that failed."""
        if time.monotonic() - self._opened > _OPEN_SECONDS:  # A restored database may lack them.
            with outages():
                self._outbox.open_queues()
            self._opened = time.monotonic()
        with self._database.read() as tx:
            newest, now, reached = events.newest(tx).sequence, tx.now, _reached(tx)
        with outages():
            ended = self._outbox.ended(now, self._patience)
        failed = [delivery for delivery, is_settled in ended.items() if not is_settled]
        if failed or any(reached.get(each) != newest for each in self.urls):
            with self._database.write() as tx:
                self._queue_new(tx)
                for delivery in failed:
                    again = delivery._replace(attempt=delivery.attempt + 1)
                    self._outbox.add(tx.connection, again, min(2**delivery.attempt, _LONGEST_PAUSE))
        if ended:
            with outages():
                self._outbox.forget(list(ended))

    def _queue_new(self, tx: Transaction) -> None:
        newest, reached = events.newest(tx).sequence, _reached(tx)
        for receiver in self.urls:
            found = events.between(tx, reached.get(receiver, newest), newest, limit=_BATCH)
            for event in found:
                self._outbox.add(tx.connection, Delivery(receiver, event.cursor.sequence))
            last = found[-1].cursor.sequence if found else newest
            tx.upsert(receivers, {"id": receiver, "sequence": last})

    def attempt(self, delivery: Delivery) -> bool:
        """Whether nothing more is to be done."""
        url = self.urls[delivery.receiver]
        try:
            with self._database.read() as tx:
                found = events.between(tx, delivery.sequence - 1, delivery.sequence, limit=1)
        except Outage:
            return False
        if not found:
            log.error("webhook given up", host=url.host, sequence=delivery.sequence)
            metrics.WEBHOOKS.labels("given_up").inc()
            return True
        if problem := self._post(url, found[0]):
            log.warning("webhook failed", host=url.host, attempt=delivery.attempt + 1, why=problem)
        metrics.WEBHOOKS.labels("failed" if problem else "delivered").inc()
        return not problem

    def _post(self, url: httpx.URL, stored: events.StoredEvent) -> str:
        event, now = wire.event(responses.event(stored, self._storage)), datetime.now(UTC)
        body = msgspec.json.encode({"type": event.type, "timestamp": event.time, "data": event})
        name = f"msg_{event.cursor}"
        headers = {
            "content-type": "application/json",
            "webhook-id": name,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(name, now, body.decode()),
        }
        try:
            with self._http.stream("POST", url, content=body, headers=headers) as response:
                return "" if response.is_success else f"HTTP {response.status_code}"
        except httpx.HTTPError as error:
            return type(error).__name__


def _reached(tx: Transaction) -> dict[str, int]:
    return {row.id: row.sequence for row in tx.execute(sa.select(receivers))}
