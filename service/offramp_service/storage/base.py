"""The interface of a storage back end."""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from offramp_service.base.errors import BadSetting, Corrupt, Outage
from offramp_service.base.settings import spell

FORMAT_VERSION = 1
MARKER = "offramp.json"
BLOCK_BYTES = 2**20


class MissingObject(Corrupt):
    """The storage is there, and the object is not."""


class Entry(NamedTuple):
    key: str
    size: int
    time: float
    """When it was written, by the storage's clock."""


class Stretch(NamedTuple):
    position: int
    size: int
    key: str
    offset: int
    """Where its bytes begin in that object."""


class Marker(msgspec.Struct, frozen=True):
    """Says that a storage is Offramp's, and which one it is."""

    format: int
    id: str
    generation: int = 0


class Storage(ABC):
    """Objects under keys such as `a/b/c`. Any method may raise `Outage`.

    A write is atomic, and durable once it returns.
    """

    @abstractmethod
    def put(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def put_file(self, key: str, path: Path) -> None:
        """Store a file that nobody will write to again, under a key that is new or was its own."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove an object, or all those under a key that ends in `/`. None need exist."""

    @abstractmethod
    def _list(self, prefix: str) -> Iterator[Entry]: ...

    @abstractmethod
    def location(self, key: str) -> str:
        """Where a person would look for the key."""

    @abstractmethod
    def _read(self, key: str, offset: int, block_bytes: int) -> Generator[bytes]:
        """Raises FileNotFoundError if the object is absent, or the whole storage is."""

    @abstractmethod
    def _create(self) -> None:
        """Make the folder or the bucket, unless it exists."""

    def join(self, key: str, path: Path, held: Iterable[Stretch]) -> None:
        """Store a file as `put_file` does. Other objects hold these stretches of it already."""
        self.put_file(key, path)

    def alias(self, source: str, key: str) -> None:  # noqa: B027
        """Give an object a second key, if that takes no room."""

    @property
    def folder(self) -> Path | None:
        """The local folder that writes go to, if there is one."""
        return None

    def read(self, key: str, offset: int = 0, block_bytes: int = BLOCK_BYTES) -> Generator[bytes]:
        """Yield the object's bytes from `offset` on, which must not lie past its last byte."""
        try:
            yield from self._read(key, offset, block_bytes)
        except FileNotFoundError:
            self.check()
            raise MissingObject(f"{self.location(key)} is missing from the storage.") from None

    def get(self, key: str) -> bytes:
        return b"".join(self.read(key, block_bytes=16 * BLOCK_BYTES))

    def entries(self, prefix: str) -> list[Entry]:
        """The objects at any depth under a prefix that ends in `/`, in no particular order."""
        found = list(self._list(prefix))
        self.check()  # A disk that is not mounted would seem to be empty.
        return found

    def check(self) -> None:
        """Raise `Outage` unless the storage is in its place."""
        if self._raw_marker() is None:
            raise self._gone()

    def marker(self) -> Marker:
        """For a storage that is in use, where a bad marker is an outage and must fail no job."""
        try:
            marker = self._marker()
        except BadSetting as error:
            raise Outage(str(error)) from None
        if marker is None:
            raise self._gone()
        return marker

    def mark(self, marker: Marker) -> None:
        self.put(MARKER, msgspec.json.encode(marker))

    def identify(self) -> str | None:
        """The id that this storage got when it was created, or None if it has not been."""
        marker = self._marker()
        return marker.id if marker else None

    def create(self) -> str:
        """Make the storage unless it exists, and return its id."""
        self._create()
        if existing := self.identify():
            return existing
        marker = Marker(FORMAT_VERSION, secrets.token_hex(8))
        self.mark(marker)
        return marker.id

    def _gone(self) -> Outage:
        return Outage(f"The storage at {self.location('')} is gone: it has no {MARKER}.")

    def _marker(self) -> Marker | None:
        if (data := self._raw_marker()) is None:
            return None
        with suppress(msgspec.DecodeError):
            marker = msgspec.json.decode(data, type=Marker)
            if marker.format == FORMAT_VERSION:
                return marker
        raise BadSetting(
            f"{spell('storage_url')}: {self.location(MARKER)} does not announce format "
            f"{FORMAT_VERSION}. If a newer Offramp wrote it, upgrade this one."
        )

    def _raw_marker(self) -> bytes | None:
        try:
            return b"".join(self._read(MARKER, 0, 4096))
        except FileNotFoundError:
            return None
