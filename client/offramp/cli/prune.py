"""The command that applies one retention policy to a whole run."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import click
from rich import filesize

from offramp.cli import display
from offramp.cli.options import with_client
from offramp.client import Client
from offramp.remote.status import JobStatus

_COUNT = click.IntRange(min=1)


@click.command()
@click.argument("run")
@click.option("--keep-best", type=_COUNT, metavar="N", help="Keep the best N exports.")
@click.option("--keep-last", type=_COUNT, metavar="N", help="Keep the newest N exports.")
@click.option("--monitor", metavar="METRIC", help="What --keep-best goes by.")
@click.option("--mode", type=click.Choice(["min", "max"]), help="Which value of it is better.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@with_client
def prune(client: Client, run: str, yes: bool, **policy: Any) -> None:
    """Apply one policy to all of a run's exports, after showing what would go.

    The default is the run's own policy, which `offramp runs` shows. The newest always stays, and
    so does whatever a pin or an alias protects.
    """
    shown: list[JobStatus] = []

    def confirm(jobs: list[JobStatus]) -> bool:
        shown.extend(jobs)
        display.console().print(display.jobs_table(jobs, with_run=False))
        size = filesize.decimal(sum(file.size for job in jobs for file in job.artifacts.values()))
        with suppress(click.Abort):  # There is nobody to answer.
            return yes or click.confirm(f"Remove these {len(jobs)} export(s), {size}, for good?")
        click.echo()
        return False

    if removed := client.prune(run, confirm, **policy):
        click.echo(f"Removed {len(removed)} export(s).")
    elif shown:
        click.echo("Nothing was removed." + ("" if yes else " To remove them, pass --yes."))
    else:
        click.echo("Nothing to remove: the policy keeps every export.")
