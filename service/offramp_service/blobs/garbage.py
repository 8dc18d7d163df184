"""The list of stored objects that nothing refers to.

A key is reserved here before its object is written, and adopted by the transaction that first
refers to it. So whatever a crash leaves behind is listed, and no export is ever deleted merely
because it was found in the storage.
"""

from __future__ import annotations

import sqlalchemy as sa

from offramp_service.base.errors import Outage
from offramp_service.db.database import Transaction, batches
from offramp_service.db.schema import garbage
from offramp_service.db.signals import UNTIDY

_WRITE_SECONDS = 900
_DELETING = 0.0
"""As a due time: the deletion has begun."""


def reserve(tx: Transaction, key: str, seconds: float = _WRITE_SECONDS) -> None:
    tx.execute(garbage.insert(), {"key": key, "due": tx.now + seconds})


def adopt(tx: Transaction, key: str) -> None:
    removal = garbage.delete().where(garbage.c.key == key, garbage.c.due > _DELETING)
    if not tx.execute(removal).rowcount:
        raise Outage("The storage took too long over a write.")


def discard(tx: Transaction, key: str | None) -> None:
    """Have an object deleted, or all under a prefix."""
    if key is not None:
        tx.upsert(garbage, {"key": key, "due": tx.now})
        tx.topics.add(UNTIDY)


def spare(tx: Transaction, key: str) -> None:
    """Take a key off the list whatever its state. Only safe while nobody can be deleting."""
    tx.execute(garbage.delete().where(garbage.c.key == key))


def listed(tx: Transaction) -> set[str]:
    return set(tx.execute(sa.select(garbage.c.key)).scalars())


def is_due(tx: Transaction) -> bool:
    return tx.execute(sa.select(sa.exists().where(garbage.c.due <= tx.now))).scalar_one()


def mark_due(tx: Transaction, limit: int) -> list[str]:
    """The keys to delete now. None of them can be adopted any more."""
    due = sa.select(garbage.c.key).where(garbage.c.due <= tx.now).limit(limit)
    keys = list(tx.execute(due).scalars())
    for batch in batches(keys):
        tx.execute(garbage.update().where(garbage.c.key.in_(batch)).values(due=_DELETING))
    return keys


def forget(tx: Transaction, keys: list[str]) -> None:
    """Take deleted keys off the list, except those that were discarded again meanwhile."""
    for batch in batches(keys):
        tx.execute(garbage.delete().where(garbage.c.key.in_(batch), garbage.c.due == _DELETING))
