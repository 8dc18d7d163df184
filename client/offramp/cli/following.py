"""`offramp download --follow`: keeps a serving folder at an alias."""

from __future__ import annotations

import shutil
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from offramp.cli import display
from offramp.client import Client
from offramp.errors import (
    ArtifactNotFound,
    IntegrityError,
    JobNotFound,
    RequestRejected,
    ServerUnavailable,
    UsageError,
)
from offramp.job import Job

_PAUSE_SECONDS = 5.0
_PASSING = (ServerUnavailable, RequestRejected, IntegrityError, ArtifactNotFound, OSError)


def follow(client: Client, reference: str, deliver: Callable[[Job], object]) -> None:
    """Deliver each job that the reference comes to name, through any outage and without end."""
    run, _, alias = reference.partition("@")
    if not alias:
        raise UsageError(f"--follow takes RUN@ALIAS, RUN@best or RUN@latest, not {reference!r}.")
    delivered = None
    while True:
        try:
            events = client.events(run)  # Before the first look, so that no move falls between.
            while True:
                try:
                    if (job := client.job(reference)) != delivered:
                        deliver(job)
                        delivered = job
                        click.echo(display.plain(f"{reference} is job {job.id}."))
                except JobNotFound as error:
                    click.echo(f"{display.plain(str(error))} Waiting for it.", err=True)
                next(e for e in events if (e.type, e.alias) == ("alias.moved", alias))
        except _PASSING as error:
            click.echo(f"{display.plain(str(error))} The folder stays as it is.", err=True)
            time.sleep(_PAUSE_SECONDS)


class Swapped:
    """A link to one export's folder, which moves at once. The export before stays for readers."""

    def __init__(self, link: Path, names: Sequence[str]) -> None:
        self._link, self._names = link.absolute(), names
        self._home = self._link.with_name(f".{self._link.name}.versions")
        is_ours = link.is_symlink() and link.resolve().parent == self._home.resolve()
        is_in_use = link.is_symlink() or (link.exists() and any(link.iterdir()))
        if (is_in_use and not is_ours) or Path.cwd() == link.resolve():
            raise UsageError(f"--follow replaces {link} whole. Name a folder that does not exist.")

    def deliver(self, job: Job) -> None:
        before, folder = self._link.resolve(), self._home / f"{job.id}-{uuid.uuid4().hex[:6]}"
        try:
            job.download(folder, names=self._names or None)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        (draft := folder.with_suffix(".link")).symlink_to(folder.relative_to(self._link.parent))
        if self._link.is_dir() and not self._link.is_symlink():
            self._link.rmdir()
        draft.replace(self._link)
        for each in self._home.iterdir():
            if each.resolve() not in (before, folder.resolve()):
                shutil.rmtree(each, ignore_errors=True)
