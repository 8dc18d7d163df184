"""`offramp doctor`: whether an export from this node would work, on one screen."""

from __future__ import annotations

import platform
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import click
from rich import filesize
from rich.table import Table
from rich.text import Text

from offramp.cli import display
from offramp.cli.options import json_option, server_options
from offramp.config import node, settings
from offramp.errors import AuthenticationError, OfframpError, ServerTooOld
from offramp.remote.connection import Connection
from offramp.snapshot import packages
from offramp.transport.protocol import PROTOCOL
from offramp.upload.spool import Spool
from offramp.v1 import export_pb2 as pb

_USUAL = ("torch", "transformers", "peft", "timm", "torchvision", "diffusers", "torch_geometric")
_COLOURS = {"ok": "green", "warning": "yellow", "failed": "bold red"}
_SECONDS = 10
_SKEW_SECONDS = 60
_LITTLE_ROOM = 2**30


@dataclass(frozen=True)
class Finding:
    subject: str
    verdict: Literal["ok", "warning", "failed"]
    text: str


@click.command()
@click.argument("names", nargs=-1, metavar="[PACKAGE]...")
@json_option
@server_options
def doctor(
    names: Sequence[str],
    as_json: bool,
    address: str | None,
    token: str | None,
    spool_dir: Path | None,
) -> None:
    """Show whether an export from this node would work. Run it in the trainer's environment.

    It compares torch and the usual model libraries with the workers', and any PACKAGE that your
    model needs. The exit code is 1 if something failed.
    """
    findings = [*_remote(Connection(address, token), names), *_local(settings.spool_dir(spool_dir))]
    if as_json:
        display.print_json(findings)
    else:
        grid = Table.grid(padding=(0, 2))
        for each in findings:
            verdict = Text(each.verdict, _COLOURS[each.verdict])
            grid.add_row(verdict, display.plain(each.subject), display.plain(each.text))
        display.console().print(grid)
    sys.exit(int(any(each.verdict == "failed" for each in findings)))


def _remote(connection: Connection, names: Sequence[str]) -> Iterator[Finding]:
    try:
        info = connection.require(PROTOCOL, _SECONDS)
        skew = time.time() - info.time.ToNanoseconds() / 1e9
        listed = connection.call("ListWorkers", pb.ListWorkersRequest(), _SECONDS)
    except OfframpError as error:
        subjects = {AuthenticationError: "token", ServerTooOld: "version"}
        yield Finding(subjects.get(type(error), "connection"), "failed", str(error))
        return
    yield Finding("connection", "ok", f"{connection.address}, Offramp {info.versions['offramp']}")
    yield _token(info.role)
    if info.HasField("time"):
        yield _clock(skew)
    alive = [worker for worker in listed.workers if worker.alive]
    if not alive:
        yield Finding("workers", "failed", "None is running, so jobs would stay queued.")
        return
    yield Finding("workers", "ok", f"{len(alive)} running")
    staffed = {worker.pool for worker in alive}
    if pools := [pool for pool in listed.pools if pool.name in staffed]:
        yield from _software(pools, names)


def _token(role: str) -> Finding:
    if role == "read":
        return Finding("token", "failed", "Its role is `read`, which cannot submit.")
    if role == "named":
        return Finding("token", "warning", "Its role is `named`: a live model needs `code`.")
    return Finding("token", "ok", "accepted")


def _clock(skew: float) -> Finding:
    text = f"{abs(skew):.1f} s {'ahead of' if skew > 0 else 'behind'} the server's"
    if abs(skew) < _SKEW_SECONDS:
        return Finding("clock", "ok", text)
    effect = "A snapshot that waits in the spool across a reboot may be put out of order."
    return Finding("clock", "warning", f"{text}. {effect}")


def _software(pools: Sequence[pb.Pool], names: Sequence[str]) -> Iterator[Finding]:
    python = ".".join(platform.python_version_tuple()[:2])
    if fitting := [pool for pool in pools if pool.python == python]:
        yield Finding("python", "ok", python)
    else:
        theirs = " and ".join(sorted({pool.python for pool in pools}))
        cure = f"Start a worker on {python}, or name the architecture."
        yield Finding("python", "failed", f"{python} here, and the workers have {theirs}. {cure}")
    for name in names:
        if not packages.providing([name]):
            yield Finding(name, "failed", "It is not installed here.")
    asked = packages.providing(names)
    wanted = packages.providing(_USUAL) | asked
    # One job runs in one pool, so the best pool as a whole is shown.
    yield from min(
        (
            [_package(pool, *pin, pin[0] in asked) for pin in wanted.items()]
            for pool in fitting or pools
        ),
        key=lambda found: [sum(f.verdict == v for f in found) for v in ("failed", "warning")],
    )


def _package(pool: pb.Pool, name: str, version: str, is_needed: bool) -> Finding:
    theirs, is_fixed = pool.packages.get(name), name in pool.fixed_packages
    if theirs and packages.release(theirs) == packages.release(version):
        return Finding(name, "ok", version)
    if not is_fixed and packages.is_allowed(name, pool.allowed_packages):
        return Finding(name, "ok", f"{version}, which a worker installs if its index has it")
    cure = "Watch the model, for a proof." if is_fixed else "Add it to their --allowed-packages."
    if theirs:
        return Finding(name, "warning", f"{version} here, and the workers have {theirs}. {cure}")
    return Finding(name, "failed" if is_needed else "warning", f"The workers lack it. {cure}")


def _local(folder: Path) -> Iterator[Finding]:
    yield _disk(folder)
    if warning := node.spool_warning(folder):
        yield Finding("spool", "warning", warning[0].upper() + warning[1:])
    if waiting := sum(record.is_unsent for record in Spool(folder).records()):
        yield Finding("spool", "warning", f"{waiting} snapshot(s) wait. Run `offramp flush`.")
    if enclosure := node.enclosure():
        cure = "End the script with close(), and run `offramp flush` after it."
        yield Finding("uploader", "warning", f"It cannot outlive this {enclosure}. {cure}")


def _disk(folder: Path) -> Finding:
    try:
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
            probe.write(b"offramp")
        free = shutil.disk_usage(nearest).free
    except OSError as error:
        cure = "Set OFFRAMP_SPOOL_DIR."
        return Finding("spool", "failed", f"{folder} cannot be written: {error.strerror}. {cure}")
    budget = settings.spool_bytes()
    text = f"{folder}: {filesize.decimal(free)} free, for {filesize.decimal(budget)} a run"
    return Finding("spool", "ok" if free >= min(budget, _LITTLE_ROOM) else "warning", text)
