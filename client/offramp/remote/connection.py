"""A channel to one server, whose failures come out as Offramp's errors."""

from __future__ import annotations

import ipaddress
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.request import getproxies_environment, proxy_bypass

import grpc

from offramp.config import settings
from offramp.errors import (
    AuthenticationError,
    IntegrityError,
    JobNotFound,
    OfframpError,
    RequestRejected,
    ServerTooOld,
    ServerUnavailable,
    UsageError,
)
from offramp.v1 import export_pb2 as pb
from offramp.v1.export_pb2_grpc import ExportServiceStub

CALL_SECONDS = 30.0

_ADDRESS = re.compile(r"(?:(grpcs?)://)?(\[[0-9a-f:.]+\]|[\w.-]+):(\d{1,5})/?", re.IGNORECASE)
_OVERSIZED = re.compile(r"larger than max|size exceeds", re.IGNORECASE)
_FROM_PROXY = re.compile(r"header with status: (\d{3})")
_NOT_CONNECTED = re.compile(r"failed to connect|resol(v|ution)", re.IGNORECASE)
_OPTIONS = (
    ("grpc.max_receive_message_length", 64 * 2**20),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    # A new channel then connects at once, and does not inherit an old one's backoff.
    ("grpc.use_local_subchannel_pool", 1),
)
_TOO_LARGE = (
    "It limits the size of requests, and chunks have up to 32 MiB. In nginx, set "
    "`client_max_body_size 0;`, and for ingress-nginx, `proxy-body-size: 0`."
)
_REJECTIONS = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.ALREADY_EXISTS,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.OUT_OF_RANGE,
    grpc.StatusCode.ABORTED,
    grpc.StatusCode.UNIMPLEMENTED,
)


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    tls: bool

    @staticmethod
    def parse(given: str | None) -> Address:
        text = given or settings.variable("OFFRAMP_ADDRESS") or settings.DEFAULT_ADDRESS
        match = _ADDRESS.fullmatch(text.strip()) if isinstance(text, str) else None
        if match is None or not 0 < int(match[3]) < 2**16:
            raise UsageError(
                f"{text!r} is not an address. Write HOST:PORT, or grpcs://HOST:PORT for TLS."
            )
        return Address(match[2].lower(), int(match[3]), (match[1] or "").lower() == "grpcs")

    def __str__(self) -> str:
        return f"{'grpcs://' if self.tls else ''}{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def proxy(self) -> str | None:
        """The HTTP proxy that the usual variables name for it. Loopback has none."""
        proxies = getproxies_environment()
        found = next(filter(None, map(proxies.get, ("grpc", "https", "http"))), None)
        if not found or self.is_loopback or proxy_bypass(f"{self.host}:{self.port}"):
            return None
        return found if "://" in found else f"http://{found}"

    def is_same(self, other: str) -> bool:
        return str(self).replace("localhost:", "127.0.0.1:") == other.replace(
            "localhost:", "127.0.0.1:"
        )


class Connection:
    """Connects on first use. Safe to share between threads, and to pickle."""

    def __init__(self, address: str | None, token: str | None) -> None:
        self.address = Address.parse(address)
        self.token = token.strip() if token else settings.variable("OFFRAMP_TOKEN")
        if self.token and not (self.token.isascii() and self.token.isprintable()):
            raise UsageError("The token has characters that are not printable ASCII.")
        self._open: tuple[int, Any] | None = None
        self._goes_direct = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (str(self.address), self.token)

    def call(self, method: str, request: Any, timeout: float = CALL_SECONDS) -> Any:
        """Make a call with one response. `request` is a message or an iterator of them."""
        with self._translated():
            try:
                return self._call(method, request, timeout)
            except grpc.RpcError as error:
                if not (self.address.proxy and _NOT_CONNECTED.search(error.details() or "")):
                    raise
                # Many nodes have a proxy for the internet, which does not reach their own cluster.
                self._goes_direct, self._open = not self._goes_direct, None
                if isinstance(request, Iterator):
                    raise
                return self._call(method, request, timeout)

    def stream(self, method: str, request: Any) -> Iterator[Any]:
        """Make a call with many responses. It has no deadline: keepalive finds a dead server."""
        with self._translated():
            responses = getattr(self._stub(), method)(request, metadata=self._metadata())
            try:
                yield from responses
            finally:
                responses.cancel()

    def require(self, protocol: int, timeout: float = CALL_SECONDS) -> pb.GetServerInfoResponse:
        """Raise unless the server speaks this version of the protocol."""
        request = pb.GetServerInfoRequest()
        info: pb.GetServerInfoResponse = self.call("GetServerInfo", request, timeout)
        if (theirs := info.protocol or 1) < protocol:
            self.close()  # During an upgrade, the next replica may be a new one.
            raise ServerTooOld(
                f"The server at {self.address} is older than this client: it speaks protocol "
                f"{theirs}, and the client {protocol}. Upgrade the server."
            )
        return info

    def close(self) -> None:
        """Let go of the channel, which ends with its last call. A later call connects again."""
        self._open = None

    def _call(self, method: str, request: Any, timeout: float) -> Any:
        return getattr(self._stub(), method)(request, timeout=timeout, metadata=self._metadata())

    def _stub(self) -> Any:
        current = self._open
        if current is None or current[0] != os.getpid():
            target = f"{self.address.host}:{self.address.port}"
            proxy = None if self._goes_direct else self.address.proxy
            route = ("grpc.http_proxy", proxy) if proxy else ("grpc.enable_http_proxy", 0)
            if self.address.tls:
                channel = grpc.secure_channel(target, _credentials(), (*_OPTIONS, route))
            else:
                channel = grpc.insecure_channel(target, (*_OPTIONS, route))
            current = self._open = os.getpid(), ExportServiceStub(channel)
        return current[1]

    def _metadata(self) -> tuple[tuple[str, str], ...]:
        token = self.token
        if token is None and self.address.is_loopback:
            try:  # Read each time: the server that makes it may start after the trainer.
                token = settings.token_file().read_text().strip()
            except OSError:
                token = None
        return (("authorization", f"Bearer {token}"),) if token else ()

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise self._translate(error.code(), error.details() or "") from None

    def _translate(self, code: grpc.StatusCode, details: str) -> OfframpError:
        status = int(found[1]) if (found := _FROM_PROXY.search(details)) else None
        if status not in (None, 401, 403):  # gRPC would take a 404 for a call that does not exist.
            self.close()
            cure = _TOO_LARGE if status == 413 else "Its server may be restarting."
            return ServerUnavailable(f"A proxy at {self.address} answered HTTP {status}. {cure}")
        if code is grpc.StatusCode.UNAUTHENTICATED:
            problem = "rejected the token" if self._metadata() else "needs a token"
            return AuthenticationError(
                f"The server at {self.address} {problem}. Set OFFRAMP_TOKEN to one that it accepts."
            )
        if code is grpc.StatusCode.PERMISSION_DENIED:
            return AuthenticationError(f"The server at {self.address} denied the token: {details}")
        if code is grpc.StatusCode.NOT_FOUND:
            return JobNotFound(details)
        if code is grpc.StatusCode.DATA_LOSS:
            return IntegrityError(details)
        if code in _REJECTIONS:
            return RequestRejected(details)
        # gRPC's own refusal has the code of a full disk, for which trying again does help.
        if code is grpc.StatusCode.RESOURCE_EXHAUSTED and _OVERSIZED.search(details):
            return RequestRejected(f"A message to or from {self.address} is too large: {details}")
        self.close()
        if code is grpc.StatusCode.DEADLINE_EXCEEDED:
            return ServerUnavailable(f"The server at {self.address} did not answer in time.")
        reason = details.rpartition("last error: ")[2].removeprefix("UNKNOWN: ").rstrip(". ")
        return ServerUnavailable(f"The server at {self.address} is unavailable ({reason}).")


def _credentials() -> grpc.ChannelCredentials:
    def read(name: str) -> bytes | None:
        path = settings.variable(name)
        try:
            return Path(path).expanduser().read_bytes() if path else None
        except OSError as error:
            raise AuthenticationError(f"{name} names a file that cannot be read: {error}") from None

    key, certificate = read("OFFRAMP_TLS_CLIENT_KEY"), read("OFFRAMP_TLS_CLIENT_CERT")
    if (key is None) != (certificate is None):
        raise AuthenticationError("Set both OFFRAMP_TLS_CLIENT_CERT and OFFRAMP_TLS_CLIENT_KEY.")
    return grpc.ssl_channel_credentials(read("OFFRAMP_TLS_CA"), key, certificate)
