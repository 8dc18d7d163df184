"""Deliveries of webhooks, which DBOS keeps in our database, in a queue for each receiver.

One workflow is one attempt. The next is queued with a delay, so waiting holds no thread.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import sqlalchemy as sa
from dbos import DBOS, DBOSClient, EnqueueOptions

_WORKFLOW = "webhook"
_AT_ONCE = 4
_POLL_SECONDS = 0.25
_LOST_SECONDS = 45
"""An attempt that takes this long has died with its process."""
_BATCH = 200
ENDED = ["SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]


class Delivery(NamedTuple):
    receiver: str
    sequence: int
    attempt: int = 0

    def __str__(self) -> str:
        return ".".join(map(str, self))

    @staticmethod
    def parse(text: str) -> Delivery:
        receiver, sequence, attempt = text.split(".")
        return Delivery(receiver, int(sequence), int(attempt))


class Outbox:
    def __init__(self, client: DBOSClient, version: str) -> None:
        self._client = client
        self._version = version
        self._handle: Callable[[Delivery], bool] | None = None
        self.queues: list[str] = []

    def serve(self, receivers: Sequence[str], handle: Callable[[Delivery], bool]) -> None:
        """Once this process consumes, call `handle`, which says whether the delivery is settled."""
        self.queues, self._handle = list(map(_queue, receivers)), handle

    def register(self) -> None:
        """Before DBOS is launched."""

        @DBOS.workflow(name=_WORKFLOW)
        def webhook(delivery: str) -> bool:
            return self._handle is not None and self._handle(Delivery.parse(delivery))

    def open_queues(self) -> None:
        for name in self.queues:
            self._client.register_queue(
                name, worker_concurrency=_AT_ONCE, polling_interval_sec=_POLL_SECONDS
            )

    def add(self, connection: sa.Connection, delivery: Delivery, delay: float = 0) -> None:
        options: EnqueueOptions = {
            "workflow_name": _WORKFLOW,
            "queue_name": _queue(delivery.receiver),
            "workflow_id": str(delivery),
            "app_version": self._version,
        }
        if delay:
            options["delay_seconds"] = delay
        self._client.enqueue_in_transaction(connection, options, str(delivery))

    def ended(self, now: float, patience: float) -> dict[Delivery, bool]:
        """The attempts that are over, each with whether its delivery is settled.

        So is one that nobody has taken for `patience` seconds: its webhook was removed.
        """

        def before(seconds: float) -> str:
            return datetime.fromtimestamp(max(0, now - seconds), UTC).isoformat()

        find = partial(self._client.list_workflows, name=_WORKFLOW, limit=_BATCH, load_input=False)
        finished = find(status=ENDED)
        lost = find(status="PENDING", dequeued_before=before(_LOST_SECONDS))
        stale = find(status="ENQUEUED", end_time=before(patience))
        settled = {each.workflow_id: each.output is True for each in (*finished, *lost)}
        settled |= {each.workflow_id: True for each in stale}
        return {Delivery.parse(name): value for name, value in settled.items()}

    def forget(self, deliveries: Sequence[Delivery]) -> None:
        self._client.delete_workflows(list(map(str, deliveries)))


def _queue(receiver: str) -> str:
    return f"webhooks.{receiver}"
