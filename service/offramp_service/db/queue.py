"""The queue, which DBOS keeps in our database.

A ticket is one entry of the queue: the id of a DBOS workflow. DBOS shares the workers between the
tokens, delivers a token's tickets by their turn, and delivers those of a dead worker again. A job's
row names its one valid ticket, so one that is delivered late or twice does no harm.
Besides the queue that all workers share, each pool of them has its own (see `jobs.pools`).
"""

from __future__ import annotations

import logging
import secrets
import time
from collections.abc import Callable, Collection, Sequence

import sqlalchemy as sa
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, WorkflowStatus, error

from offramp_service.db.outbox import ENDED, Outbox

_APPLICATION = "offramp"
_VERSION = "1"  # DBOS's default is a hash of the code, and would strand jobs at every upgrade.
_QUEUE = "exports"
_WORKFLOW = "export"
_POLL_SECONDS = 0.25


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """DBOS would log these as crashes."""
    if str(record.msg).startswith("DBOS failed to launch"):
        return False  # It raises the error too, and an outage is then waited out.
    # A worker that was frozen finds its ticket withdrawn.
    kind = record.exc_info[0] if record.exc_info else None
    return kind not in (
        error.DBOSNonExistentWorkflowError,
        error.DBOSWorkflowConflictIDError,
        error.DBOSWorkflowCancelledError,
        error.DBOSAwaitedWorkflowCancelledError,
    )


def _name(pool: str | None) -> str:
    return f"{_QUEUE}.{pool}" if pool else _QUEUE


class Queue:
    def __init__(self, engine: sa.Engine) -> None:
        self._url = engine.url.render_as_string(hide_password=False)
        self._client = DBOSClient(
            system_database_engine=engine,
            serializer=DBOSPortableJSONSerializer(),  # The default is pickle.
            application_name=_APPLICATION,
            lazy=True,
            retry_connection_errors=False,
        )
        self.outbox = Outbox(self._client, _VERSION)

    def migrate(self) -> None:
        DBOS.migrate(self._url)

    def enqueue(
        self, connection: sa.Connection, job_id: str, owner: str, turn: int, pool: str | None
    ) -> str:
        # DBOS breaks a tie in time by the id, and an older SQLite counts only whole seconds.
        ticket = f"{time.time_ns():016x}.{job_id}.{secrets.token_hex(6)}"
        self._client.enqueue_in_transaction(
            connection,
            {
                "workflow_name": _WORKFLOW,
                "queue_name": _name(pool),
                "workflow_id": ticket,
                "queue_partition_key": owner or "unknown",
                "priority": turn,
                "app_version": _VERSION,
            },
            job_id,
            ticket,
        )
        return ticket

    def resize(self, slots: int, pool: str) -> None:
        """Set how many tickets a process takes at once. DBOS has one figure for all of them."""
        # With a limit per partition, DBOS draws a token at random and then its first ticket.
        for name in (_name(None), _name(pool)):
            self._client.register_queue(
                name,
                worker_concurrency=slots,
                partition_worker_concurrency=slots,
                polling_interval_sec=_POLL_SECONDS,
            )

    def taken(self) -> dict[str, str | None]:
        """The tickets that workers have taken and not finished, each with its worker."""
        return {item.workflow_id: item.executor_id for item in self._list(["PENDING"])}

    def recover(self, dead_workers: Collection[str]) -> None:
        """Put their tickets back in their places. Only for a process that consumes."""
        DBOS.recover_workflows(list(dead_workers))

    def used(self, limit: int) -> list[str]:
        """Tickets that will not be delivered again. DBOS keeps them until they are forgotten."""
        return [item.workflow_id for item in self._list(ENDED, limit)]

    def forget(self, tickets: list[str]) -> None:
        self._client.delete_workflows(tickets)

    def withdraw(self, tickets: list[str]) -> None:
        self._client.cancel_workflows(tickets)

    def consume(self, worker_id: str, pool: str, handle: Callable[[str], None]) -> None:
        """Call `handle(ticket)` in a thread for each ticket that this process takes."""

        @DBOS.step(name="attempt")
        def attempt(ticket: str) -> None:
            handle(ticket)

        # The job's row has the cap on attempts. `job_id` is only the ticket's first holder, and
        # stays because stored tickets have both arguments.
        @DBOS.workflow(name=_WORKFLOW, max_recovery_attempts=None)
        def export(job_id: str, ticket: str) -> None:
            attempt(ticket)

        self.launch(worker_id, [_name(None), _name(pool)])

    def launch(self, executor: str, queues: Sequence[str] = ()) -> None:
        """Begin to take from these queues and the outbox's. A process does so only once."""
        self.outbox.register()
        logging.getLogger("dbos").addFilter(_is_worth_logging)
        DBOS(
            config={
                "name": _APPLICATION,
                "system_database_url": self._url,
                "sys_db_pool_size": 5,
                "sys_db_idle_transaction_timeout_sec": 10,
                "application_version": _VERSION,
                "executor_id": executor,
                "serializer": DBOSPortableJSONSerializer(),
                "run_migrations": False,
                "log_level": "ERROR",
            }
        )
        try:
            DBOS.listen_queues([*queues, *self.outbox.queues])
            DBOS.launch()
        except BaseException:
            DBOS.destroy(destroy_registry=True)
            raise

    def wake(self, pool: str) -> None:
        """Look for a ticket now."""
        DBOS.wake_queue(_name(pool))
        DBOS.wake_queue(_name(None))

    def stop_consuming(self) -> None:
        # Its threads may still be signing off spent tickets, and would report the stop as a crash.
        logging.getLogger("dbos").disabled = True
        DBOS.destroy()

    def _list(self, states: list[str], limit: int | None = None) -> list[WorkflowStatus]:
        return self._client.list_workflows(
            status=states, name=_WORKFLOW, limit=limit, load_input=False, load_output=False
        )
