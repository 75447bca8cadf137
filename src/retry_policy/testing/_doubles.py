"""Stand-ins for tests."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Self

from .. import _validate
from .._runtime.ambient import ambient

_NO_JSON: Any = object()  # as None is JSON too


@contextlib.contextmanager
def no_retries() -> Iterator[None]:
    """Give every policy one try, in all threads. Keys, hooks and fallbacks still work."""
    with ambient.add(no_retries=True):
        yield


class _Headers(dict[str, str]):
    """Finds a name in any letter case, as real clients do."""

    def _spelling(self, name: object) -> str:
        return next((known for known in self if known.lower() == str(name).lower()), str(name))

    def __getitem__(self, name: str) -> str:
        return super().__getitem__(self._spelling(name))

    def __contains__(self, name: object) -> bool:
        return super().__contains__(self._spelling(name))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(self._spelling(name), default)


class FakeResponse:
    """A response to return from a function under test. Its body is `json` or `text`.

    Attributes:
        status_code: The status. `status` is the same.
        headers: The headers.
        text: The body. `content` is the same in bytes.
        closed: Whether it has been released.
    """

    def __init__(
        self, status: int, headers: Mapping[str, str] | None = None, *, json: Any = _NO_JSON, text: str = ""
    ) -> None:
        self.status = self.status_code = _validate.count("status", status, 100, 599)
        self.headers: dict[str, str] = _Headers(headers or {})
        if not isinstance(text, str):
            raise _validate.wrong_type("text", "a string", text)
        if json is not _NO_JSON:
            if text:
                raise TypeError("a FakeResponse has one body: give json or text, not both")
            from json import dumps

            text = dumps(json)
            if "Content-Type" not in self.headers:
                self.headers["Content-Type"] = "application/json"
        self.text, self.content = text, text.encode()
        self.closed = False

    def json(self) -> Any:
        """The body, parsed."""
        from json import loads

        return loads(self.text)

    def raise_for_status(self) -> Self:
        """Raise an error that holds this as its `response`, if the status is 400 or more."""
        if self.status >= 400:
            raise FakeStatusError(self)
        return self

    def close(self) -> None:
        self.closed = True

    def __repr__(self) -> str:
        return f"FakeResponse({self.status})"


class FakeStatusError(Exception):
    """What `FakeResponse.raise_for_status` raises."""

    def __init__(self, response: FakeResponse) -> None:
        super().__init__(response)
        self.response = response
