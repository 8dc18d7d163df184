"""Pools of workers that are alike, and the choice of one for a job.

A job starts in the queue that all workers share. The one that takes it reads what it needs, and
passes it to the queue of another pool if that fits it better.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

import msgspec
from msgspec import Struct

from offramp.snapshot.format.description import Architecture, Captured, Factory
from offramp.snapshot.packages import canonical, is_allowed, release
from offramp_service.db import records, schema
from offramp_service.db.database import Transaction
from offramp_service.db.model import Job, State
from offramp_service.db.schema import jobs
from offramp_service.jobs import workers

AWAITED_SECONDS = 600
"""How long jobs wait for a pool whose workers have all gone, as they do for a restart."""


class Needs(Struct, frozen=True):
    python: str = ""
    """The minor version, for a captured model."""
    formats: tuple[str, ...] = ()
    factory: str = ""
    packages: dict[str, str] = {}
    """Versions by distribution. The model may turn out to run without some of them."""

    @staticmethod
    def of(description: bytes) -> Needs:
        """Also of a description that only a newer worker understands."""
        try:
            asked = msgspec.json.decode(description, type=_Asked)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return Needs()  # Any worker can say what is wrong with it.
        architecture, options = asked.architecture, asked.options
        if architecture is None or options.formats == ():
            return Needs()
        converted = (options.parts or {"": options}).values()
        # The first release named only modules, most of which have their distribution's name.
        named = asked.packages or {k: v for k, v in asked.versions.items() if k not in _NO_PACKAGES}
        return Needs(
            minor(asked.versions.get("python", "")) if isinstance(architecture, Captured) else "",
            tuple(dict.fromkeys(name for each in converted for name in each.formats or ())),
            architecture.factory if isinstance(architecture, Factory) else "",
            {canonical(name): release(version) for name, version in named.items()},
        )


_NO_PACKAGES = ("python", "offramp")


class _Options(Struct):
    formats: tuple[str, ...] | None = None
    parts: dict[str, _Options] | None = None


class _Asked(Struct):
    architecture: Architecture | None = None
    options: _Options = msgspec.field(default_factory=_Options)
    versions: dict[str, str] = {}
    packages: dict[str, str] = {}


class Shortfall(NamedTuple):
    """Counts of what a pool lacks for a job, the worst kind first."""

    fatal: int
    absent: int
    in_another_version: int
    to_install: int


class Pool(Struct, frozen=True):
    python: str
    formats: tuple[str, ...]
    packages: dict[str, str]
    fixed_packages: tuple[str, ...] = ()
    """Those that Offramp itself runs on, and never replaces."""
    allowed_packages: tuple[str, ...] = ()
    allowed_factories: tuple[str, ...] = ()
    label: str = ""

    @property
    def name(self) -> str:
        """The chart's autoscalers know a pool's jobs by the label in it."""
        digest = hashlib.sha256(msgspec.msgpack.encode(self, order="sorted")).hexdigest()[:16]
        return f"{self.label}.{digest}" if self.label else digest

    def has(self, package: str, version: str) -> bool:
        return package in self.packages and version in ("", release(self.packages[package]))

    def may_install(self, package: str) -> bool:
        return package not in self.fixed_packages and is_allowed(package, self.allowed_packages)

    def misfit(self, needs: Needs) -> Shortfall:
        lacking = [name for name, version in needs.packages.items() if not self.has(name, version)]
        stuck = [name for name in lacking if not self.may_install(name)]
        absent = sum(name not in self.packages for name in stuck)
        allows = any(fnmatchcase(needs.factory, pattern) for pattern in self.allowed_factories)
        fatal = len(set(needs.formats) - set(self.formats))
        fatal += (needs.python not in ("", self.python)) + bool(needs.factory and not allows)
        return Shortfall(fatal, absent, len(stuck) - absent, len(lacking) - len(stuck))


class Route(NamedTuple):
    pool: Pool
    is_absent: bool


def minor(python: str) -> str:
    return ".".join(python.split(".")[:2])


def announce(tx: Transaction, pool: Pool) -> None:
    row = {"name": pool.name, "seen_time": tx.now, "record": msgspec.msgpack.encode(pool)}
    tx.upsert(schema.pools, row, seen_time=tx.now)


def known(tx: Transaction) -> dict[str, Pool]:
    """Those that have had a worker lately."""
    recent = schema.pools.select().where(schema.pools.c.seen_time > tx.now - AWAITED_SECONDS)
    return {row.name: msgspec.msgpack.decode(row.record, type=Pool) for row in tx.execute(recent)}


def forget_all(tx: Transaction) -> None:
    tx.execute(schema.pools.delete())


def route(tx: Transaction, needs: Needs, own: Pool) -> Route:
    """The pool that fits best. One without workers is chosen only if no other may do at all."""
    pools, staffed = known(tx), _staffed(tx)
    best = _best(needs, [own, *(pools[name] for name in sorted(staffed & pools.keys()))])
    awaited = _best(needs, [best, *pools.values()])
    is_needed = awaited.misfit(needs)[:2] < best.misfit(needs)[:2]
    return Route(awaited, True) if is_needed else Route(best, False)


def stranded(tx: Transaction) -> list[Job]:
    """The jobs in the queues of pools without workers, but for those that knowingly wait there."""
    queued = jobs.c.state == State.QUEUED.value, jobs.c.pool.not_in(_staffed(tx))
    found = records.select(tx, *queued, jobs.c.pool.is_not(None))
    awaited: Collection[str] = known(tx) if found else ()
    return [job for job in found if not (job.awaits_pool and job.pool in awaited)]


def _staffed(tx: Transaction) -> set[str]:
    return {each.worker.pool for each in workers.heartbeats(tx) if each.alive}


def _best(needs: Needs, pools: Iterable[Pool]) -> Pool:
    """The first, of those that fit equally well."""
    return min(pools, key=lambda pool: pool.misfit(needs))
