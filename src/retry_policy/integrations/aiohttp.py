"""A policy for every request of an aiohttp session."""

from collections.abc import Iterable
from typing import Any

from aiohttp import BytesPayload, ClientHandlerType, ClientMiddlewareType, ClientRequest, ClientResponse

from .._policy import RetryPolicy
from .._streams import Rewind
from .._target import Kind
from ._http import Requests, cover, worth_reading

__all__ = ["retry_middleware"]


class _Requests(Requests):
    __slots__ = ()

    async def peek(self, response: Any) -> Any:
        if worth_reading(response.status, response.headers):
            await response.read()
        return response

    def is_simple(self, request: Any) -> bool:
        return True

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
    return await handler(request)


def retry_middleware(policy: RetryPolicy | None = None) -> ClientMiddlewareType:
    """For `aiohttp.ClientSession(middlewares=[...])`."""
    return cover(policy, _Requests(_send, Kind.COROUTINE, "aiohttp"), status="status")
