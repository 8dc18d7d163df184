"""The options that commands share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from offramp.client import Client

Command = Callable[..., None]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead.")


def server_options(command: Command) -> Command:
    for option in (
        click.option("--spool-dir", type=Path, help="This node's spool. [OFFRAMP_SPOOL_DIR]"),
        click.option("--token", help="Other users can see a flag, so prefer [OFFRAMP_TOKEN]."),
        click.option("--address", metavar="HOST:PORT", help="The server. [OFFRAMP_ADDRESS]"),
    ):
        command = option(command)
    return command


def with_client(command: Command) -> Command:
    """Add the server's options, and pass the command a `Client` as its first argument."""

    @functools.wraps(command)
    def run(address: str | None, token: str | None, spool_dir: Path | None, **rest: Any) -> None:
        command(Client(address, token=token, spool_dir=spool_dir), **rest)

    return server_options(run)
