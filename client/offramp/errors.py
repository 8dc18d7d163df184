"""The errors that Offramp raises on purpose."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from offramp.remote.status import JobStatus


class OfframpError(Exception):
    """The base of every error that the library raises on purpose."""


class UsageError(OfframpError, ValueError, TypeError):
    """An argument or a setting is wrong."""


class CaptureError(OfframpError):
    """The model or its weights cannot be copied as they are."""


class SnapshotError(OfframpError):
    """A snapshot is truncated, inconsistent, or of a format that this version cannot read."""


class RebuildError(OfframpError):
    """A captured model needs something that the worker does not have."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class ServerUnavailable(OfframpError):
    """The server could not be reached, or cannot take the call now. Trying again may help."""


class ServerTooOld(ServerUnavailable):
    """The server has to be upgraded before it can take this client's snapshots."""


class AuthenticationError(OfframpError):
    """The token is missing or wrong, or its role does not allow the call."""


class RequestRejected(OfframpError):
    """The server understood the call and refused it. Trying again will not help."""


class JobNotFound(OfframpError, LookupError):
    """No job answers to that id, or the run has no job of the kind asked for."""


class ArtifactNotFound(OfframpError, LookupError):
    """The job has not stored a file of that name."""


class IntegrityError(OfframpError):
    """Bytes did not match their digest."""


class WaitTimeout(OfframpError, TimeoutError):
    """The job was not final when the time ran out. It goes on."""


class ExportFailed(OfframpError):
    """A job that had to succeed did not. `status` has the details."""

    def __init__(self, status: JobStatus) -> None:
        super().__init__(status)
        self.status = status

    def __str__(self) -> str:
        return str(self.status.error)
