"""Where a test's `inject` meets a call."""

from typing import Any, Protocol

from .._runtime.ambient import ambient
from .._scope import Scope


class Fault(Protocol):
    """A failure for one attempt."""

    runs_the_function: bool

    def in_place_of_the_function(self, scope: Scope) -> Any:
        """Return or raise what the attempt comes to."""

    def after_the_function(self, scope: Scope) -> BaseException:
        """The error that the attempt ends with, though the function has succeeded."""


def next_fault(scope: Scope) -> Fault | None:
    """The latest `inject` that has one left for this call gives it."""
    return next(filter(None, (take(scope) for take in reversed(ambient.each("injections")))), None)
