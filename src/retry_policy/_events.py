"""The plain data that hooks, providers and callers see."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")

Reason = Literal[
    "final",
    "unsafe",
    "unverified",
    "spent_argument",
    "exhausted",
    "quota_spent",
    "max_tries",
    "max_time",
    "max_retry_after",
    "budget",
    "circuit_open",
    "lease_lost",
    "inner_parked",
    "unauthorized",
]
BreakerState = Literal["closed", "open", "half_open"]


class Call:
    """One call of a function, as key providers, `labels`, `cost`, `by` and `verify` see it.

    Attributes:
        name: The function's qualified name, module included.
        key: The call's idempotency key, once it has one.
    """

    __slots__ = ("_arguments", "key", "name")

    def __init__(
        self, name: str, arguments: Mapping[str, Any] | Callable[[], Mapping[str, Any]], key: str | None = None
    ) -> None:
        self.name = name
        self.key = key
        self._arguments = arguments

    @property
    def arguments(self) -> Mapping[str, Any]:
        """The arguments by parameter name, with defaults filled in and `**kwargs` spread out."""
        if not isinstance(self._arguments, dict) and callable(self._arguments):
            self._arguments = self._arguments()
        return self._arguments

    def __repr__(self) -> str:
        return f"Call({self.name!r})"


@dataclass(slots=True)
class Attempt:
    """One try. It holds no traceback, response or argument.

    Attributes:
        name: The policy's `name`, or else the function's qualified name.
        number: 1 for the first try.
        started_at: Epoch seconds.
        duration: Seconds.
        ok: Whether the try succeeded.
        status: The HTTP status, if there was one.
        error_type: The class name of the exception, if one was raised.
        host: The host that was called, where the client shows it.
        key: The idempotency key.
        retry_after: The server's hint, in seconds.
        wait: Seconds until the next try, or `None` if none follows.
        labels: What the policy's `labels(call)` returned.
    """

    name: str
    number: int
    started_at: float
    duration: float
    ok: bool
    status: int | None = None
    error_type: str | None = None
    host: str | None = None
    key: str | None = field(default=None, repr=False)
    retry_after: float | None = None
    wait: float | None = None
    labels: Mapping[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, slots=True)
class Failure:
    """A call that ended badly.

    Attributes:
        name: As on `Attempt`.
        reason: Why no further attempt was made.
        attempts: The last 100 attempts, oldest first.
        retry_after: Seconds that the server, limiter or breaker asked for.
        key: The idempotency key.
        error: The last exception, if the call ended in one.
        result: Otherwise the last returned value.
        call: The call. `failure_of` leaves it out.
    """

    name: str
    reason: Reason
    attempts: tuple[Attempt, ...] = field(repr=False)
    retry_after: float | None = None
    key: str | None = field(default=None, repr=False)
    error: BaseException | None = field(default=None, repr=False)
    result: Any = field(default=None, repr=False)
    call: Call | None = field(default=None, repr=False)


@dataclass(slots=True)
class Outcome(Generic[Item, Value]):
    """What became of one item in `map` or `amap`.

    Attributes:
        item: The item.
        ok: Whether the function really succeeded.
        value: What the call returned, a fallback's value or a failed response included. `None` if it raised.
        failure: Why it did not succeed.
    """

    item: Item = field(repr=False)
    ok: bool
    value: Value | None = field(repr=False)
    failure: Failure | None


@dataclass(frozen=True, slots=True)
class Applied:
    """The answer from `verify` that the work did take effect. The call returns `value`."""

    value: Any = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class BreakerChange:
    """A circuit breaker, by its `name`, went from the state `old` to `new`."""

    name: str | None
    old: BreakerState
    new: BreakerState
