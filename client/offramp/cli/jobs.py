"""The commands that act on one job."""

from __future__ import annotations

import math
import sys
import time
from contextlib import suppress

import click

from offramp.cli import display
from offramp.cli.options import json_option, with_client
from offramp.client import Client
from offramp.errors import ServerUnavailable, WaitTimeout
from offramp.job import Job
from offramp.remote.status import JobState, JobStatus

job_argument = click.argument("job")


@click.command()
@job_argument
@json_option
@with_client
def status(client: Client, job: str, as_json: bool) -> None:
    """Show a job. Exits with 1 if it has failed."""
    found = client.job(job).status()
    display.show(found, as_json=as_json)
    sys.exit(1 if found.state is JobState.FAILED else 0)


@click.command()
@job_argument
@click.option("--timeout", type=click.FloatRange(min=0), help="Give up after this many seconds.")
@json_option
@with_client
def wait(client: Client, job: str, timeout: float | None, as_json: bool) -> None:
    """Wait until a job ends. Exits with 0 only if it succeeded."""
    finish(client.job(job), timeout, as_json=as_json)


def finish(job: Job, timeout: float | None, *, as_json: bool) -> None:
    final = _follow(job, timeout)
    display.show(final, as_json=as_json)
    sys.exit(0 if final.state is JobState.SUCCEEDED else 1)


def _follow(job: Job, timeout: float | None) -> JobStatus:
    errors = display.console(stderr=True)
    if not errors.is_terminal:
        return job.wait(timeout)
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    with errors.status("") as spinner:
        while time.monotonic() < deadline:
            with suppress(WaitTimeout):
                return job.wait(0.25)
            with suppress(ServerUnavailable):
                spinner.update(display.state(job.status()))
    raise WaitTimeout(f"Job {job.id} did not end within {timeout} s.")


@click.command()
@job_argument
@json_option
@with_client
def logs(client: Client, job: str, as_json: bool) -> None:
    """Print what a job's process printed."""
    found = client.job(job)
    if as_json:
        display.print_json({"id": found.id, "text": found.logs()})
    else:
        click.echo(display.plain(found.logs(), lines=True), nl=False)


@click.command()
@job_argument
@json_option
@with_client
def cancel(client: Client, job: str, as_json: bool) -> None:
    """Stop a job. One that has ended stays as it is."""
    display.show(client.job(job).cancel(), as_json=as_json)


@click.command()
@job_argument
@json_option
@with_client
def retry(client: Client, job: str, as_json: bool) -> None:
    """Queue a failed or cancelled job again."""
    display.show(client.job(job).retry(), as_json=as_json)


@click.command()
@job_argument
@with_client
def pin(client: Client, job: str) -> None:
    """Protect a job from retention and deletion."""
    found = client.job(job)
    found.pin()
    click.echo(f"Pinned {display.plain(found.id)}.")


@click.command()
@job_argument
@with_client
def unpin(client: Client, job: str) -> None:
    """Let retention and deletion have a pinned job again."""
    found = client.job(job)
    found.unpin()
    click.echo(f"Unpinned {display.plain(found.id)}.")


@click.command()
@click.argument("jobs", metavar="JOB...", nargs=-1, required=True)
@with_client
def delete(client: Client, jobs: tuple[str, ...]) -> None:
    """Delete jobs that have ended, with their artifacts. This cannot be undone."""
    # All are looked up first: a deletion changes what RUN@latest names.
    for job in dict.fromkeys(map(client.job, jobs)):
        job.delete()
        click.echo(f"Deleted {display.plain(job.id)}.")
