"""What a guard is: something that admits attempts, hears how they went, and is released.

A policy's guards are asked in the order in which `Plan` declares them, and none knows of another.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from .._classify.verdict import Verdict
from .._errors import RetryPolicyError
from .._events import Call, Reason
from .._runtime.clock import Clock
from .._runtime.waiting import Mode


class Terms(NamedTuple):
    """How one caller is prepared to wait."""

    mode: Mode
    deadline: float
    patience: float  # the longest pause that it sits out
    check: Callable[[], None]  # raises if another guard would now refuse, so that there is no point in waiting


class Report(NamedTuple):
    """How an attempt went."""

    verdict: Verdict | None  # None for a success
    duration: float
    wait: float = 0.0  # the wait that the failure calls for
    retrying: bool = False  # whether another attempt follows, unless this guard vetoes it
    tries_left: float = 0
    value: Any = None  # what a success returned


class Veto(NamedTuple):
    """A guard's reason against a retry. Without an `error`, the call ends with its own last one."""

    reason: Reason
    error: RetryPolicyError | None = None


class Permit:
    """One call's dealings with one guard. For each attempt: `admit`, then `report` if it ran, and always `release`."""

    __slots__ = ()

    async def admit(self, terms: Terms) -> bool:
        """Let the attempt start, or raise a `RetryPolicyError`. Returns whether there was a wait.

        The error's `_reason` is what the call ends with, as in `CircuitOpenError`.
        After any wait every permit is asked once more, and must then not take a second time what it already has.
        """
        return False

    def check(self) -> None:
        """Raise if `admit` would now refuse. Another guard asks this while it makes the call wait."""

    def expire(self, late: float) -> bool:
        """The attempt was held up this long after `admit`. True if that has made the permit void."""
        return False

    async def report(self, mode: Mode, report: Report) -> Veto | None:
        return None

    def release(self, mode: Mode) -> None:
        """Give back whatever is held, without waiting."""


class Shortcut(NamedTuple):
    """A guard's own steps, for a first attempt that it can admit on the spot."""

    admit: Callable[[float], Any]  # from the time to a ticket, or to None to go the long way
    succeeded: Callable[[float, Any], None] | None = None  # is given the ticket too
    cancel: Callable[[Any], None] | None = None  # a later guard has not admitted the attempt after all


class Guard(ABC):
    """A limiter, breaker or the like, as a policy uses it."""

    __slots__ = ()

    @property
    def is_shared(self) -> bool:
        """Whether its state is in a store, so that even a report may have to wait."""
        return False

    def use_clock(self, own_clock: Clock | None) -> None:  # noqa: B027
        """Told once, of the policy's `clock` option."""

    @abstractmethod
    def permit(self, call: Call, clock: Clock, ticket: Any = None) -> Permit:
        """Begin a call. A `ticket` from the shortcut means that its first attempt has been admitted already."""

    def shortcut(self, clock: Clock) -> Shortcut | None:
        """Optional. It spares a call that neither waits nor fails from having a `Permit` at all."""
        return None
