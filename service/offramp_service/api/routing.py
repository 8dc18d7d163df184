"""What happens around every call: the token is checked, and an error becomes a status.

Each method is served as if its requests were a stream, which is the same on the wire. That lets us
check the token before we read a byte, and name a request that cannot be parsed.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from offramp.v1 import export_pb2 as pb
from offramp_service.api.gate import Gate, note_change, role_for
from offramp_service.api.tokens import Caller, Tokens
from offramp_service.base import errors, metrics
from offramp_service.base.logs import log

T = TypeVar("T")
M = TypeVar("M", bound=Message)

SERVICE = pb.DESCRIPTOR.services_by_name["ExportService"]

_STALL_SECONDS = 120
_MAX_DETAILS = 600  # Characters. Encoded they must stay well within the 8 kB of a trailer.
_CODES: dict[type[errors.ServiceError], grpc.StatusCode] = {
    errors.Invalid: grpc.StatusCode.INVALID_ARGUMENT,
    errors.Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    errors.Forbidden: grpc.StatusCode.PERMISSION_DENIED,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.Conflict: grpc.StatusCode.ALREADY_EXISTS,
    errors.WrongState: grpc.StatusCode.FAILED_PRECONDITION,
    errors.OutOfRange: grpc.StatusCode.OUT_OF_RANGE,
    errors.Changed: grpc.StatusCode.ABORTED,
    errors.Corrupt: grpc.StatusCode.DATA_LOSS,
    errors.DiskFull: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Outage: grpc.StatusCode.UNAVAILABLE,
}


class ThreadPool:
    """Threads for one kind of blocking work, so that no kind can hold up another."""

    def __init__(self, name: str, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix=name)

    async def __call__(self, function: Callable[..., T], *arguments: Any) -> T:
        future = self._pool.submit(contextvars.copy_context().run, function, *arguments)
        result = asyncio.wrap_future(future)
        try:
            return await asyncio.shield(result)
        except asyncio.CancelledError:
            # The caller is about to close or remove what the thread is using.
            if not future.cancel():
                await asyncio.gather(result, return_exceptions=True)
            raise


@dataclass(frozen=True)
class Access:
    """What decides on every call, with the threads in which it may block."""

    tokens: Tokens
    gate: Gate
    pool: ThreadPool


class Rpc(Generic[M]):
    """A handler has no other way to its request or to its client, so none can skip the gate."""

    def __init__(
        self, access: Access, context: grpc.aio.ServicerContext[bytes, bytes], request_type: type[M]
    ) -> None:
        self._access = access
        self._context = context
        self._request_type = request_type
        self._request: M | None = None
        self.caller = self.authenticate()

    def authenticate(self) -> Caller:
        """A call that lasts asks again, since its token may have been changed or withdrawn."""
        metadata: dict[str, Any] = dict(self._context.invocation_metadata() or ())
        self.caller = self._access.tokens.authenticate(metadata.get("authorization"))
        return self.caller

    async def request(self) -> M:
        if (message := await self.next()) is None:
            raise errors.Invalid("The call has no request.")
        if self.caller.scope.is_limited:
            await self._access.pool(self._access.gate.admit, self.caller, message)
        self._request = message
        return message

    async def next(self) -> M | None:
        """The next message of a stream. A stream that was cut may seem to have ended."""
        try:
            async with asyncio.timeout(_STALL_SECONDS):
                data = await self._context.read()
            return self._request_type.FromString(data) if isinstance(data, bytes) else None
        except TimeoutError:
            raise errors.Outage(f"Nothing arrived for {_STALL_SECONDS} s.") from None
        except DecodeError:
            raise errors.Invalid(f"The request is not a {self._request_type.__name__}.") from None

    async def send(self, message: Message) -> None:
        await self._context.write(self._released(message))

    def finish(self, response: Message | None) -> bytes:
        if self._request is not None:
            note_change(self.caller, self._request, "api")
        return self._released(response) if response else b""

    def _released(self, message: Message) -> bytes:
        self._access.gate.release(self.caller, message)
        return message.SerializeToString()


Handler = Callable[[Rpc[Any]], Awaitable[Message | None]]
"""Returns the response, or else sends a stream of them."""


def unary(pool: ThreadPool, answer: Callable[[Any, Caller], Message]) -> Handler:
    """Serve a blocking function from a request to its response."""

    async def handle(call: Rpc[Any]) -> Message:
        return await pool(answer, await call.request(), call.caller)

    return handle


def dispatcher(route: Callable[[str], Handler], access: Access) -> grpc.GenericRpcHandler:
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
    for method in SERVICE.methods:
        guarded = _guard(method, route(method.name), access)
        if method.server_streaming:
            handlers[method.name] = grpc.stream_stream_rpc_method_handler(guarded)
        else:
            handlers[method.name] = grpc.stream_unary_rpc_method_handler(guarded)
    return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)


def _guard(method: Any, handler: Handler, access: Access) -> Callable[..., Awaitable[bytes]]:
    name, request_type = method.name, GetMessageClass(method.input_type)

    async def guarded(_: object, context: grpc.aio.ServicerContext[bytes, bytes]) -> bytes:
        response, code, details = b"", grpc.StatusCode.OK, ""
        try:
            call = Rpc(access, context, request_type)
            call.caller.require(role_for(name))
            response = call.finish(await handler(call))
        except errors.ServiceError as error:
            code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
            details = str(error)[:_MAX_DETAILS]
            log.debug("call refused", method=name, code=code.name, reason=details)
        except grpc.aio.BaseError:
            code = grpc.StatusCode.CANCELLED  # The client left while we were answering.
        except Exception:
            log.exception("call hit a fault in the server", method=name)
            code, details = grpc.StatusCode.INTERNAL, "The server failed. Its log has the details."
        metrics.CALLS.labels(name, code.name).inc()
        context.set_code(code)
        context.set_details(details)
        return response

    return guarded
