import contextlib
from collections.abc import Iterator, Mapping

from .. import _validate
from .._runtime.ambient import ambient


@contextlib.contextmanager
def no_retries() -> Iterator[None]:
    """Give every policy one try, in all threads. Keys, hooks and fallbacks still work."""
    ambient.add(owner := object(), no_retries=True)
    try:
        yield
    finally:
        ambient.remove(owner)


class FakeResponse:
    """A response to return from a function under test.

    Attributes:
        status_code: The status. `status` is the same.
        headers: The headers.
        closed: Whether it has been released.
    """

    def __init__(self, status: int, headers: Mapping[str, str] | None = None) -> None:
        self.status = self.status_code = _validate.count("status", status, 100, 599)
        self.headers = dict(headers or {})
        self.closed = False

    def close(self) -> None:
        self.closed = True

    def __repr__(self) -> str:
        return f"FakeResponse({self.status})"
