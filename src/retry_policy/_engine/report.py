"""What a call that ends badly leaves behind: a note and a log line for people, and a mark for outer policies."""

import dataclasses
import logging
import math
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from .._ambient import logger
from .._classify import probe
from .._events import Attempt, Failure, Reason
from .._names import printable

_PREFIX = "retry_policy: "
_ATTRIBUTE = "_retry_policy_ending"

_WHY: dict[Reason, str] = {
    "final": "this failure is not one to retry",
    "unsafe": (
        "the work may have been applied, and repeating it could double it; send an idempotency key "
        "(idempotency_key= with current_key()), check with verify=, or set idempotent=True if a repeat is harmless"
    ),
    "unverified": "verify could not tell whether the work was applied",
    "spent_argument": (
        "an argument is a stream or iterator that can't be rewound; "
        "pass bytes, a list or a seekable file as an argument of its own, or open it inside the function"
    ),
    "exhausted": "an inner policy has used its tries, and retry_exhausted is False",
    "max_tries": "max_tries reached",
    "max_time": "max_time would be exceeded",
    "max_retry_after": "the wait asked for is longer than max_retry_after",
    "budget": "the retry budget is spent",
    "circuit_open": "the circuit breaker is open",
    "lease_lost": "the call's record could not be kept up, or another process took it over",
}

# When an unsafe failure last ended a call in this context. An outer policy sees it even if the error was swallowed.
last_unsafe: ContextVar[float] = ContextVar("retry_policy_unsafe", default=-math.inf)


@dataclasses.dataclass(slots=True)
class Ending:
    failure: Failure  # without error, result or call, which would make a cycle and keep the arguments alive
    stamp: float = -math.inf  # real monotonic time; an error object may be raised again by a later call
    unsafe: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        import pickle

        failure = self.failure
        try:
            pickle.dumps(failure)
        except Exception:
            attempts = tuple(dataclasses.replace(attempt, labels={}) for attempt in failure.attempts)
            failure = dataclasses.replace(failure, attempts=attempts)
        return Ending, (failure,)


def endings(things: Iterable[object], since: float) -> list[Ending]:
    found = []
    for thing in things:
        try:
            if (ending := thing.__dict__.get(_ATTRIBUTE)) is not None and ending.stamp >= since:
                found.append(ending)
        except Exception:
            pass
    return found


def mark(thing: object, ending: Ending) -> None:
    if type(attributes := probe.get(thing, "__dict__")) is dict:
        attributes[_ATTRIBUTE] = ending


def failure_of(error: BaseException) -> Failure | None:
    """The `Failure` of the call that raised this error, or `None` if no policy gave up on it."""
    found = endings([error], -math.inf)
    return dataclasses.replace(found[0].failure, error=error) if found else None


def _what(attempt: Attempt) -> str:
    parts = [attempt.error_type, f"status {attempt.status}" if attempt.status else None]
    return (", ".join(filter(None, parts)) or "result not accepted") + (f" from {attempt.host}" if attempt.host else "")


def log_wait(attempt: Attempt, wait: float, then: str) -> None:
    if logger.isEnabledFor(logging.WARNING):
        name, what = printable(attempt.name), printable(_what(attempt))
        logger.warning("%s: attempt %d failed (%s); %s in %.2f s", name, attempt.number, what, then, wait)


def give_up(failure: Failure, error: BaseException | None, tries: int, elapsed: float) -> None:
    """A first failure that no rule matches is left exactly as it would be without the policy."""
    if failure.reason == "final" and tries <= 1:
        return
    asked = f" (asked to wait {failure.retry_after:.6g} s)" if failure.retry_after else ""
    summary = (
        f"gave up after {tries} {'try' if tries == 1 else 'tries'} in {elapsed:.2f} s: {_WHY[failure.reason]}{asked}"
    )
    if tries and logger.isEnabledFor(logging.WARNING):
        logger.warning(
            "%s: %s; last failure: %s", printable(failure.name), summary, printable(_what(failure.attempts[-1]))
        )
    notes = probe.get(error, "__notes__") or []
    if type(attributes := probe.get(error, "__dict__")) is dict and type(notes) is list:
        # Through the dict, as add_note fails on a frozen dataclass. An outer policy's note replaces an inner one's.
        attributes["__notes__"] = [
            *(n for n in notes if not (type(n) is str and n.startswith(_PREFIX))),
            _PREFIX + summary,
        ]
