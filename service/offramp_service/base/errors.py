"""What the service refuses or cannot do. The API gives each kind its gRPC status."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from offramp.errors import OfframpError


class ServiceError(OfframpError):
    """Its message is meant for the caller or the operator."""


class BadSetting(ServiceError):
    """The process cannot start as it is configured."""


class Invalid(ServiceError):
    pass


class Unauthenticated(ServiceError):
    pass


class Forbidden(ServiceError):
    pass


class NotFound(ServiceError):
    pass


class Conflict(ServiceError):
    """The id belongs to a job with other contents."""


class WrongState(ServiceError):
    pass


class OutOfRange(ServiceError):
    pass


class Changed(ServiceError):
    """An artifact was replaced while it was being read."""


class Corrupt(ServiceError):
    """Bytes do not match their digest, or a stored object is gone."""


class Outage(ServiceError):
    """The database or the storage cannot serve now. This never fails a job."""


class DiskFull(Outage):
    pass


class Outdated(Outage):
    """The database has another version than this process, for which that outage never ends."""


@contextmanager
def disk_errors(what: str) -> Iterator[None]:
    """Turn the operating system's errors about `what` into outages."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFull(f"The server's disk is full: there is no room in {what}.") from error
        raise Outage(f"The server cannot use {what}: {error}") from error
