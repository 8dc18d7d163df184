"""Transactions that mean the same on SQLite and on PostgreSQL.

Writers take turns: SQLite allows no more, and on PostgreSQL they hold an advisory lock. Each
write is a few milliseconds of a job that takes seconds, and in return no two can race.
"""

from __future__ import annotations

import re
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy.dialects import postgresql, sqlite

from offramp_service.base.errors import BadSetting, DiskFull, Outage, Outdated
from offramp_service.base.settings import Settings, spell
from offramp_service.db.queue import Queue
from offramp_service.db.schema import REVISION
from offramp_service.db.signals import CHANNEL, QUEUED, UNTIDY, Signals

T = TypeVar("T")

_WRITE_LOCK = int.from_bytes(b"offramp", "big")
_LOCK_SECONDS = 30
_FROZEN_SECONDS = 10
"""PostgreSQL ends a transaction that is idle this long, so a frozen process frees the lock."""


class Transaction:
    def __init__(self, connection: sa.Connection, queue: Queue) -> None:
        self.connection = connection
        self.execute = connection.execute
        self.topics: set[str] = set()
        """The signals to send if the transaction commits."""
        self.callbacks: list[Callable[[], object]] = []
        self._queue = queue
        self._shared = connection.dialect.name == "postgresql"

    @cached_property
    def now(self) -> float:
        """By the database's clock, which is the one that all machines share."""
        if not self._shared:
            return time.time()
        query = sa.text("SELECT extract(epoch FROM clock_timestamp())")
        return float(self.execute(query).scalar_one())

    def upsert(self, table: sa.Table, values: dict[str, Any], **instead: Any) -> None:
        """Insert a row, or update the one with its key: with `instead` if given."""
        insert = (postgresql if self._shared else sqlite).insert(table).values(values)
        self.execute(
            insert.on_conflict_do_update(index_elements=table.primary_key, set_=instead or values)
        )

    def afterwards(self, callback: Callable[[], object]) -> None:
        """Call it if the transaction commits."""
        self.callbacks.append(callback)

    def check_revision(self) -> None:
        found = self.execute(sa.text("SELECT version_num FROM alembic_version")).scalar()
        if found != REVISION:
            raise Outdated(
                f"The database has version {found}, and this process knows {REVISION}. Upgrade "
                "the process, or if the database was restored, start it again."
            )

    def enqueue(self, job_id: str, owner: str, turn: int, pool: str | None) -> str:
        """Give the job a place in the queue, and return its ticket."""
        self.topics.add(QUEUED)
        return self._queue.enqueue(self.connection, job_id, owner, turn, pool)

    def withdraw(self, ticket: str) -> None:
        """Spare the workers a ticket that no job holds any more. They would only drop it."""

        def cancel() -> None:
            with suppress(Outage), outages():
                self._queue.withdraw([ticket])

        self.afterwards(cancel)


class Database:
    def __init__(self, url: sa.URL) -> None:
        self.url = url
        self.is_shared = url.get_backend_name() == "postgresql"
        self.engine = _postgresql_engine(url) if self.is_shared else _sqlite_engine(url)
        self.queue = Queue(self.engine)
        self.signals = Signals()
        # Threads line up here: SQLite would have them poll, and PostgreSQL hold a connection each.
        self._turn = threading.Lock()
        self._closed = threading.Event()

    @staticmethod
    def open(settings: Settings) -> Database:
        if settings.database_url is None:
            return Database(sa.URL.create("sqlite", database=str(settings.data_dir / "offramp.db")))
        try:
            url = sa.make_url(settings.database_url.get_secret_value())
        except (ValueError, sa.exc.ArgumentError):
            raise BadSetting(
                f"{spell('database_url')} is not postgresql://USER:PASSWORD@HOST:PORT/NAME."
            ) from None
        return Database(url.set(drivername="postgresql+psycopg"))

    def migrate(self) -> None:
        config = Config()
        folder = str(Path(__file__).with_name("migrations"))
        config.set_main_option("script_location", folder.replace("%", "%%"))
        setting = spell("database_url" if self.is_shared else "data_dir")
        try:
            with self._write() as tx:
                config.attributes["connection"] = tx.connection
                command.upgrade(config, "head")
            with outages():
                self.queue.migrate()
        except CommandError as error:
            raise BadSetting(
                f"{setting}: the database belongs to a newer Offramp or to another program "
                f"({error}). Upgrade, or give Offramp a database of its own."
            ) from None
        except sa.exc.DBAPIError as error:
            raise BadSetting(f"{setting}: the database cannot be used: {error.orig}") from None
        except Outage as outage:
            # A refused connection has no error code, only the server's words.
            if re.search("authentication failed|does not exist|no password", str(outage)):
                raise BadSetting(f"{setting}: {outage}") from None
            raise

    def listen(self) -> None:
        """Receive the signals of other processes too."""
        if self.is_shared:
            url = self.url.set(drivername="postgresql").render_as_string(hide_password=False)
            relay = self.signals.relay
            threading.Thread(target=relay, args=(url, self._closed), daemon=True).start()

    def check(self) -> None:
        with self.read() as tx:
            tx.check_revision()

    def close(self) -> None:
        self._closed.set()
        self.engine.dispose()

    @contextmanager
    def read(self) -> Iterator[Transaction]:
        """Never waits for a writer. Each statement sees the latest commit."""
        with outages(), self.engine.connect() as connection:
            yield Transaction(connection, self.queue)

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        """A migration takes the same lock, so no write comes after one that outdates it."""
        with self._write() as tx:
            tx.check_revision()
            yield tx

    @contextmanager
    def _write(self) -> Iterator[Transaction]:
        if not self._turn.acquire(timeout=_LOCK_SECONDS):
            raise Outage("The database does not answer.")
        try:
            with outages(), self.engine.begin() as connection:
                tx = Transaction(connection, self.queue)
                if self.is_shared:
                    connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_WRITE_LOCK})")
                else:
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                yield tx
                # Waking every janitor would have them all do the same work. The others look soon.
                if self.is_shared and (topics := tx.topics - {UNTIDY}):
                    tx.execute(sa.select(*(sa.func.pg_notify(CHANNEL, each) for each in topics)))
        finally:
            self._turn.release()
        for callback in tx.callbacks:
            callback()
        for topic in tx.topics:
            self.signals.send(topic)


@contextmanager
def outages() -> Iterator[None]:
    """Turn errors that come from the database's state into `Outage`. Others are bugs, and pass."""
    try:
        yield
    except sa.exc.TimeoutError:
        raise Outage("The database does not answer.") from None
    except sa.exc.DBAPIError as error:
        cause = error.orig
        sqlite_code = getattr(cause, "sqlite_errorcode", None)
        if sqlite_code == sqlite3.SQLITE_FULL or getattr(cause, "sqlstate", None) == "53100":
            raise DiskFull("The disk of the server's database is full.") from None
        passing = sa.exc.OperationalError | sa.exc.InterfaceError | sa.exc.InternalError
        if error.connection_invalidated or isinstance(error, passing):
            reason = str(cause).partition("\n")[0]
            raise Outage(f"The database is out of reach: {reason}") from None
        raise


def batches(items: Sequence[T], size: int = 500) -> Iterator[Sequence[T]]:
    """Few enough for one statement's parameters."""
    for start in range(0, len(items), size):
        yield items[start : start + size]


def _sqlite_engine(url: sa.URL) -> sa.Engine:
    engine = sa.create_engine(
        url, pool_size=8, max_overflow=-1, connect_args={"timeout": _LOCK_SECONDS}
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA journal_mode = WAL")  # Readers then never wait for a writer.
        connection.execute("PRAGMA synchronous = FULL")

    return engine


def _postgresql_engine(url: sa.URL) -> sa.Engine:
    engine = sa.create_engine(
        url,
        pool_size=5,
        max_overflow=10,
        pool_timeout=10,
        pool_pre_ping=True,
        connect_args={"connect_timeout": 5, "keepalives_idle": 20, "tcp_user_timeout": 30_000},
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.execute(f"SET idle_in_transaction_session_timeout = '{_FROZEN_SECONDS}s'")
        connection.execute(f"SET lock_timeout = '{_LOCK_SECONDS}s'")
        connection.execute(f"SET offramp.revision = '{REVISION}'")  # See revision 0006.
        connection.commit()

    return engine
