"""A policy for every request of an aiohttp session."""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from aiohttp import (
    BytesPayload,
    ClientConnectorError,
    ClientHandlerType,
    ClientMiddlewareType,
    ClientOSError,
    ClientRequest,
    ClientResponse,
    ClientResponseError,
    MultipartWriter,
    ServerDisconnectedError,
    SocketTimeoutError,
)

from .._callables.bookmarks import Bookmark
from .._callables.parameters import Args
from .._callables.target import Kind
from .._policy import RetryPolicy
from ._http import IDEMPOTENT_METHODS, KEY_HEADER, ReadAhead, Requests, cover, worth_reading

__all__ = ["retry_middleware"]

_gave_up: ContextVar[tuple[object, Exception] | None] = ContextVar("retry_policy_aiohttp", default=None)


class _Requests(Requests):
    """aiohttp's requests."""

    __slots__ = ()

    send_parameters = "request, handler"
    status = "status"

    async def peek(self, response: Any) -> Any:
        if worth_reading(response.headers):
            content = response.content
            try:
                ahead = await ReadAhead(response.status).read_async(content.iter_any())
            except BaseException:
                response.close()
                raise
            response._retry_policy_body = start = ahead.start
            if start:  # what its unread_data() does, without the warning
                content._buffer.appendleft(start)
                content._size += len(start)
                content._cursor -= len(start)
        return response

    def is_simple(self, request: Any) -> bool:
        return True

    def body(self, request: Any) -> Any:
        return bytes(request.body._value) if isinstance(request.body, BytesPayload) else request.body

    def parts(self, request: Any) -> Iterable[Any]:
        payloads = [part[0] for part in request.body] if isinstance(request.body, MultipartWriter) else [request.body]
        return [getattr(payload, "_value", payload) for payload in payloads]

    def body_streams(self, request: Any) -> Iterable[Any]:
        return () if isinstance(request.body, bytes | BytesPayload) else (request.body,)

    def mark(self, stream: Any, late: bool) -> Bookmark:
        return Bookmark(lambda: not stream.consumed)  # aiohttp rewinds its own payloads, and knows when it can't

    def as_response(self, fake: Any, args: Args) -> Any:
        """Only aiohttp itself can make a response, so this is what `raise_for_status=True` would give."""
        raise ClientResponseError(args[0].request_info, (), status=fake.status, message=fake.text, headers=fake.headers)

    def as_timeout(self, message: str, args: Args) -> BaseException:
        return SocketTimeoutError(message)


async def _send(request: ClientRequest, handler: ClientHandlerType) -> ClientResponse:
    if request.response is not None:
        await request.close()  # the last attempt's writer must be done with the body
    return await handler(request)


def retry_middleware(policy: RetryPolicy | None = None, *, key_header: str = KEY_HEADER) -> ClientMiddlewareType:
    """For `aiohttp.ClientSession(middlewares=[...])`."""
    handle = cover(policy, _Requests(_send, Kind.COROUTINE, "aiohttp", key_header))

    async def middleware(request: ClientRequest, handler: ClientHandlerType) -> ClientResponse:
        # After a broken connection aiohttp starts an idempotent request over, which would double the policy's tries.
        # The list of traces is made once for each of the user's calls, so it tells that from a new call.
        if (gave_up := _gave_up.get()) is not None:
            _gave_up.set(None)
            if gave_up[0] is request._traces:
                raise gave_up[1]
        try:
            return await handle(request, handler)  # type: ignore[no-any-return]
        except (ClientOSError, ServerDisconnectedError) as error:
            if request.method in IDEMPOTENT_METHODS and not isinstance(error, ClientConnectorError):
                _gave_up.set((request._traces, error))
            raise

    return middleware
