"""Making attempts fail from a test, without touching the code under test."""

import contextlib
import enum
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from .. import _validate
from .._call.endings import failure_of
from .._callables.target import Kind
from .._runtime.ambient import ambient
from .._scope import Scope
from ._doubles import FakeResponse, FakeStatusError


class LostReply(enum.Enum):
    """The type of `LOST_REPLY`."""

    LOST_REPLY = enum.auto()

    def __repr__(self) -> str:
        return self.name


LOST_REPLY = LostReply.LOST_REPLY
"""A fault for `inject`: the function runs, and then the attempt times out."""

Given = int | BaseException | type[BaseException] | FakeResponse | LostReply


class _Fault:
    """One of the faults given to `inject`."""

    def __init__(self, given: Given) -> None:
        self._is_returned = isinstance(given, FakeResponse)
        if isinstance(given, int):
            given = FakeResponse(_validate.count("a status", given, 400, 599))
        elif isinstance(given, type) and issubclass(given, BaseException):
            given = _instance_of(given)
        elif not isinstance(given, BaseException | FakeResponse | LostReply):
            raise _validate.wrong_type("a fault", "a status, an exception, a FakeResponse or LOST_REPLY", given)
        self._given = given
        self.runs_the_function = given is LOST_REPLY
        self.block: Scope | None = None  # that has lost its reply, and has made no attempt since
        self._timeout: BaseException | None = None

    def in_place_of_the_function(self, scope: Scope) -> Any:
        if isinstance(self._given, BaseException):
            raise self._given
        assert isinstance(self._given, FakeResponse)
        target = scope.target
        # A bare status is raised, as the function may never return responses. Blocks and generators have no result.
        if target.is_request or (self._is_returned and target.kind in (Kind.FUNCTION, Kind.COROUTINE)):
            return target.as_response(self._given, scope.args)
        raise FakeStatusError(self._given)

    def after_the_function(self, scope: Scope) -> BaseException:
        timeout: BaseException = scope.target.as_timeout("the reply was lost, by inject(LOST_REPLY)", scope.args)
        if scope.target.kind in (Kind.BLOCK, Kind.ASYNC_BLOCK):
            self.block, self._timeout = scope, timeout
        return timeout

    @property
    def was_escaped(self) -> bool:
        """A `with` can turn its body's success into a failure, but it can't undo a `return` or a `break`."""
        return self.block is not None and self._timeout is not None and failure_of(self._timeout) is None


def _instance_of(kind: type[BaseException]) -> BaseException:
    try:
        return kind()
    except TypeError:
        raise TypeError(f"inject: {kind.__name__} needs arguments, so give an instance of it") from None


class _Injection:
    """The faults of one `inject`, and what has become of them."""

    def __init__(self, faults: Iterable[Given], name: str | None) -> None:
        self._name = name
        self._waiting = deque(map(_Fault, faults))
        self._taken: list[_Fault] = []
        self._last_taken: dict[Scope, _Fault] = {}
        self._other_names: set[str] = set()

    def take(self, scope: Scope) -> _Fault | None:
        with ambient.lock:
            if (last := self._last_taken.pop(scope, None)) is not None:
                last.block = None
            if self._name not in (None, name := scope.plan.name or scope.target.name):
                self._other_names.add(name)
            elif self._waiting:
                self._last_taken[scope] = fault = self._waiting.popleft()
                self._taken.append(fault)
                return fault
        return None

    def check(self) -> None:
        """Fail a test that would pass without having tested anything."""
        if self._waiting and not self._taken:
            named = f" named {self._name!r}" if self._name else ""
            others = f", only {', '.join(sorted(self._other_names))}" if self._other_names else ""
            raise AssertionError(f"inject: no policy{named} made an attempt{others}")
        if any(fault.was_escaped for fault in self._taken):
            raise AssertionError(
                "inject: a block left its loop by return or break, which LOST_REPLY can't undo; "
                "keep the result in a variable, and let the loop end by itself"
            )


@contextlib.contextmanager
def inject(*faults: Given, name: str | None = None) -> Iterator[None]:
    """Make the next attempts fail in turn, in all threads. Later attempts run as usual.

    Args:
        faults: Each is a status or an exception to raise, a `FakeResponse` to return, or `LOST_REPLY`.
        name: Only for policies with this `name`, or for the function with this qualified name.
    """
    injection = _Injection(faults, None if name is None else _validate.text("name", name))
    with ambient.add(injections=injection.take):
        yield
    injection.check()
