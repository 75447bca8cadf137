"""What a running call shares with the code and the calls inside it: its deadline, its key and their keys."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic
from typing import Any

from . import _codec
from ._clock import REAL, Clock

_lock = threading.RLock()


@dataclass(slots=True, eq=False)
class Issued:
    """The key of an inner call, and what tells a repeat of that call."""

    fingerprint: str
    opaque: list[Any]  # arguments that can be compared but not hashed
    key: str


class Scope:
    # No __init__, and defaults in the class: the fast path sets `parent` and `live`, and pays for nothing else.
    __slots__ = ("__dict__", "live", "parent")

    parent: "Scope | None"
    live: bool  # a task spawned inside a call keeps the context variable after the call has ended
    clock: Clock = REAL
    deadline = math.inf
    key: str | None = None
    key_read_at = -math.inf
    keys_requests = False  # whether HTTP requests inside take their keys from this one
    issued: dict[Issued, None] | None = None  # to inner calls, in this attempt
    spare: dict[str, deque[Issued]] | None = None  # in earlier attempts, waiting for the repeat
    derived: dict[str, int] | None = None  # the next ordinal of each fingerprint, and 0 for each key in use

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


def issue(parent: Scope, identity: list[Any], provide: Callable[[], str] | None) -> Issued:
    """Key an inner call: as before if it is a repeat, else by `provide`, or without that from the outer call's key."""
    outer = keyed(parent)
    opaque: list[Any] = []
    fingerprint = _codec.digest([outer and outer.key, [_codec.canonical(part, opaque) for part in identity]])
    entry = _repeat(parent, fingerprint, opaque) or Issued(fingerprint, opaque, provide() if provide else "")
    with _lock:
        if outer is not None:
            # Derived keys repeat even in another process. Ordinals keep equal calls in one attempt apart.
            used = outer.derived = outer.derived or {}
            while not entry.key:
                used[fingerprint] = ordinal = used.get(fingerprint, 0) + 1
                if (key := _codec.digest([fingerprint, ordinal])) not in used:
                    entry.key = key
            used[entry.key] = 0
        remember(parent, entry)
    return entry


def remember(parent: Scope, entry: Issued) -> None:
    with _lock:
        for scope in enclosing(parent):
            scope.issued = scope.issued or {}
            scope.issued[entry] = None


def _repeat(parent: Scope, fingerprint: str, opaque: list[Any]) -> Issued | None:
    for scope in enclosing(parent):
        spare = (scope.spare or {}).get(fingerprint)
        while spare and (entry := _first_equal(spare, opaque)):
            with _lock:
                if entry in spare:
                    spare.remove(entry)
                    return entry
    return None


def _first_equal(spare: deque[Issued], opaque: list[Any]) -> Issued | None:
    # By index, because the user's __eq__ can't run under the lock and another thread may take an entry meanwhile.
    for index in range(len(spare)):
        try:
            if (entry := spare[index]).opaque == opaque:
                return entry
        except Exception:
            continue
    return None


def succeeded(scope: Scope, entry: Issued | None) -> None:
    """Only a keyed outer call remembers the keys of inner calls that succeeded."""
    if keyed(scope.parent) is None:
        with _lock:
            for outer in enclosing(scope.parent):
                for done in (entry, *(scope.issued or ())):
                    if done and outer.issued and (done is entry or scope.key):
                        outer.issued.pop(done, None)


def next_attempt(scope: Scope) -> None:
    with _lock:
        spare = scope.spare = scope.spare or {}
        for entry in reversed(scope.issued or {}):
            spare.setdefault(entry.fingerprint, deque()).appendleft(entry)
        scope.issued = None
