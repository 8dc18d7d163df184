"""What a worker and a supervisor tell each other: a `Start`, then `Started`, then `Exited`."""

from __future__ import annotations

import socket
from typing import TypeVar

import msgspec
from msgspec import Struct

from offramp_service.sandbox.limits import Limits

CUE = b"!"

_Message = TypeVar("_Message", bound=Struct)


class Start(Struct, frozen=True):
    workspace: str
    limits: Limits
    private: tuple[str, ...]
    working_folder: str
    packages: str = ""
    """A folder that goes first on the job's path. The job loads them, and then awaits `CUE`."""


class Started(Struct, frozen=True):
    pid: int


class Exited(Struct, frozen=True):
    """Sent once every process of the job is dead."""

    exit_code: int
    """Negative for a signal."""
    exceeded: str | None
    """The field of `Limits` for which the supervisor killed the job."""
    log: str
    stacks: str
    """What `faulthandler` wrote."""
    setup_error: str
    """Why the process could not be confined. None of the job's code ran."""


def send(channel: socket.socket, message: Struct) -> None:
    body = msgspec.msgpack.encode(message)
    channel.sendall(len(body).to_bytes(4) + body)


def receive(channel: socket.socket, kind: type[_Message]) -> _Message:
    size = int.from_bytes(_read(channel, 4))
    return msgspec.msgpack.decode(_read(channel, size), type=kind)


def _read(channel: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (more := channel.recv(size - len(data))):
            raise ConnectionResetError
        data += more
    return data
