"""The commands that move an alias, and show where it has been."""

from __future__ import annotations

import click

from offramp.cli import display
from offramp.cli.options import json_option, with_client
from offramp.client import Client

alias_argument = click.argument("reference", metavar="RUN@ALIAS")
reason_option = click.option("--reason", default="", help="For the alias's history.")


def _split(reference: str) -> tuple[str, str]:
    run, _, name = reference.partition("@")
    if not name:
        raise click.UsageError(f"Write the alias as RUN@ALIAS, not {reference!r}.")
    return run, name


@click.command()
@click.argument("job")
@click.argument("name", metavar="ALIAS")
@reason_option
@with_client
def alias(client: Client, job: str, name: str, reason: str) -> None:
    """Make RUN@ALIAS name a job. That protects it as a pin does."""
    found = client.job(job)
    found.set_alias(name, reason=reason)
    click.echo(display.plain(f"{found.status().run}@{name} is now {found.id}."))


@click.command()
@alias_argument
@with_client
def unalias(client: Client, reference: str) -> None:
    """Remove an alias and its history. The job stays, unless retention takes it in a week."""
    client.delete_alias(*_split(reference))
    click.echo(f"Removed {reference}.")


@click.command()
@alias_argument
@reason_option
@with_client
def rollback(client: Client, reference: str, reason: str) -> None:
    """Give an alias back to its previous holder. Run again, it goes further back."""
    job = client.rollback(*_split(reference), reason=reason)
    click.echo(display.plain(f"{reference} is now {job.id}."))


@click.command()
@alias_argument
@json_option
@with_client
def history(client: Client, reference: str, as_json: bool) -> None:
    """Show each move of an alias, with who made it and why."""
    moves = client.history(*_split(reference))
    if as_json:
        display.print_json(moves)
        return
    table = display.table(
        {
            "job": move.job_id,
            "step": "" if move.step is None else str(move.step),
            "time": display.moment(move.time),
            "kind": move.kind,
            "by": move.by,
            "reason": move.reason,
        }
        for move in moves
    )
    display.console().print(table)
