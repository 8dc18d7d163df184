"""The commands `offramp serve`, `offramp worker` and `offramp reindex`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from offramp_service.base.errors import BadSetting, Outage
from offramp_service.base.settings import ServeSettings, Settings, flag, load, spell, variable

_METAVARS = {
    "listen": "HOST:PORT",
    "dir": "DIR",
    "url": "URL",
    "webhook": "URL",
    "endpoint": "URL",
    "seconds": "SECONDS",
    "bytes": "SIZE",
    "factories": "PATTERNS",
    "packages": "PATTERNS",
    "index": "URL_OR_FOLDER",
    "credentials": "SOURCE",
    "format": "FORMAT",
    "level": "LEVEL",
    "pool": "NAME",
    **dict.fromkeys(["file", "cert", "key", "ca"], "FILE"),
}


def _options(kind: type[Settings], *only: str) -> list[click.Parameter]:
    """A flag for each setting. Its value stays text, for the settings to check."""
    options: list[click.Parameter] = []
    for name, field in kind.model_fields.items():
        if name in ("token", "webhook_secret") or (only and name not in only):
            continue
        default = field.get_default(call_default_factory=True)
        shown = "" if default in (None, ()) else f"; default: {default}"
        text = f"{field.description}  [{variable(name)}{shown}]"
        if field.annotation is bool:
            switch = f"{flag(name)}/{flag('no_' + name)}"
            options.append(click.Option([switch], default=None, help=text))
        else:
            metavar = _METAVARS.get(name.rpartition("_")[2], "N")
            options.append(
                click.Option([flag(name)], metavar=metavar, help=text, multiple=name == "webhook")
            )
    return options


@contextmanager
def _exit_codes() -> Iterator[None]:
    try:
        yield
    except BadSetting as error:
        raise click.UsageError(str(error)) from None
    except Outage as error:
        raise click.ClickException(str(error)) from None


@click.command(params=_options(ServeSettings))
def serve(**flags: Any) -> None:
    """Run the API and its workers."""
    with _exit_codes():
        settings = load(ServeSettings, flags)
        from offramp_service.app.process import run

        run(settings)


@click.command(params=_options(Settings))
def worker(**flags: Any) -> None:
    """Run a worker alone, for a cluster that shares PostgreSQL and storage."""
    with _exit_codes():
        settings = load(Settings, flags)
        from offramp_service.app.process import run

        run(settings)


@click.command(
    params=_options(
        Settings, "data_dir", "database_url", "storage_url", "s3_endpoint", "s3_credentials"
    )
)
def reindex(**flags: Any) -> None:
    """Enter the storage's exports, waiting jobs, aliases and pins in the database.

    It deletes no export, and is safe while servers run. They do the same by themselves when they
    find that their database is new or was restored.
    """
    with _exit_codes():
        settings = load(Settings, flags)
        from offramp_service.backend import open_backend
        from offramp_service.base import logs
        from offramp_service.storage import open_storage

        logs.configure("error", settings.log_format)
        storage = open_storage(settings)
        if storage.identify() is None:
            raise BadSetting(
                f"{spell('storage_url')}: there is no storage at {storage.location('')}."
            )
        with open_backend(settings, serves=False) as backend:
            found = backend.guard.reindex()
    for prefix, why in found.passed_over.items():
        click.echo(f"Passed over {storage.location(prefix)!a}: {ascii(why)[1:-1]}.")
    if found.found:
        click.echo(f"Found {found.found} job(s) that had yet to be exported.")
    click.echo(f"Adopted {found.adopted} export(s). {found.missing} had lost their files.")
