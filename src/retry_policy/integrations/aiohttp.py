"""A policy for every request of an aiohttp session."""

from collections.abc import Iterable
from typing import Any

from aiohttp import BytesPayload, ClientHandlerType, ClientMiddlewareType, ClientRequest, ClientResponse

from .._policy import RetryPolicy
from .._scope import active
from .._streams import Rewind
from .._target import Kind
from ._http import IDEMPOTENT_METHODS, Requests, Sender, worth_reading

__all__ = ["retry_middleware"]


class _Requests(Requests):
    __slots__ = ()

    def body(self, request: Any) -> bytes | None:
        payload = request.body
        return bytes(payload._value) if isinstance(payload, BytesPayload) else None if payload else b""

    def streams(self, request: Any) -> Iterable[Any]:
        return () if isinstance(request.body, bytes | BytesPayload) else (request.body,)

    def mark(self, stream: Any, late: bool) -> Rewind:
        return lambda: not stream.consumed  # aiohttp rewinds its own payloads, and knows when it can't


async def _send(request: ClientRequest, handler: ClientHandlerType) -> ClientResponse:
    if request.response is not None:
        await request.close()  # the last attempt's writer must be done with the body
    response = await handler(request)
    if response.status > 400 and worth_reading(response.status, response.headers):
        await response.read()
    return response


def retry_middleware(policy: RetryPolicy | None = None) -> ClientMiddlewareType:
    """For `aiohttp.ClientSession(middlewares=[...])`."""
    sender = Sender(policy, _Requests(_send, Kind.COROUTINE, "aiohttp"))

    async def middleware(request: ClientRequest, handler: ClientHandlerType) -> ClientResponse:
        quick = request.method in IDEMPOTENT_METHODS or active.get() is None
        return await (sender.quick if quick else sender.careful)(request, handler)  # type: ignore[no-any-return]

    return middleware
