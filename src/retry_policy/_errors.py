"""The exceptions that this package raises or understands."""

from datetime import timedelta
from typing import Any

from ._events import Reason
from ._validate import flag, seconds


class TryAgain(Exception):
    """Describes a failure that the library does not know, and asks for another attempt.

    Raise it, or return it instead of `True` from a `retry_on` or `retry_if_result` predicate.

    Args:
        after: Wait at least this long.
        throttled: The server turned the request away for its rate. The policy's limiter then pauses, and learns.
        applied: `False` if the work had no effect, and `True` if it may have had. `None` leaves that to the library.
    """

    def __init__(
        self, after: float | timedelta | None = None, *, throttled: bool = False, applied: bool | None = None
    ) -> None:
        self.throttled = flag("throttled", throttled)
        self.applied = None if applied is None else flag("applied", applied)
        self.after = None if after is None else seconds("after", after)
        super().__init__(*(() if after is None else (self.after,)))


class RetryPolicyError(Exception):
    """Base class of the errors that a policy raises in its own name.

    Attributes:
        retry_after: Seconds until another call may go through, if that is known.
        result: The last value that the function returned, if `raise_failure` raised this.
    """

    result: Any = None
    _reason: Reason = "final"  # what a call ends with when a guard raises this

    def __init__(self, message: str = "", retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class CircuitOpenError(RetryPolicyError):
    """The circuit breaker is open, so no attempt was made. The call's last real error is the cause."""

    _reason: Reason = "circuit_open"


class LimitError(RetryPolicyError):
    """No permit or slot could be had in time. The call's last real error is the cause."""

    _reason: Reason = "max_time"


class UnmatchedWrite(RetryPolicyError):
    """A write was not sent, because it may be a changed repeat of one that an earlier attempt made."""


class SpentStream(RetryPolicyError):
    """A call was not made, because an outer policy's last attempt used up the stream that it would send."""


class CallParked(RetryPolicyError):
    """The call did not succeed now and waits in the pending queue. Do not send it again yourself.

    Attributes:
        id: The record's id in the queue.
    """

    id: str = ""
    _reason: Reason = "inner_parked"


class LedgerError(RetryPolicyError):
    """The ledger can neither run this key nor supply its result.

    Attributes:
        key: The idempotency key, for `Ledger.forget`.
    """

    key: str | None = None


class StoreError(RetryPolicyError):
    """The store cannot be reached, read or written."""

    _reason: Reason = "lease_lost"


class StoreBusy(StoreError):
    """The store is well, but others kept changing the row."""
