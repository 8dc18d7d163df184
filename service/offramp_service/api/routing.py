"""What happens around every call: the token is checked, and an error becomes a status.

Each method is served as if its requests were a stream, which is the same on the wire. That lets us
check the token before we read a byte, and name a request that cannot be parsed.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from offramp.v1 import export_pb2 as pb
from offramp_service.api.tokens import Caller, Role, Tokens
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
class Rpc(Generic[M]):
    caller: Caller
    _context: grpc.aio.ServicerContext[bytes, bytes]
    _request_type: type[M]

    async def request(self) -> M:
        if (message := await self.next(self._request_type.FromString)) is None:
            raise errors.Invalid("The call has no request.")
        return message

    async def next(self, decode: Callable[[bytes], T]) -> T | None:
        """The next message of a stream. A stream that was cut may seem to have ended."""
        try:
            async with asyncio.timeout(_STALL_SECONDS):
                data = await self._context.read()
            return decode(data) if isinstance(data, bytes) else None
        except TimeoutError:
            raise errors.Outage(f"Nothing arrived for {_STALL_SECONDS} s.") from None
        except DecodeError:
            raise errors.Invalid(f"The request is not a {self._request_type.__name__}.") from None

    async def send(self, message: Message) -> None:
        await self._context.write(message.SerializeToString())


Handler = Callable[[Rpc[Any]], Awaitable[Message | None]]
"""Returns the response, or else sends a stream of them."""


def unary(pool: ThreadPool, answer: Callable[[Any, Caller], Message]) -> Handler:
    """Serve a blocking function from a request to its response."""

    async def handle(call: Rpc[Any]) -> Message:
        return await pool(answer, await call.request(), call.caller)

    return handle


def dispatcher(
    routes: Mapping[str, tuple[Role, Handler]], tokens: Tokens
) -> grpc.GenericRpcHandler:
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
    for method in SERVICE.methods:
        guarded = _guard(
            method.name, GetMessageClass(method.input_type), *routes[method.name], tokens
        )
        if method.server_streaming:
            handlers[method.name] = grpc.stream_stream_rpc_method_handler(guarded)
        else:
            handlers[method.name] = grpc.stream_unary_rpc_method_handler(guarded)
    return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)


def _guard(
    name: str, request_type: type[Message], role: Role, handler: Handler, tokens: Tokens
) -> Callable[..., Awaitable[bytes]]:
    async def guarded(_: object, context: grpc.aio.ServicerContext[bytes, bytes]) -> bytes:
        response, code, details = None, grpc.StatusCode.OK, ""
        try:
            metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
            caller = tokens.authenticate(metadata.get("authorization"))
            caller.require(role)
            response = await handler(Rpc(caller, context, request_type))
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
        return response.SerializeToString() if response else b""

    return guarded
