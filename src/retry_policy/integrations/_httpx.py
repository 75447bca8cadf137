"""The transports, for httpx and httpx2 alike: the two have the same names, but unrelated classes."""

from collections.abc import Iterable
from typing import Any, Self

from .._classify.tables import BODY_STATUSES
from .._policy import RetryPolicy
from .._scope import active
from .._streams import Rewind
from .._target import Kind
from .._validate import wrong_type
from ._http import IDEMPOTENT_METHODS, Requests, Sender, worth_reading


class _Requests(Requests):
    __slots__ = ()

    def body(self, request: Any) -> bytes | None:
        return getattr(request, "_content", None)

    def streams(self, request: Any) -> Iterable[Any]:
        stream = request.stream
        if self.body(request) is not None:
            return ()
        if hasattr(stream, "fields"):  # multipart
            return [field.file for field in stream.fields if not isinstance(getattr(field, "file", b""), str | bytes)]
        return () if isinstance(getattr(stream, "_stream", None), bytes | list | tuple) else (stream,)

    def mark(self, stream: Any, late: bool) -> Rewind:
        if not hasattr(stream, "_is_stream_consumed"):
            return super().mark(stream, late)
        rewind_source = super().mark(stream._stream, late)

        def rewind() -> bool:
            stream._is_stream_consumed = stream._is_stream_consumed and not rewind_source()
            return not stream._is_stream_consumed

        return rewind


class _Base:
    _client: Any  # the module

    def _keep_body(self, response: Any, raw: bytes) -> None:
        """Let the policy read the body, and leave the response unread for the client."""
        response.stream = self._client.ByteStream(raw)
        try:
            response._retry_policy_body = self._client.Response(200, headers=response.headers, content=raw).content
        except self._client.DecodingError:
            pass


class Sync(_Base):
    def __init__(self, policy: RetryPolicy | None = None, transport: Any = None) -> None:
        self._transport = inner = self._client.HTTPTransport() if transport is None else transport
        if not isinstance(inner, self._client.BaseTransport):
            raise wrong_type("transport", f"a sync {self._client.__name__} transport", inner)

        def send(request: Any) -> Any:
            response = inner.handle_request(request)
            if response.status_code in BODY_STATUSES and worth_reading(response.status_code, response.headers):
                try:
                    raw = b"".join(response.stream)
                finally:
                    response.stream.close()
                self._keep_body(response, raw)
            return response

        self._sender = Sender(policy, _Requests(send, Kind.FUNCTION, self._client.__name__))

    def handle_request(self, request: Any) -> Any:
        if hasattr(request, "_content") and (request.method in IDEMPOTENT_METHODS or active.get() is None):
            return self._sender.quick(request)
        return self._sender.careful(request)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        self._transport.__enter__()
        return self

    def __exit__(self, *exc_info: Any) -> None:
        self._transport.__exit__(*exc_info)


class Async(_Base):
    def __init__(self, policy: RetryPolicy | None = None, transport: Any = None) -> None:
        self._transport = inner = self._client.AsyncHTTPTransport() if transport is None else transport
        if not isinstance(inner, self._client.AsyncBaseTransport):
            raise wrong_type("transport", f"an async {self._client.__name__} transport", inner)

        async def send(request: Any) -> Any:
            response = await inner.handle_async_request(request)
            if response.status_code in BODY_STATUSES and worth_reading(response.status_code, response.headers):
                try:
                    raw = b"".join([chunk async for chunk in response.stream])
                finally:
                    await response.stream.aclose()
                self._keep_body(response, raw)
            return response

        self._sender = Sender(policy, _Requests(send, Kind.COROUTINE, self._client.__name__))

    async def handle_async_request(self, request: Any) -> Any:
        if hasattr(request, "_content") and (request.method in IDEMPOTENT_METHODS or active.get() is None):
            return await self._sender.quick(request)
        return await self._sender.careful(request)

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def __aenter__(self) -> Self:
        await self._transport.__aenter__()
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        await self._transport.__aexit__(*exc_info)
