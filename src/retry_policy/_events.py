"""The plain data that hooks, providers and callers see."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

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
    "hook_failed",
    "mid_stream",
]
BreakerState = Literal["closed", "open", "half_open"]

_OutsideAHook = Any  # it is None there, which a hook should not have to rule out for its type checker
_NO_DETAILS = (None, None, None)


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


class _Details:
    """What an `Attempt` shows only while a hook runs. These are not fields, so it compares and copies without them."""

    __slots__ = ("_details",)

    _details: tuple[BaseException | None, Any, Call | None]

    @property
    def error(self) -> BaseException | None:
        """The exception, if one was raised. `None` once the hook or backoff function has returned."""
        return getattr(self, "_details", _NO_DETAILS)[0]

    @property
    def result(self) -> Any:
        """The value, if one was returned. `None` once the hook or backoff function has returned."""
        return getattr(self, "_details", _NO_DETAILS)[1]

    @property
    def call(self) -> Call | _OutsideAHook:
        """The call, with its arguments. `None` once the hook or backoff function has returned."""
        return getattr(self, "_details", _NO_DETAILS)[2]

    def _show(self, error: BaseException | None, result: Any, call: Call) -> None:
        self._details = error, result, call

    def _hide(self) -> None:
        self._details = _NO_DETAILS


@dataclass(slots=True)
class Attempt(_Details):
    """One try. It is plain data to keep: only while a hook runs does it hold an error, a result or arguments.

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

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, each.name) for each in fields(self))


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
    call: Call | _OutsideAHook = field(default=None, repr=False)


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


if TYPE_CHECKING:  # so that `if outcome.ok` tells a type checker what `value` and `failure` are

    class Succeeded(Outcome[Item, Value]):
        """An `Outcome` that is `ok`."""

        ok: Literal[True]
        value: Value
        failure: None

    class Failed(Outcome[Item, Value]):
        """An `Outcome` that is not `ok`."""

        ok: Literal[False]
        value: Any  # a fallback's, a failed response or None. pyright does not narrow on `ok`, and accepts this
        failure: Failure

else:
    Succeeded = Failed = Outcome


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
