"""The interface of a storage back end."""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

import msgspec

from offramp_service.base.errors import BadSetting, Corrupt, Outage
from offramp_service.base.settings import spell

FORMAT_VERSION = 1
MARKER = "offramp.json"
BLOCK_BYTES = 2**20


class MissingObject(Corrupt):
    """The storage is there, and the object is not."""


class _Marker(msgspec.Struct):
    format: int
    id: str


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
    def location(self, key: str) -> str:
        """Where a person would look for the key."""

    @abstractmethod
    def _read(self, key: str, offset: int, block_bytes: int) -> Generator[bytes]:
        """Raises FileNotFoundError if the object is absent, or the whole storage is."""

    @abstractmethod
    def _create(self) -> None:
        """Make the folder or the bucket, unless it exists."""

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

    def check(self) -> None:
        """Raise `Outage` unless the storage is in its place."""
        if self._marker() is None:
            raise Outage(f"The storage at {self.location('')} is gone: it has no {MARKER}.")

    def identify(self) -> str | None:
        """The id that this storage got when it was created, or None if it has not been."""
        if (data := self._marker()) is None:
            return None
        with suppress(msgspec.DecodeError):
            marker = msgspec.json.decode(data, type=_Marker)
            if marker.format == FORMAT_VERSION:
                return marker.id
        raise BadSetting(
            f"{spell('storage_url')}: {self.location(MARKER)} does not announce format "
            f"{FORMAT_VERSION}. If a newer Offramp wrote it, upgrade this one."
        )

    def create(self) -> str:
        """Make the storage unless it exists, and return its id."""
        self._create()
        if existing := self.identify():
            return existing
        marker = _Marker(FORMAT_VERSION, secrets.token_hex(8))
        self.put(MARKER, msgspec.json.encode(marker))
        return marker.id

    def _marker(self) -> bytes | None:
        try:
            return b"".join(self._read(MARKER, 0, 4096))
        except FileNotFoundError:
            return None
