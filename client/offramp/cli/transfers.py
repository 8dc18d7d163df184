"""The commands that move bytes: artifacts from the server, and the spool to it."""

from __future__ import annotations

import sys
import time
from functools import partial
from pathlib import Path

import click

from offramp.cli import display, following, triton
from offramp.cli.options import json_option, server_options, with_client
from offramp.client import Client
from offramp.config import settings
from offramp.errors import AuthenticationError, ServerUnavailable, UsageError
from offramp.remote.connection import Connection
from offramp.remote.status import JobState
from offramp.transport.meter import Meter
from offramp.upload import flush as flushing
from offramp.upload.spool import Spool
from offramp.upload.spool.record import Phase, Record

_PATIENCE_SECONDS = 30.0
_HELD = f"Another process is sending it, and has made no progress for {_PATIENCE_SECONDS:g} s."


@click.command()
@click.argument("job")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
@click.option("--file", "names", multiple=True, help="Only this file. May be repeated.")
@click.option(
    "--layout",
    type=click.Choice(["flat", "triton"]),
    default="flat",
    help="With triton, FOLDER is a model repository, and the job becomes its run's next version.",
)
@click.option("--follow", is_flag=True, help="Keep FOLDER at RUN@ALIAS, until interrupted.")
@json_option
@with_client
def download(
    client: Client,
    job: str,
    folder: Path,
    names: tuple[str, ...],
    layout: str,
    follow: bool,
    as_json: bool,
) -> None:
    """Download a job's artifacts into FOLDER. Exits with 1 if the job failed, and has only some."""
    if follow and layout == "triton":
        following.follow(client, job, partial(triton.keep_newest, folder, names))
    elif follow:
        following.follow(client, job, following.Swapped(folder, names).deliver)
    run, _, alias = job.partition("@")
    find = {"best": client.best, "latest": client.latest}.get(alias)  # They warn of a missed one.
    found = find(run) if find else client.job(job)
    status = found.status()
    chosen = (
        triton.files(found, status, names)
        if layout == "triton"
        else names or tuple(status.artifacts)
    )
    if layout == "triton":
        paths = triton.add_version(found, folder, chosen)
    else:
        found.download(folder, names=chosen)
        paths = [folder / name for name in chosen]
    for warning in status.warnings:
        click.echo(f"Warning: {display.plain(warning, lines=True)}", err=True)
    if as_json:
        about = {"id": found.id, "state": status.state, "warnings": status.warnings}
        display.print_json(about | {"files": list(map(str, paths))})
    else:
        click.echo("\n".join(map(str, paths)))
    sys.exit(0 if names or status.state is JobState.SUCCEEDED else 1)


@click.command()
@json_option
@server_options
def flush(address: str | None, token: str | None, spool_dir: Path | None, as_json: bool) -> None:
    """Send the snapshots that wait in this node's spool, each to the server it was meant for.

    With an address, only those for that server. Exits with 1 if any of them is left.
    """
    spool = Spool(settings.spool_dir(spool_dir))
    spool.sweep()
    spool.forget_old_records()
    records = _unsent(spool)
    if address or settings.variable("OFFRAMP_ADDRESS"):
        connections = [Connection(address, token)]
    else:
        connections = [
            Connection(a, token) for a in sorted({r.submission.address for r in records})
        ]
        if len(connections) > 1 and connections[0].token:
            raise UsageError(
                "The spool has snapshots for several servers, and the token is for one. Choose "
                f"with --address: {', '.join(str(c.address) for c in connections)}."
            )

    errors: list[str] = []
    for connection in connections:
        try:
            errors += _send(connection, spool)
        except ServerUnavailable as error:
            errors.append(str(error))

    sent, left, troubled = [], [], bool(errors)
    for record in records:
        submission, now = record.submission, spool.get(record.submission)
        if not any(connection.address.is_same(submission.address) for connection in connections):
            click.echo(f"Left {submission.label}, which is for {submission.address}.", err=True)
        elif now is None or now.phase is Phase.KEPT:
            sent.append(submission.job_id)
        elif now.is_unsent or (now.outcome and now.outcome.state is JobState.FAILED):
            left.append(submission.job_id)
            if now.outcome or not troubled:
                errors.append(
                    f"{submission.label}: {now.outcome.message if now.outcome else _HELD}"
                )
    for message in errors:
        click.echo(display.plain(message), err=True)
    if as_json:
        display.print_json({"sent": sent, "left": left})
    else:
        click.echo(f"Sent {len(sent)} snapshot(s), {len(left)} left.")
    sys.exit(1 if left else 0)


def _unsent(spool: Spool) -> list[Record]:
    return [
        record
        for record in spool.records()
        if (record.is_unsent or record.phase is Phase.REJECTED) and not spool.is_abandoned(record)
    ]


def _send(connection: Connection, spool: Spool) -> list[str]:
    """Send all, and wait for those that a live uploader has, for as long as they move.

    Returns the server's reasons for denying any.
    """
    denied: dict[str, AuthenticationError] = {}
    records = [r for r in _unsent(spool) if connection.address.is_same(r.submission.address)]
    with Meter("uploading", sum(record.submission.size for record in records)) as meter:
        began = time.time()
        while records:
            denied |= flushing.flush(connection, spool, records, meter.advance)
            records = [record for record in records if record.submission.key not in denied]
            records = [now for r in records if (now := spool.get(r.submission)) and now.is_unsent]
            moved = max([began, *(spool.last_touched(record.submission) for record in records)])
            if time.time() - moved > _PATIENCE_SECONDS:
                break
            time.sleep(0.05 if records else 0)
    return list(dict.fromkeys(map(str, denied.values())))
