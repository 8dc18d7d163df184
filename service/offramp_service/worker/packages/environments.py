"""Chooses the packages to install for a job, and has a process ready with them."""

from __future__ import annotations

import hashlib
import re
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from offramp_export.workspace import Report, Workspace
from offramp_service.base.logs import log
from offramp_service.base.scratch import Scratch, remove_tree
from offramp_service.base.settings import Settings, spell
from offramp_service.jobs.pools import Needs, Pool
from offramp_service.sandbox import Sandbox
from offramp_service.worker.packages.cache import Cache
from offramp_service.worker.packages.install import SITE, Installer, Unavailable
from offramp_service.worker.packages.own import hide_the_rest
from offramp_service.worker.packages.standby import Standby

_WARM = 2
"""How many environments keep a process ready."""
_MOST_PACKAGES = 100
_PIN = re.compile(r"[a-z0-9][a-z0-9-]{0,127}==([0-9][0-9a-z.!]{0,63})?")
_BUILT_FOR_TORCH = ("torchvision", "torchaudio")
_MAY_BE_A_PACKAGE = (
    "missing_package",
    "library_version",
    "trainer_mismatch",
    "rebuild_failed",
    "forward_failed",
    "bad_architecture",
)


@dataclass
class Provision:
    standby: Standby | None = None
    """None if the worker's own packages are all that the job gets."""
    installed: dict[str, str] = field(default_factory=dict)
    lacking: list[str] = field(default_factory=list)
    """A sentence for each package that the job does not get as the trainer has it."""
    warnings: list[str] = field(default_factory=list)
    """Those of them that matter even if the job succeeds."""

    def told_in(self, report: Report) -> Report:
        failure = report.failure
        if failure and failure.code in _MAY_BE_A_PACKAGE:
            failure = replace(failure, message=" ".join([failure.message, *self.lacking]))
        return replace(
            report,
            failure=failure,
            warnings=(*report.warnings, *self.warnings),
            manifest=replace(report.manifest, installed_packages=dict(self.installed)),
        )


class Environments:
    def __init__(self, settings: Settings, pool: Pool, scratch: Scratch, sandbox: Sandbox) -> None:
        """`sandbox` must have loaded no package that could be replaced."""
        self._pool = pool
        self._scratch = scratch
        self._sandbox = sandbox
        self._index = settings.package_index and settings.package_index.get_secret_value()
        folder = settings.data_dir / "environments"
        self._cache = Cache(folder, scratch, settings.environments_bytes)
        self._lock = threading.Lock()
        self._ready: dict[Path, Standby] = {}

    def provide(self, needs: Needs, check: Callable[[], None], cleanup: ExitStack) -> Provision:
        """What cannot be installed is left out, since the model may well run without it."""
        pool, provision = self._pool, Provision()
        wanted = dict(list(needs.packages.items())[:_MOST_PACKAGES])
        if not pool.has("torch", wanted.get("torch", "")):
            wanted |= {name: "" for name in _BUILT_FOR_TORCH if name in wanted}
        pins = {}
        for name, version in sorted(wanted.items()):
            if name in pool.fixed_packages or not _PIN.fullmatch(f"{name}=={version}"):
                continue
            if pool.may_install(name):
                pins[name] = version
            elif not pool.has(name, version):
                provision.lacking.append(
                    f"This worker may not install {name} {version}: its operator can add that name "
                    f"to {spell('allowed_packages')}."
                )
        installer = Installer(pool, self._index or None, check)
        while not all(pool.has(*pin) for pin in pins.items()):
            try:
                provision.standby = self._standby(pins, sorted(wanted), installer)
                cleanup.callback(provision.standby.close)
                # Not sooner: loading its libraries would take a core from this job.
                cleanup.callback(self._prepare_next, provision.standby.environment)
                provision.installed = pins
                break
            except Unavailable as error:
                culprits = self._culprits(pins, installer) or dict.fromkeys(pins, error)
                for name, reason in culprits.items():
                    self._give_up(provision, name, pins.pop(name), reason)
        return provision

    def close(self) -> None:
        self._dismiss(keep=0)

    def _culprits(self, pins: dict[str, str], installer: Installer) -> dict[str, Unavailable]:
        found = {}
        for name, version in pins.items():
            folder = self._scratch.new_path()
            try:
                installer.install({name: version}, folder, dry_run=True)
            except Unavailable as error:
                found[name] = error
            finally:
                remove_tree(folder)
        return found

    def _give_up(self, provision: Provision, name: str, version: str, reason: Exception) -> None:
        if self._pool.has(name, version):
            return
        sentence = (
            f"{name} {version} could not be installed ({reason}). Give the worker's "
            f"{spell('package_index')} a wheel of it, or train with a version that is there."
        )
        provision.lacking.append(sentence)
        if name in self._pool.packages:
            provision.warnings.append(sentence)

    def _standby(self, pins: dict[str, str], needed: list[str], installer: Installer) -> Standby:
        """A process with these packages."""
        recipe = pins, [name for name in needed if name in self._pool.packages], self._pool.name
        key = hashlib.sha256(repr((recipe, self._index)).encode()).hexdigest()[:24]
        with self._cache.using(key, partial(_build, installer, pins, needed)) as path:
            with self._lock:
                ready = self._ready.pop(path, None)
            if ready and not ready.is_alive:
                ready.close()
                ready = None
            self._dismiss(keep=_WARM - 1)
            if not self._cache.trim():
                self._dismiss(keep=0)
                self._cache.trim()
            return ready or self._start(path)

    def _prepare_next(self, environment: Path) -> None:
        with self._lock, suppress(OSError):  # The next job then starts its own, or says why not.
            if environment not in self._ready:
                self._ready[environment] = self._start(environment)
        self._dismiss(keep=_WARM)

    def _start(self, environment: Path) -> Standby:
        return Standby(self._sandbox, Workspace(self._scratch.new_path()), environment)

    def _dismiss(self, keep: int) -> None:
        """End the processes of all environments but those that were used last."""
        with self._lock:
            surplus = [self._ready.pop(path) for path in list(self._ready)[: -keep or None]]
        for standby in surplus:
            standby.close()


def _build(installer: Installer, pins: dict[str, str], needed: list[str], folder: Path) -> None:
    log.info("installing packages", packages=pins)
    installer.install(pins, folder)
    hide_the_rest(folder / SITE, needed)
