"""Starts and stops the pieces of `offramp serve` and `offramp worker`."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from typing import NoReturn

from offramp_service.api.server import serving
from offramp_service.api.tokens import Tokens
from offramp_service.app.health import CHECK_SECONDS, Health
from offramp_service.backend import Backend, open_backend
from offramp_service.base import logs, metrics
from offramp_service.base.errors import BadSetting
from offramp_service.base.logs import log
from offramp_service.base.settings import ServeSettings, Settings, spell
from offramp_service.base.threads import Periodic
from offramp_service.db import records
from offramp_service.db.signals import UNTIDY
from offramp_service.web.server import showing
from offramp_service.webhooks import delivering
from offramp_service.worker.worker import Worker

_JANITOR_SECONDS = 1
_SCRATCH_SECONDS = 30
_PACKS_SECONDS = 300


def run(settings: Settings) -> NoReturn:
    """Serve until a signal comes or the database is upgraded. Raises if the start fails."""
    logs.configure(settings.log_level, settings.log_format)
    os.umask(0o077)
    if not isinstance(settings, ServeSettings):
        _check_lone_worker(settings)
    tokens = Tokens.load(settings) if isinstance(settings, ServeSettings) else None
    with open_backend(settings) as backend, ExitStack() as stack:
        health = Health(backend)
        stack.enter_context(_chores(backend, health))
        if settings.metrics_listen:
            port = metrics.serving(
                settings.metrics_listen, lambda: _backlog(backend), health.is_good
            )
            log.info("serving metrics", address=str(stack.enter_context(port)))
        asyncio.run(_serve(settings, backend, health, tokens))
    log.info("stopped")
    logging.shutdown()
    sys.stdout.flush()
    # Python would wait for every pool's threads, and one may hang on a database that is gone.
    os._exit(int(health.is_outdated))


async def _serve(
    settings: Settings, backend: Backend, health: Health, tokens: Tokens | None
) -> None:
    stop, hurry = asyncio.Event(), threading.Event()

    def on_signal() -> None:
        if stop.is_set():
            hurry.set()
        health.stopping = True
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)

    async with AsyncExitStack() as stack:
        address = None
        if tokens and isinstance(settings, ServeSettings):
            address = await stack.enter_async_context(
                serving(settings, backend, tokens, health.is_good)
            )
            if settings.webhook:
                stack.enter_context(delivering(settings, backend))
            if settings.web_listen:
                port = int(address.rpartition(":")[2])
                url = stack.enter_context(showing(settings, backend, tokens, port))
                log.info("serving the web page", url=url)
        if settings.workers:
            # The API outlasts the worker, so that those who wait hear how the last jobs ended.
            worker = Worker(settings, backend)
            await asyncio.to_thread(worker.start)
            stack.push_async_callback(asyncio.to_thread, worker.stop, hurry)
        if address:
            log.info("listening", address=address, storage=backend.storage.location(""))
        while not (stop.is_set() or health.is_outdated):
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), CHECK_SECONDS)
        if health.is_outdated:  # Its jobs could not be finished, so others will take them.
            hurry.set()
        log.info("stopping")


def _check_lone_worker(settings: Settings) -> None:
    if settings.database_url is None:
        raise BadSetting(
            f"A worker of its own needs PostgreSQL: set {spell('database_url')} as the API has it. "
            "With SQLite, `offramp serve --workers N` runs the workers."
        )
    if settings.workers == 0:
        raise BadSetting(f"{spell('workers')} must be 1 or more for a worker.")


@contextmanager
def _chores(backend: Backend, health: Health) -> Iterator[None]:
    janitor = Periodic(
        "janitor", _JANITOR_SECONDS, backend.janitor.sweep, rest=_JANITOR_SECONDS / 2
    )
    others = [
        Periodic("health", CHECK_SECONDS, health.check),
        Periodic("scratch", _SCRATCH_SECONDS, backend.scratch.sweep),
        Periodic("packs", _PACKS_SECONDS, backend.janitor.shrink_packs),
    ]
    with ExitStack() as stack:
        stack.enter_context(backend.database.signals.listening(UNTIDY, janitor.wake))
        for chore in (janitor, *others):
            chore.start()
            stack.callback(chore.stop)
        yield


def _backlog(backend: Backend) -> tuple[dict[str, int], float]:
    with backend.database.read() as tx:
        counts, waited = records.backlog(tx)
    return {state.value: count for state, count in counts.items()}, waited
