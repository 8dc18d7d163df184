"""The `offramp` command."""

from __future__ import annotations

import importlib

import click

_COMMANDS = {"serve": "offramp_service.commands", "worker": "offramp_service.commands"}


class _Lazy(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command: click.Command = getattr(importlib.import_module(_COMMANDS[cmd_name]), cmd_name)
        return command


@click.group(cls=_Lazy)
def main() -> None:
    """Export PyTorch models off the training nodes."""
