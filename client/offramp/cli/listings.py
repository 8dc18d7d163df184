"""The commands that list jobs, runs and workers."""

from __future__ import annotations

import dataclasses
import itertools
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

import click
from rich.console import RenderableType
from rich.live import Live
from rich.text import Text

from offramp.cli import display
from offramp.cli.options import json_option, with_client
from offramp.client import Client
from offramp.errors import OfframpError, ServerUnavailable
from offramp.remote.status import Event, JobState, JobStatus

_WATCH_SECONDS = 1.0


@click.command("list")
@click.argument("run", required=False)
@click.option("--last", type=click.IntRange(min=1), metavar="N", help="Only the newest N.")
@click.option("--watch", is_flag=True, help="Keep the list current until interrupted.")
@json_option
@with_client
def list_jobs(
    client: Client, run: str | None, last: int | None, watch: bool, as_json: bool
) -> None:
    """List jobs in order of submission, with those that are still in this node's spool."""
    if watch:
        with suppress(KeyboardInterrupt):
            _watch(client, run, last, as_json)
    elif as_json:
        display.print_json(_statuses(client, run, last))
    else:
        display.console().print(_table(client, run, last))


def _statuses(client: Client, run: str | None, last: int | None) -> list[JobStatus]:
    found = {status.id: status for status in client.unsent(run)}
    found |= {s.id: s for s in itertools.islice(client.statuses(run, newest_first=True), last)}
    ordered = sorted(
        found.values(), key=lambda s: s.submitted_at.timestamp() if s.submitted_at else 0
    )
    return ordered[-last:] if last else ordered


def _table(client: Client, run: str | None, last: int | None) -> RenderableType:
    statuses = _statuses(client, run, last)
    best = {summary.aliases.get("best") for summary in client.runs()}
    marked = [
        dataclasses.replace(s, aliases=("best", *s.aliases)) if s.id in best else s
        for s in statuses
    ]
    return display.jobs_table(marked, with_run=run is None) if marked else Text("No jobs.")


def _watch(client: Client, run: str | None, last: int | None, as_json: bool) -> None:
    console = display.console()
    if console.is_terminal and not as_json:
        with Live(console=console, auto_refresh=False) as live:
            for _ in _moments(client, run):
                try:
                    view = _table(client, run, last or max(1, console.height - 2))
                except ServerUnavailable as error:
                    view = Text(display.plain(str(error)))
                live.update(view, refresh=True)
    seen: dict[str, object] = {}  # Into a pipe, each change goes as it happens.
    outcomes: set[tuple[str, JobState, object]] = set()
    for ended in _moments(client, run):
        statuses = [s for s in ended if (s.id, s.state, s.finished_at) not in outcomes]
        with suppress(ServerUnavailable):
            statuses += _statuses(client, run, last)
        for status in statuses:
            outcomes.add((status.id, status.state, status.finished_at))
            if seen.get(status.id) != (now := (status.state, status.stage, status.attempts)):
                seen[status.id] = now
                line = f"{status.id}  {status.run}  {status.step}  {display.state(status)}"
                click.echo(display.json_line(status) if as_json else display.plain(line))


def _moments(client: Client, run: str | None) -> Iterator[list[JobStatus]]:
    """At once after an event, with the jobs that have ended. For their stages, each second too."""
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()

    def listen() -> None:
        while True:
            with suppress(OfframpError):  # The list that follows has the same trouble, and says so.
                for event in client.events(run):
                    events.put(event)
            time.sleep(_WATCH_SECONDS)

    threading.Thread(target=listen, daemon=True).start()
    yield []
    while True:
        found = []
        with suppress(queue.Empty):
            found.append(events.get(timeout=_WATCH_SECONDS))
            found += [events.get() for _ in range(events.qsize())]
        yield [event.job for event in found if event.job and not event.alias]


@click.command()
@json_option
@with_client
def runs(client: Client, as_json: bool) -> None:
    """List runs."""
    found = client.runs()
    if as_json:
        display.print_json(found)
        return
    table = display.table(
        {
            "run": run.name,
            "jobs": ", ".join(f"{n} {state.lower()}" for state, n in run.job_counts.items()),
            "monitor": f"{run.monitor} ({run.mode})" if run.monitor else "",
            "keeps": ", ".join(
                f"{which} {count}"
                for which, count in (("best", run.keep_best), ("last", run.keep_last))
                if count is not None
            ),
            "aliases": " ".join(f"@{alias}" for alias in run.aliases),
            "last submitted": display.moment(run.last_submitted_at),
        }
        for run in found
    )
    display.console().print(table if found else "No runs.")


@click.command()
@json_option
@with_client
def workers(client: Client, as_json: bool) -> None:
    """List the workers: who is alive, and on what."""
    found = client.workers()
    if as_json:
        display.print_json(found)
        return
    table = display.table(
        {
            "worker": worker.id,
            "host": worker.host,
            "state": "lost" if not worker.alive else "busy" if worker.job_ids else "idle",
            "jobs": " ".join(worker.job_ids),
            "python": worker.versions.get("python", ""),
            "torch": worker.versions.get("torch", ""),
            "last seen": display.moment(worker.last_seen_at),
        }
        for worker in found
    )
    display.console().print(table if found else "No workers.")
