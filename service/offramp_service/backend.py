"""What the API and the workers of one process share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial

from offramp_service.base.errors import BadSetting, Outage
from offramp_service.base.scratch import Scratch, locked
from offramp_service.base.settings import Settings, spell
from offramp_service.base.threads import patiently
from offramp_service.db import schema
from offramp_service.db.database import Database
from offramp_service.jobs.guard import Guard
from offramp_service.jobs.janitor import Janitor
from offramp_service.jobs.lifecycle import Lifecycle
from offramp_service.storage import Storage, open_storage


@dataclass(frozen=True)
class Backend:
    database: Database
    storage: Storage
    scratch: Scratch
    lifecycle: Lifecycle
    guard: Guard
    janitor: Janitor


@contextmanager
def open_backend(settings: Settings, *, serves: bool = True) -> Iterator[Backend]:
    """Create or upgrade the data folder, the schema and the storage.

    A process that `serves` owns an SQLite database, and starts only once that is up to date.
    """
    storage = open_storage(settings)
    with ExitStack() as stack:
        database = stack.enter_context(closing(Database.open(settings)))
        try:
            settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            if serves and not database.is_shared:
                stack.enter_context(locked(settings.data_dir))
            scratch = stack.enter_context(closing(Scratch(settings.data_dir / "work")))
        except BlockingIOError:
            raise BadSetting(
                f"{spell('data_dir')}: another server is using {settings.data_dir}. Stop it, "
                "choose another folder, or let both use PostgreSQL."
            ) from None
        except OSError as error:
            raise BadSetting(f"{spell('data_dir')}: {error}.") from None

        lifecycle = Lifecycle(settings.snapshot_seconds, settings.max_attempts)
        guard = Guard(database, storage, lifecycle)
        steps: list[tuple[str, Callable[[], object]]] = [
            ("database_url", database.migrate),
            ("storage_url", partial(_pair, database, storage)),
        ]
        if serves:
            steps.append(("storage_url", guard.catch_up))
        for setting, prepare in steps:
            try:
                patiently(prepare, settings.startup_seconds)
            except Outage as outage:
                raise Outage(f"{spell(setting)}: {outage}") from None
        database.listen()
        janitor = Janitor(database, storage, lifecycle, guard, settings.event_seconds)
        yield Backend(database, storage, scratch, lifecycle, guard, janitor)


def _pair(database: Database, storage: Storage) -> None:
    """Keep a database with one storage. With another, every chunk would seem to be lost."""
    paired = schema.storage.select()
    with database.read() as tx:
        expected = tx.execute(paired).scalar()
    if expected is None:
        with database.write() as tx:
            if (expected := tx.execute(paired).scalar()) is None:
                expected = storage.create()
                tx.execute(schema.storage.insert().values(id=expected))
    if storage.identify() != expected:
        raise BadSetting(
            f"{spell('storage_url')}: the database's jobs are not stored in "
            f"{storage.location('')}. Name the storage that it was first used with, or a whole "
            "copy of that, or start with a new database."
        )
