"""What all HTTP integrations share: a request, seen as a call."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from time import monotonic
from typing import Any

from .. import _scope, _streams, _validate
from .._ambient import ambient
from .._classify import probe
from .._classify.tables import BODY_STATUSES
from .._drivers.functions import drive, drive_async
from .._drivers.site import Site
from .._keys import random_key
from .._policy import RetryPolicy
from .._scope import Scope, active
from .._target import Args, Kind, Kwargs, Provider, Target

KEY_HEADER = "Idempotency-Key"
# RFC 9110, section 9.2.2, and QUERY. Any other method counts as a write.
IDEMPOTENT_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"})
_MAX_PEEK = 65536
_NEEDS_A_FUNCTION = {
    "fallback": "a client expects a response or an error",
    "pending": "a request can't be rebuilt for a replay",
    "ledger": "a response can't be stored",
    "verify": "only the caller knows what a request was meant to do",
}


class Requests(Target, ABC):
    """The function that sends one request, which is its first argument."""

    __slots__ = ("send",)

    def __init__(self, send: Callable[..., Any], kind: Kind, name: str) -> None:
        def attempt(*args: Any) -> Any:
            return self.peek(send(*args))

        async def async_attempt(*args: Any) -> Any:
            return await self.peek(await send(*args))

        super().__init__(attempt if kind is Kind.FUNCTION else async_attempt, kind, name)
        self.send = send

    @abstractmethod
    def peek(self, response: Any) -> Any:
        """Load the body if it is `worth_reading`, and return the response. Async if `send` is."""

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
    def streams(self, request: Any) -> Iterable[Any]:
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
        key = args[0].headers.get(KEY_HEADER) or None
        return key.decode("latin-1") if isinstance(key, bytes) else key

    def with_key(self, args: Args, kwargs: Kwargs, key: str) -> tuple[Args, Kwargs]:
        if not (key.isascii() and key.isprintable()):
            raise ValueError("an idempotency key that goes in a header must be printable ASCII")
        args[0].headers[KEY_HEADER] = key
        return args, kwargs

    def provider(self, option: Provider | None, args: Args, parent: Scope | None) -> Provider | None:
        if args[0].method in IDEMPOTENT_METHODS:
            return None
        outer = _scope.keyed(parent)
        return random_key if outer and outer.keys_requests else option  # under a key, random_key is derived from it

    def idempotent(self, args: Args, option: bool | None) -> bool | None:
        safe = args[0].method in IDEMPOTENT_METHODS or self.callers_key(args, {}) is not None
        return safe if option is None else option

    def uploads(self, args: Args, kwargs: Kwargs, deep: bool) -> Iterable[Any]:
        return self.streams(args[0])

    def host(self, args: Args) -> str | None:
        return probe.host(args[0].url)


def _hash(part: Any) -> str | None:
    """`None` for a stream that can be read only once. Such requests are told apart by their order alone."""
    digest = hashlib.sha256()
    if isinstance(part, bytes | bytearray | str):
        digest.update(part.encode() if isinstance(part, str) else part)
    elif hasattr(part, "read") and (rewind := _streams.mark(part, False))():
        while chunk := part.read(_MAX_PEEK):
            digest.update(chunk.encode() if isinstance(chunk, str) else chunk)
        rewind()
    else:
        return None
    return digest.hexdigest()


def cover(policy: RetryPolicy | None, target: Requests, status: str = "status_code") -> Callable[..., Any]:
    """`target.send` under the policy. A request has no inner calls, so its fast path is shorter than a function's."""
    if not isinstance(policy, RetryPolicy | None):
        raise _validate.wrong_type("policy", "a RetryPolicy, as retry_policy() returns", policy)
    site, send = Site((policy or RetryPolicy())._declared, target), target.send

    def is_quick(request: Any) -> bool:
        if site.careful or ambient.careful or site.gate is not None:
            return False
        return target.is_simple(request) and (request.method in IDEMPOTENT_METHODS or active.get() is None)

    def handle(*args: Any) -> Any:
        if not is_quick(args[0]):
            return drive(site.start(args, {}))
        started = monotonic()
        try:
            if getattr(response := send(*args), status) < 400:
                return response
            run = site.take_over(args, {}, None, started, None, target.peek(response))
        except BaseException as error:
            if not (run := site.take_over(args, {}, None, started, None)).catch(error):
                raise
        return drive(run)

    async def handle_async(*args: Any) -> Any:
        if not is_quick(args[0]):
            return await drive_async(site.start(args, {}))
        started = monotonic()
        try:
            if getattr(response := await send(*args), status) < 400:
                return response
            run = site.take_over(args, {}, None, started, None, await target.peek(response))
        except BaseException as error:
            if not (run := site.take_over(args, {}, None, started, None)).catch(error):
                raise
        return await drive_async(run)

    return handle if target.kind is Kind.FUNCTION else handle_async


def worth_reading(status: int, headers: Mapping[str, str]) -> bool:
    """Whether the body is small, and may say if this status is worth retrying."""
    length = headers.get("Content-Length", "") if status in BODY_STATUSES else ""
    return length.isdecimal() and 0 < int(length) <= _MAX_PEEK
