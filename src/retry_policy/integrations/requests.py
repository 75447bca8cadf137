"""A policy for every request of a requests session."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

from requests import PreparedRequest, ReadTimeout, Response
from requests.adapters import HTTPAdapter
from urllib3 import HTTPResponse

from .._callables.parameters import Args
from .._callables.target import Kind
from .._policy import RetryPolicy
from ._http import KEY_HEADER, MAX_PEEK, ReadAhead, Requests, cover, worth_reading

__all__ = ["RetryAdapter"]

_IN_MEMORY = (type(None), bytes, str, bytearray)


class _Resumed:
    """Stands in for the `raw` of a response, of which the start has been read ahead."""

    def __init__(self, ahead: ReadAhead, rest: Iterator[bytes], raw: Any) -> None:
        self._ahead, self._buffer, self._rest = ahead, bytearray(ahead.start), rest
        self.close, self.release_conn = raw.close, raw.release_conn
        self._original_response = raw._original_response  # where requests looks for cookies

    def read(self, amt: int | None = None, decode_content: bool = True) -> bytes:
        self._ahead.raise_error()
        while (amt is None or len(self._buffer) < amt) and (chunk := next(self._rest, None)) is not None:
            self._buffer += chunk
        data = bytes(self._buffer[:amt])
        del self._buffer[:amt]
        return data


class _Requests(Requests):
    """The prepared requests of a session."""

    __slots__ = ()

    send_parameters = "request, stream, timeout, verify, cert, proxies"

    def peek(self, response: Any) -> Any:
        if worth_reading(response.headers):
            ahead = ReadAhead(response.status_code).read(chunks := response.iter_content(MAX_PEEK))
            if len(ahead.start) <= MAX_PEEK and ahead.error is None:
                response._content = ahead.start
            else:
                response.raw, response._retry_policy_body = _Resumed(ahead, chunks, response.raw), ahead.start
        return response

    def is_simple(self, request: Any) -> bool:
        return type(request.body) in _IN_MEMORY

    def body(self, request: Any) -> Any:
        return request.body.encode() if isinstance(request.body, str) else b"" if request.body is None else request.body

    def parts(self, request: Any) -> Iterable[Any]:
        return request.body if isinstance(request.body, list | tuple) else (self.body(request),)

    def body_streams(self, request: Any) -> Iterable[Any]:
        return () if isinstance(request.body, (*_IN_MEMORY, list, tuple)) else (request.body,)

    def as_response(self, fake: Any, args: Args) -> Response:
        raw = HTTPResponse(io.BytesIO(fake.content), fake.headers, fake.status, preload_content=False)
        response: Response = self.peek(HTTPAdapter().build_response(args[0], raw))
        return response

    def as_timeout(self, message: str, args: Args) -> BaseException:
        return ReadTimeout(message, request=args[0])


class RetryAdapter(HTTPAdapter):
    """For `session.mount(...)`. Other options, such as `pool_maxsize`, go to `HTTPAdapter`."""

    __attrs__ = [*HTTPAdapter.__attrs__, "_policy", "_key_header"]  # noqa: RUF012 - what a pickled session keeps

    def __init__(self, policy: RetryPolicy | None = None, *, key_header: str = KEY_HEADER, **options: Any) -> None:
        if "max_retries" in options:
            raise TypeError("max_retries would multiply with the policy's retries: set max_tries on the policy")
        super().__init__(**options)
        self._policy, self._key_header = policy, key_header
        self._connect()

    def _connect(self) -> None:
        self._handle = cover(self._policy, _Requests(super().send, Kind.FUNCTION, "requests", self._key_header))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_key_header": KEY_HEADER, **state})
        self._connect()

    def send(
        self,
        request: PreparedRequest,
        stream: bool = False,
        timeout: Any = None,
        verify: Any = True,
        cert: Any = None,
        proxies: Any = None,
    ) -> Response:
        return self._handle(request, stream, timeout, verify, cert, proxies)  # type: ignore[no-any-return]
