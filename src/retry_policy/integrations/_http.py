"""What all HTTP integrations share: a request, seen as a call."""

import contextlib
import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import Any, Self
from urllib.parse import urlsplit

from .. import _scope, _validate
from .._callables import bookmarks
from .._callables.parameters import Args, Kwargs
from .._callables.target import Kind, Provider, Target
from .._classify import probe
from .._classify.bodies import STATUSES as BODY_STATUSES
from .._classify.request import key_in
from .._classify.verdict import LOST, Write
from .._drivers.binding import Binding
from .._drivers.wrapper import for_requests
from .._keys import random_key
from .._policy import RetryPolicy
from .._runtime import interrupts
from .._scope import Scope

KEY_HEADER = "Idempotency-Key"
# RFC 9110, section 9.2.2, and QUERY. Any other method counts as a write.
IDEMPOTENT_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"})
MAX_PEEK = 65536
_NEEDS_A_FUNCTION = {
    "fallback": "a client expects a response or an error",
    "pending": "a request can't be rebuilt for a replay",
    "ledger": "a response can't be stored",
    "verify": "only the caller knows what a request was meant to do",
}


class Requests(Target, ABC):
    """The function that sends one request, which is its first argument."""

    __slots__ = ("key_header", "send")

    is_request = True
    send_parameters = "request"
    status = "status_code"  # a response's attribute

    def __init__(self, send: Callable[..., Any], kind: Kind, name: str, key_header: str) -> None:
        def attempt(*args: Any) -> Any:
            response = send(*args)
            return self.peek(response) if getattr(response, self.status) in BODY_STATUSES else response

        async def async_attempt(*args: Any) -> Any:
            response = await send(*args)
            return await self.peek(response) if getattr(response, self.status) in BODY_STATUSES else response

        super().__init__(attempt if kind is Kind.FUNCTION else async_attempt, kind, name)
        self.send = send
        self.key_header = _header_name(key_header)

    @abstractmethod
    def peek(self, response: Any) -> Any:
        """Read ahead to `MAX_PEEK` if the body is `worth_reading`, and return the response. Async if `send` is."""

    @abstractmethod
    def is_simple(self, request: Any) -> bool:
        """Whether nothing need be noted about the body before it is sent."""

    @abstractmethod
    def body(self, request: Any) -> Any:
        """The body as bytes if it is in memory, and otherwise the client's stream."""

    @abstractmethod
    def parts(self, request: Any) -> Iterable[Any]:
        """The bytes, text and files that tell this body from another."""

    @abstractmethod
    def body_streams(self, request: Any) -> Iterable[Any]:
        """The files and iterators that the body is read from."""

    def check(self, options: Mapping[str, Any]) -> None:
        for option, why in _NEEDS_A_FUNCTION.items():
            if options.get(option) is not None:
                raise TypeError(f"{option} can't serve a whole client, as {why}: decorate the function that calls it")

    def declares(self, name: str) -> bool:
        return False

    def arguments(self, args: Args, kwargs: Kwargs) -> Kwargs:
        request = args[0]
        return {"method": request.method, "url": str(request.url), "body": self.body(request), "request": request}

    def identity(self, args: Args, kwargs: Kwargs) -> list[Any]:
        request = args[0]
        # A multipart boundary is random, and would make every repeat look like a new request.
        boundary = re.search(r'boundary="?([^";]+)', request.headers.get("Content-Type", ""))
        hashes = [
            _hash(part.replace(boundary[1].encode(), b"") if boundary and isinstance(part, bytes) else part)
            for part in self.parts(request)
        ]
        return [request.method, str(request.url), request.headers.get("Content-Length"), hashes]

    def callers_key(self, args: Args, kwargs: Kwargs) -> Any:
        key = args[0].headers.get(self.key_header) or None
        return key.decode("latin-1") if isinstance(key, bytes) else key

    def with_key(self, args: Args, kwargs: Kwargs, key: str) -> tuple[Args, Kwargs]:
        if not (key.isascii() and key.isprintable()):
            raise ValueError("an idempotency key that goes in a header must be printable ASCII")
        args[0].headers[self.key_header] = key
        return args, kwargs

    def destination(self, args: Args) -> str:
        """Without its query, which may hold a timestamp or a signature just as the body may."""
        return urlsplit(str(args[0].url))._replace(query="", fragment="").geturl()

    def provider(self, option: Provider | None, args: Args, around: tuple[Scope, ...]) -> Provider | None:
        if args[0].method in IDEMPOTENT_METHODS:
            return None
        # A ledger's key, or the one that a queue makes up for itself, says nothing of what the server honours.
        outer = _scope.key_holder(around)
        if outer and outer.plan.idempotency_key is not None and outer.plan.idempotent is not False:
            return random_key  # which is then derived from the outer key
        return option

    def write(self, args: Args) -> Write | None:
        if args[0].method in IDEMPOTENT_METHODS:
            return None
        return Write(LOST, key_in(args[0].headers, (self.key_header.lower(),)) or key_in(args[0].headers))

    def idempotent(self, args: Args, option: bool | None) -> bool | None:
        if option is not None:
            return option
        write = self.write(args)
        return write is None or write.key is not None

    def streams(self, args: Args, kwargs: Kwargs) -> list[Any]:
        return list(self.body_streams(args[0]))

    def values(self, args: Args, kwargs: Kwargs) -> Iterable[Any]:
        """Its streams, and its key, which counts as passed in because the request is sent again as it is."""
        write = self.write(args)
        return [*self.body_streams(args[0]), *(write.key.split() if write and write.key else ())]

    def host(self, args: Args) -> str | None:
        return probe.host(args[0].url)


def _header_name(name: object) -> str:
    if not isinstance(name, str):
        raise _validate.wrong_type("key_header", "the name of a header", name)
    if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name.strip(), re.ASCII):  # RFC 9110, section 5.1
        raise ValueError(f"key_header: {name!r} is not the name of a header")
    return name.strip()


def _hash(part: Any) -> str | None:
    """`None` for a stream that can be read only once. Such requests are told apart by their order alone."""
    digest = hashlib.sha256()
    if isinstance(part, bytes | bytearray | str):
        digest.update(part.encode() if isinstance(part, str) else part)
    elif hasattr(part, "read") and (bookmark := bookmarks.mark(part, late=False)).usable():
        while chunk := part.read(MAX_PEEK):
            digest.update(chunk.encode() if isinstance(chunk, str) else chunk)
        bookmark.rewind()
    else:
        return None
    return digest.hexdigest()


def cover(policy: RetryPolicy | None, target: Requests) -> Callable[..., Any]:
    """The function that sends a request under the policy."""
    if not isinstance(policy, RetryPolicy | None):
        raise _validate.wrong_type("policy", "a RetryPolicy, as retry_policy() returns", policy)
    return for_requests(Binding((policy or RetryPolicy())._declared, target), target.send_parameters, target.status)


def worth_reading(headers: Mapping[str, str]) -> bool:
    """Whether the body may be small enough to be read, for what it says of the status."""
    if (length := headers.get("Content-Length", "").strip()).isdecimal():
        return len(length) < 10 and 0 < int(length) <= MAX_PEEK
    return "event-stream" not in headers.get("Content-Type", "").lower()


class ReadAhead:
    """The start of a body. If that is no longer than `MAX_PEEK`, and there is no `error`, it is the whole body.

    A 429 is a throttle even if its body breaks off, so that error is kept for whoever reads the body.
    """

    def __init__(self, status: int) -> None:
        self._status = status
        self.start = b""
        self.error: Exception | None = None

    def read(self, chunks: Iterator[bytes]) -> Self:
        with self._collecting() as start:
            while len(start) <= MAX_PEEK and (chunk := next(chunks, None)) is not None:
                start += chunk
        return self

    async def read_async(self, chunks: AsyncIterator[bytes]) -> Self:
        with self._collecting() as start:
            while len(start) <= MAX_PEEK and (chunk := await anext(chunks, None)) is not None:
                start += chunk
        return self

    @contextlib.contextmanager
    def _collecting(self) -> Iterator[bytearray]:
        start = bytearray()
        try:
            yield start
        except Exception as error:
            interrupts.do_not_swallow(error)
            if self._status != 429:
                raise
            self.error = error
        self.start = bytes(start)

    def raise_error(self) -> None:
        if self.error is not None:
            raise self.error
