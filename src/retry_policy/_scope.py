"""What a running call shares with the code and the calls inside it: its deadline, its key and their keys."""

import math
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic
from typing import Any

from ._clock import REAL, Clock


@dataclass(slots=True, eq=False)
class Issued:
    """The key of an inner call, and what tells a repeat of that call."""

    fingerprint: str
    opaque: list[Any]  # arguments that can be compared but not hashed
    key: str
    applied: bool = True  # unless the call is known to have had no effect


class Scope:
    # No __init__, and defaults in the class: the fast path sets `parent` and `live`, and pays for nothing else.
    __slots__ = ("__dict__", "live", "parent")

    parent: "Scope | None"
    live: bool  # a task spawned inside a call keeps the context variable after the call has ended
    clock: Clock = REAL
    deadline = math.inf
    key: str | None = None
    ledger: object = None
    key_read_at = -math.inf
    keys_requests = False  # whether HTTP requests inside take their keys from this one
    issued: dict[Issued, None] | None = None  # to inner calls, in this attempt
    spare: dict[str, deque[Issued]] | None = None  # in earlier attempts, waiting for the repeat
    derived: dict[str, int] | None = None  # the next ordinal of each fingerprint, and 0 for each key in use
    hazards: set[object] | None = None  # inner work that is unsafe to repeat, and under way or of unknown outcome
    did_unsafe_work = False  # inner work that is unsafe to repeat has succeeded

    def close(self) -> None:
        self.live, self.parent = False, None


active: ContextVar[Scope | None] = ContextVar("retry_policy", default=None)


def enclosing(scope: Scope | None) -> Iterator[Scope]:
    while scope is not None and scope.live:
        yield scope
        scope = scope.parent


def keyed(scope: Scope | None) -> Scope | None:
    while scope is not None and scope.key is None:
        scope = scope.parent
    return scope if scope is not None and scope.live else None


def remaining(scope: Scope | None) -> float:
    left = math.inf
    while scope is not None and scope.live:
        if scope.deadline != math.inf:
            left = min(left, scope.deadline - scope.clock.monotonic())
        scope = scope.parent
    return left


def current_key() -> str:
    """The idempotency key of the call that is running. It is the same in all of that call's attempts."""
    return read_key(active.get())


def read_key(scope: Scope | None) -> str:
    if (scope := keyed(scope)) is None:
        raise LookupError(
            "current_key() was called outside a keyed call: give the policy a provider, "
            "such as idempotency_key=random_key or idempotency_key=key_from_args('order_id')"
        )
    scope.key_read_at = monotonic()
    return str(scope.key)


def time_left() -> float | None:
    """Seconds left of the tightest `max_time` around the running code, or `None` if there is none."""
    left = remaining(active.get())
    return None if left == math.inf else max(left, 0.0)
