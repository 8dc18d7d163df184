"""The gRPC server: its routes, its port, health and reflection."""

from __future__ import annotations

import asyncio
import re
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_health.v1.health import SERVICE_NAME as HEALTH
from grpc_health.v1.health import aio as health_aio
from grpc_reflection.v1alpha import reflection

from offramp_service.api.gate import Gate
from offramp_service.api.handlers import Handlers
from offramp_service.api.requests import LIMITS
from offramp_service.api.routing import SERVICE, Access, Handler, ThreadPool, dispatcher, unary
from offramp_service.api.tokens import Tokens
from offramp_service.api.transfers import Transfers
from offramp_service.api.waiting import Waiting
from offramp_service.backend import Backend
from offramp_service.base.errors import BadSetting
from offramp_service.base.settings import HostPort, ServeSettings, spell
from offramp_service.base.threads import Periodic

_GRACE_SECONDS = 5
_OPTIONS = {
    "grpc.so_reuseport": 0,  # Or two servers share a port without a word.
    "grpc.max_receive_message_length": LIMITS.max_message_bytes,
    "grpc.max_send_message_length": LIMITS.max_message_bytes,
    # A frozen client would hold its upload's place for ever.
    "grpc.keepalive_time_ms": 30_000,
    "grpc.http2.ping_timeout_ms": 30_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,
    # A small, fixed window bounds what a stream that waits for its turn can make us buffer. It
    # opens for the whole of a message that is being read.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 2**18,
    "grpc.http2.max_frame_size": 2**20,
}


def _router(
    handlers: Handlers, transfers: Transfers, waiting: Waiting, reads: ThreadPool
) -> Callable[[str], Handler]:
    """A call is served by the method of its name."""
    lists, writes = ThreadPool("list", 2), ThreadPool("write", 4)

    def route(method: str) -> Handler:
        name = re.sub("(?<=.)(?=[A-Z])", "_", method).lower()
        if hasattr(handlers, name):
            pool = {"get": reads, "list": lists}.get(name.partition("_")[0], writes)
            return unary(pool, getattr(handlers, name))
        handler: Handler = getattr(transfers, name, None) or getattr(waiting, name)
        return handler

    return route


@asynccontextmanager
async def serving(
    settings: ServeSettings, backend: Backend, tokens: Tokens, is_healthy: Callable[[], bool]
) -> AsyncIterator[str]:
    """Yields the address as a client spells it."""
    reads = ThreadPool("read", 4)
    waiting = Waiting(backend, reads)
    route = _router(
        Handlers(settings, backend), Transfers(settings, backend, reads), waiting, reads
    )
    access = Access(tokens, Gate(backend.database), reads)
    server = grpc.aio.server(handlers=[dispatcher(route, access)], options=[*_OPTIONS.items()])
    health_servicer = health_aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    reflection.enable_server_reflection(
        [SERVICE.full_name, HEALTH, reflection.SERVICE_NAME], server
    )
    address = HostPort(settings.listen.host, _bind(server, settings))

    async def report_health() -> None:
        response, reported = health_pb2.HealthCheckResponse, None
        while True:
            status = response.SERVING if is_healthy() else response.NOT_SERVING
            for name in ("", SERVICE.full_name) if status != reported else ():
                await health_servicer.set(name, status)
            reported = status
            await asyncio.sleep(0.25)

    reporter = asyncio.create_task(report_health())
    rotation = Periodic("tokens", 1, tokens.refresh)
    rotation.start()
    await server.start()
    try:
        yield f"grpcs://{address}" if settings.tls_cert else str(address)
    finally:
        reporter.cancel()
        rotation.stop()
        waiting.close()
        await server.stop(_GRACE_SECONDS)


def _bind(server: grpc.aio.Server, settings: ServeSettings) -> int:
    address = settings.listen
    try:
        # gRPC does not say why it failed, and is content if one of a name's addresses is free.
        for family, _, _, _, where in socket.getaddrinfo(
            address.host, address.port, type=socket.SOCK_STREAM, flags=socket.AI_ADDRCONFIG
        ):
            socket.create_server(where, family=family).close()
        if credentials := _credentials(settings):
            return server.add_secure_port(str(address), credentials)
        return server.add_insecure_port(str(address))
    except (OSError, RuntimeError, UnicodeError) as error:
        raise BadSetting(f"{spell('listen')}: cannot listen on {address}: {error}.") from None


def _credentials(settings: ServeSettings) -> grpc.ServerCredentials | None:
    cert, key, authority = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert and key):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # Only to learn what is wrong with a file.
    try:
        context.load_cert_chain(cert, key, password="")
    except OSError as error:
        raise BadSetting(
            f"{spell('tls_cert')} and {spell('tls_key')} must be a certificate and its own key, "
            f"in PEM and with no passphrase: {error}."
        ) from None
    try:
        if authority:
            context.load_verify_locations(authority)
    except OSError as error:
        raise BadSetting(f"{spell('tls_client_ca')} holds no certificate: {error}.") from None
    return grpc.ssl_server_credentials(
        [(key.read_bytes(), cert.read_bytes())],
        root_certificates=authority.read_bytes() if authority else None,
        require_client_auth=authority is not None,
    )
