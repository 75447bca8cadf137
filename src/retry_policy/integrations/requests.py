"""A policy for every request of a requests session."""

from collections.abc import Iterable
from typing import Any

from requests import PreparedRequest, Response
from requests.adapters import HTTPAdapter

from .._callables.target import Kind
from .._policy import RetryPolicy
from ._http import Requests, cover, worth_reading

__all__ = ["RetryAdapter"]

_IN_MEMORY = (type(None), bytes, str, bytearray)


class _Requests(Requests):
    """The prepared requests of a session."""

    __slots__ = ()

    send_parameters = "request, stream, timeout, verify, cert, proxies"

    def peek(self, response: Any) -> Any:
        if worth_reading(response.headers):
            response.content  # noqa: B018 - reads the body
        return response

    def is_simple(self, request: Any) -> bool:
        return type(request.body) in _IN_MEMORY

    def body(self, request: Any) -> Any:
        return request.body.encode() if isinstance(request.body, str) else b"" if request.body is None else request.body

    def parts(self, request: Any) -> Iterable[Any]:
        return request.body if isinstance(request.body, list | tuple) else (self.body(request),)

    def body_streams(self, request: Any) -> Iterable[Any]:
        return () if isinstance(request.body, (*_IN_MEMORY, list, tuple)) else (request.body,)


class RetryAdapter(HTTPAdapter):
    """For `session.mount(...)`. Other options, such as `pool_maxsize`, go to `HTTPAdapter`."""

    __attrs__ = [*HTTPAdapter.__attrs__, "_policy"]  # noqa: RUF012 - what a pickled session keeps

    def __init__(self, policy: RetryPolicy | None = None, **options: Any) -> None:
        if "max_retries" in options:
            raise TypeError("max_retries would multiply with the policy's retries: set max_tries on the policy")
        super().__init__(**options)
        self._policy = policy
        self._connect()

    def _connect(self) -> None:
        self._handle = cover(self._policy, _Requests(super().send, Kind.FUNCTION, "requests"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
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
