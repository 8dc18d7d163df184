"""The `offramp` command. Each command's module is imported only when it is run."""

from __future__ import annotations

import importlib
from typing import Any

import click

from offramp._version import __version__
from offramp.errors import OfframpError, UsageError

_SERVICE = "offramp_service.app.commands"
_COMMANDS = {
    "serve": (_SERVICE, "Run the API and workers."),
    "worker": (_SERVICE, "Run a worker alone, for a cluster."),
    "reindex": (_SERVICE, "Rebuild the database from the storage."),
    "status": ("offramp.cli.jobs", "Show a job."),
    "wait": ("offramp.cli.jobs", "Wait until a job ends."),
    "logs": ("offramp.cli.jobs", "Print what a job's process printed."),
    "cancel": ("offramp.cli.jobs", "Stop a job."),
    "retry": ("offramp.cli.jobs", "Queue a failed or cancelled job again."),
    "pin": ("offramp.cli.jobs", "Protect a job from retention and deletion."),
    "unpin": ("offramp.cli.jobs", "Lift that protection."),
    "alias": ("offramp.cli.aliases", "Make RUN@ALIAS name a job."),
    "unalias": ("offramp.cli.aliases", "Remove an alias."),
    "rollback": ("offramp.cli.aliases", "Give an alias back to its previous holder."),
    "history": ("offramp.cli.aliases", "Show who has moved an alias, and why."),
    "delete": ("offramp.cli.jobs", "Delete jobs and their artifacts."),
    "prune": ("offramp.cli.prune", "Apply one retention policy to a whole run."),
    "list": ("offramp.cli.listings", "List jobs."),
    "runs": ("offramp.cli.listings", "List runs."),
    "workers": ("offramp.cli.listings", "List workers."),
    "doctor": ("offramp.cli.doctor", "Show whether an export from this node would work."),
    "report": ("offramp.cli.report", "Write a run's report as one HTML page."),
    "download": ("offramp.cli.transfers", "Download a job's artifacts."),
    "verify": ("offramp.cli.verify", "Check a downloaded export on this machine."),
    "flush": ("offramp.cli.transfers", "Send the snapshots that wait in this node's spool."),
    "push": ("offramp.cli.push", "Export a checkpoint file."),
    "export": ("offramp.cli.push", "Export a checkpoint file into a folder, with no server."),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        home = _COMMANDS[cmd_name][0]
        try:
            members = vars(importlib.import_module(home)).values()
        except ModuleNotFoundError as error:
            if home != _SERVICE:
                raise
            raise click.ClickException(
                f"`offramp {cmd_name}` needs the `server` extra, and {error.name} is missing. In "
                'Offramp\'s folder, run: pip install ".[server]"'
            ) from None
        return next(m for m in members if isinstance(m, click.Command) and m.name == cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        from offramp.cli.display import plain

        try:
            return super().invoke(ctx)
        except UsageError as error:
            raise click.UsageError(plain(str(error), lines=True)) from None
        except BrokenPipeError:
            raise
        except (OfframpError, OSError) as error:
            raise click.ClickException(plain(str(error), lines=True)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="offramp")
def main() -> None:
    """Export PyTorch models off the training nodes.

    JOB is a job's id, or RUN@best, RUN@latest or RUN@ALIAS.

    Exit codes: 0 done, 1 the job or the call failed, 2 wrong usage.
    """
