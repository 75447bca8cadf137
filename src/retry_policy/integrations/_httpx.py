"""The transports, for httpx and httpx2 alike: the two have the same names, but unrelated classes."""

import functools
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any, Self

from .._callables.bookmarks import Bookmark
from .._callables.parameters import Args
from .._callables.target import Kind
from .._policy import RetryPolicy
from .._validate import wrong_type
from ._http import KEY_HEADER, ReadAhead, Requests, cover, worth_reading


class _BodyBookmark(Bookmark):
    """httpx reads a body through a stream of its own, which remembers that it has been consumed."""

    def __init__(self, stream: Any, inner: Bookmark) -> None:
        self._stream, self._inner, self.source = stream, inner, inner.source

    def has_moved(self) -> bool:
        return self._inner.has_moved()

    def usable(self) -> bool:
        return not self._stream._is_stream_consumed or self._inner.usable()

    def rewind(self) -> bool:
        if self._stream._is_stream_consumed and self._inner.rewind():
            self._stream._is_stream_consumed = False
        return not self._stream._is_stream_consumed


class _Resumed:
    """A response's stream, of which the start has been read ahead."""

    def __init__(self, ahead: ReadAhead, rest: Any, stream: Any) -> None:
        self._ahead, self._rest, self._stream = ahead, rest, stream

    def __iter__(self) -> Iterator[bytes]:
        yield self._ahead.start
        self._ahead.raise_error()
        yield from self._rest

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield self._ahead.start
        self._ahead.raise_error()
        async for chunk in self._rest:
            yield chunk

    def close(self) -> None:
        self._stream.close()

    async def aclose(self) -> None:
        await self._stream.aclose()


@functools.cache
def _resumed_class(client: Any) -> type:
    return type("Resumed", (_Resumed, client.SyncByteStream, client.AsyncByteStream), {})


class _Requests(Requests):
    """What sync and async requests have in common."""

    __slots__ = ("request_type",)

    def __init__(self, send: Callable[..., Any], kind: Kind, client: Any, key_header: str) -> None:
        super().__init__(send, kind, client.__name__, key_header)
        self.request_type = client.Request

    def is_simple(self, request: Any) -> bool:
        if not isinstance(request, self.request_type):
            raise TypeError(
                f"this transport is for {self.name}: httpx and httpx2 each have their own, under integrations"
            )
        return hasattr(request, "_content")

    def body(self, request: Any) -> Any:
        return getattr(request, "_content", request.stream)

    def parts(self, request: Any) -> Iterable[Any]:
        body = self.body(request)
        if hasattr(body, "fields"):  # multipart
            return [getattr(field, name, None) for field in body.fields for name in ("name", "value", "file")]
        source = getattr(body, "_stream", body)
        return source if isinstance(source, list | tuple) else (source,)

    def body_streams(self, request: Any) -> Iterable[Any]:
        stream = request.stream
        if self.is_simple(request):
            return ()
        if hasattr(stream, "fields"):  # multipart
            return [field.file for field in stream.fields if not isinstance(getattr(field, "file", b""), str | bytes)]
        return () if isinstance(getattr(stream, "_stream", None), bytes | list | tuple) else (stream,)

    def mark(self, stream: Any, late: bool) -> Bookmark:
        if hasattr(stream, "_is_stream_consumed"):
            return _BodyBookmark(stream, super().mark(stream._stream, late))
        return super().mark(stream, late)

    def as_response(self, fake: Any, args: Args) -> Any:
        return sys.modules[self.name].Response(fake.status, headers=fake.headers, content=fake.content, request=args[0])

    def as_timeout(self, message: str, args: Args) -> BaseException:
        return sys.modules[self.name].ReadTimeout(message, request=args[0])  # type: ignore[no-any-return]

    def keep_body(self, response: Any, ahead: ReadAhead, rest: Any) -> None:
        """Let the policy read the body, and leave the response unread for the client."""
        client = sys.modules[self.name]
        response.stream = _resumed_class(client)(ahead, rest, response.stream)
        try:
            response._retry_policy_body = client.Response(200, headers=response.headers, content=ahead.start).content
        except client.DecodingError:
            pass


class _SyncRequests(_Requests):
    """The requests of a sync client."""

    __slots__ = ()

    def peek(self, response: Any) -> Any:
        if worth_reading(response.headers) and not response.is_closed:
            try:
                self.keep_body(response, ReadAhead(response.status_code).read(chunks := iter(response.stream)), chunks)
            except BaseException:
                response.close()
                raise
        return response


class _AsyncRequests(_Requests):
    """The requests of an async client."""

    __slots__ = ()

    async def peek(self, response: Any) -> Any:
        if worth_reading(response.headers) and not response.is_closed:
            try:
                ahead = await ReadAhead(response.status_code).read_async(chunks := aiter(response.stream))
                self.keep_body(response, ahead, chunks)
            except BaseException:
                await response.aclose()
                raise
        return response


class Sync:
    """The methods of a sync transport."""

    _client: Any  # the module

    def __init__(
        self, policy: RetryPolicy | None = None, transport: Any = None, *, key_header: str = KEY_HEADER
    ) -> None:
        self._transport = inner = self._client.HTTPTransport() if transport is None else transport
        if not isinstance(inner, self._client.BaseTransport):
            raise wrong_type("transport", f"a sync {self._client.__name__} transport", inner)
        self._handle = cover(policy, _SyncRequests(inner.handle_request, Kind.FUNCTION, self._client, key_header))

    def handle_request(self, request: Any) -> Any:
        return self._handle(request)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        self._transport.__enter__()
        return self

    def __exit__(self, *exc_info: Any) -> None:
        self._transport.__exit__(*exc_info)


class Async:
    """The methods of an async transport."""

    _client: Any

    def __init__(
        self, policy: RetryPolicy | None = None, transport: Any = None, *, key_header: str = KEY_HEADER
    ) -> None:
        self._transport = inner = self._client.AsyncHTTPTransport() if transport is None else transport
        if not isinstance(inner, self._client.AsyncBaseTransport):
            raise wrong_type("transport", f"an async {self._client.__name__} transport", inner)
        self._handle = cover(
            policy, _AsyncRequests(inner.handle_async_request, Kind.COROUTINE, self._client, key_header)
        )

    def handle_async_request(self, request: Any) -> Any:
        return self._handle(request)  # the coroutine itself: awaiting it here would add a third to the cost

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def __aenter__(self) -> Self:
        await self._transport.__aenter__()
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        await self._transport.__aexit__(*exc_info)
