"""Installs wheels into a folder with uv, leaving out what the worker has. None of them is run."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import uv

from offramp_service.base.errors import DiskFull, Outage
from offramp_service.jobs.pools import Pool

SITE = "site-packages"
"""By this name a folder's code is told from the user's own."""

_UNRESOLVABLE = 1  # uv's exit code. Trouble with the network or the disk has another.
_PASSED_ON = ("SSL_CERT_FILE", "SSL_CERT_DIR", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_FLAGS = "--no-config --no-cache --no-python-downloads --no-build --system-certs --quiet"
_REASON_CHARACTERS = 400


class Unavailable(Exception):
    """The index has no wheels that fit. Its text is uv's reason."""


@dataclass(frozen=True)
class Installer:
    pool: Pool
    index: str | None
    check: Callable[[], None]
    """Raises to end the installation."""

    def install(self, pins: Mapping[str, str], folder: Path, *, dry_run: bool = False) -> None:
        """Fill `folder / SITE`. `pins` are versions by name, each empty for any."""
        site = folder / SITE
        stubs = [_stub(site, name, version) for name, version in self.pool.packages.items()]
        fixed = {n: v for n, v in self.pool.packages.items() if n in self.pool.fixed_packages}
        # The trainer has run with its versions, whatever they declare of each other. Only a demand
        # for a version of torch is heeded, since it marks a binary that is built for that one.
        torch = {"torch": fixed.pop("torch")} if "torch" in fixed else {}
        lists = {"requirements": pins, "overrides": fixed | dict(pins), "constraints": torch}
        flags = [f"--{kind}={_list(folder / kind, items)}" for kind, items in lists.items()]
        self._uv(folder, f"--target={site}", *flags, "--dry-run" if dry_run else "--compile")
        for stub in stubs:
            if (stub / "STUB").exists():
                shutil.rmtree(stub)

    def _uv(self, folder: Path, *arguments: str) -> None:
        variables = {k: v for k, v in os.environ.items() if k.upper() in _PASSED_ON}
        variables |= {"HOME": str(folder), "TMPDIR": str(folder), "NO_COLOR": "1"}
        if self.index and "://" in self.index:
            variables["UV_DEFAULT_INDEX"] = self.index  # Not a flag: it may hold a password.
        elif self.index:
            arguments += ("--no-index", f"--find-links={self.index}")
        command = [uv.find_uv_bin(), "pip", "install", f"--python={sys.executable}"]
        with subprocess.Popen(
            [*command, *_FLAGS.split(), *arguments],
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        ) as process:
            try:
                said = self._wait(process)
            finally:
                process.kill()
        reason = " ".join(said.split())[:_REASON_CHARACTERS]
        if process.returncode and "No space left" in said:
            raise DiskFull("The server's disk is full: there is no room for a job's packages.")
        if process.returncode == _UNRESOLVABLE and "Failed to fetch" not in said:
            raise Unavailable(reason)
        if process.returncode:
            raise Outage(f"The job's packages could not be fetched: {reason}.")

    def _wait(self, process: subprocess.Popen[str]) -> str:
        while True:
            with suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=0.2)[1]
            self.check()


def _stub(site: Path, name: str, version: str) -> Path:
    """Make uv take a package of the worker's for installed here. It may replace it."""
    stub = site / f"{name.replace('-', '_')}-{version}.dist-info"
    stub.mkdir(parents=True, exist_ok=True)
    (stub / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (stub / "STUB").touch()
    files = ("METADATA", "STUB", "RECORD")
    (stub / "RECORD").write_text("".join(f"{stub.name}/{file},,\n" for file in files))
    return stub


def _list(path: Path, pins: Mapping[str, str]) -> Path:
    lines = (f"{name}=={version}\n" if version else f"{name}\n" for name, version in pins.items())
    (file := path.with_suffix(".txt")).write_text("".join(lines))
    return file
