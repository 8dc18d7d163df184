"""What has happened, recorded in the transaction in which it did.

Writers take turns, so the sequence is the order of commits, and has no gaps. A restored database
uses numbers again, which is why a cursor also holds its event's nonce.
"""

from __future__ import annotations

import re
import secrets
from typing import NamedTuple

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from offramp_service.base.errors import Invalid, OutOfRange
from offramp_service.db.database import Transaction
from offramp_service.db.model import Job
from offramp_service.db.schema import events
from offramp_service.db.signals import HAPPENED

OLDEST = "oldest"


class Cursor(NamedTuple):
    """The place after an event. The default lies before the very first."""

    sequence: int = 0
    nonce: str = "0"

    def __str__(self) -> str:
        return f"{self.sequence}-{self.nonce}"


class Change(Struct, frozen=True, omit_defaults=True):
    """The stored record: only add fields."""

    type: str
    job: Job | None
    alias: str = ""
    previous_job_id: str = ""
    reason: str = ""


class StoredEvent(NamedTuple):
    cursor: Cursor
    time: float
    run: str
    change: Change


def record(tx: Transaction, run: str, change: Change) -> None:
    cursor = Cursor(newest(tx).sequence + 1, secrets.token_hex(6))
    row = {"time": tx.now, "run": run, "record": msgspec.msgpack.encode(change)}
    tx.execute(events.insert(), cursor._asdict() | row)
    tx.topics.add(HAPPENED)


def newest(tx: Transaction) -> Cursor:
    query = sa.select(events.c.sequence, events.c.nonce).order_by(events.c.sequence.desc())
    return Cursor(*tx.execute(query.limit(1)).first() or ())


def place(tx: Transaction, text: str) -> Cursor:
    """Where a client wants to begin."""
    if not text:
        return newest(tx)
    if text == OLDEST:
        query = sa.select(events.c.sequence, events.c.nonce).order_by(events.c.sequence)
        first = tx.execute(query.limit(1)).first()
        return Cursor(*first) if first and first.sequence > 1 else Cursor()
    if not (match := re.fullmatch(r"([0-9]{1,18})-([0-9a-f]{1,12})", text)):
        raise Invalid("The cursor is not one that this server gave out.")
    return Cursor(int(match[1]), match[2])


def check(tx: Transaction, cursor: Cursor) -> None:
    """Raise unless all that happened after the cursor is known."""
    if cursor == Cursor():
        is_known = tx.execute(sa.select(sa.func.min(events.c.sequence))).scalar() in (None, 1)
    else:
        query = sa.select(events.c.nonce).where(events.c.sequence == cursor.sequence)
        is_known = tx.execute(query).scalar() == cursor.nonce
    if not is_known:
        raise OutOfRange(
            "Events after this cursor are no longer kept, or the database was restored since. "
            "Read the present state, and follow events without a cursor."
        )


def between(
    tx: Transaction, after: int, until: int, *conditions: sa.ColumnElement[bool], limit: int
) -> list[StoredEvent]:
    query = events.select().where(events.c.sequence.between(after + 1, until), *conditions)
    return [
        StoredEvent(
            Cursor(row.sequence, row.nonce),
            row.time,
            row.run,
            msgspec.msgpack.decode(row.record, type=Change),
        )
        for row in tx.execute(query.order_by(events.c.sequence).limit(limit))
    ]


def expired(tx: Transaction, limit: int, seconds: float) -> list[int]:
    """The newest of the old events stays, for the cursors that lie right after it."""
    old = sa.select(events.c.sequence).where(events.c.time < tx.now - seconds)
    last = tx.execute(old.order_by(events.c.time.desc()).limit(1)).scalar() or 0
    query = sa.select(events.c.sequence).where(events.c.sequence < last)
    return list(tx.execute(query.order_by(events.c.sequence).limit(limit)).scalars())


def drop(tx: Transaction, sequence: int) -> None:
    tx.execute(events.delete().where(events.c.sequence == sequence))
