"""What a running call shares with the code inside it: its deadline, its key, and what inner calls have done.

Every call has a scope. A context variable holds the innermost one as a *link*, which is a plain list, because a call
that succeeds at once has no time to build more:

    [outer link, opener, ...]   nobody has asked for the scope yet; `opener.open_scope(link)` makes it
    [outer link, Scope, ...]    somebody has
    [outer link] or []          the call has ended, though a task that it started may still hold the link

An inner call tells the calls around it whether it is safe to repeat by `hear`, with its `Standing`.
"""

import enum
import math
import threading
from collections.abc import Sequence
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, overload

from . import _validate
from ._runtime.ambient import after_fork
from ._runtime.clock import Clock

Link = list[Any]

active: ContextVar[Link | None] = ContextVar("retry_policy", default=None)
_lock = threading.RLock()  # reentrant, as the collector may close a coroutine, and so end a call, at any point


class Standing(enum.IntEnum):
    """Where an inner call that is not safe to repeat has got to. A higher one allows the outer calls less."""

    CLEAR = 0  # it has had no effect
    APPLIED = 1  # it succeeded. Only an outer call with idempotent=True may repeat it
    IN_DOUBT = 2  # it may have been applied. Only an outer call's `verify` can rule that out
    UNFINISHED = 3  # it is running or parked, so it may yet be applied


CLEAR, APPLIED, IN_DOUBT, UNFINISHED = Standing


class Scope:
    """One running call, as the code and the calls inside it see it."""

    __slots__ = (
        "args", "clock", "deadline", "given_uuids", "heard", "inner_keys", "key", "key_used", "kwargs", "link", "plan",
        "recorder", "spent_streams", "target",
    )  # fmt: skip

    def __init__(
        self,
        link: Link,
        plan: Any,
        target: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        clock: Clock,
        deadline: float = math.inf,
    ) -> None:
        self.link = link
        self.plan = plan
        self.target = target
        self.args = args
        self.kwargs = kwargs
        self.clock = clock
        self.deadline = deadline
        self.key: str | None = None
        self.key_used = False  # whether this attempt has read its own key, or that of a call around it
        self.heard: list[int] | None = None  # how many inner calls have each `Standing`
        self.inner_keys: Any = None  # the keys derived for inner calls, at or under a keyed call
        self.recorder: Any = None  # if the call has a ledger or a queue
        self.spent_streams: Any = None  # those that inner calls have used up
        self.given_uuids: set[str] | None = None  # found among the arguments, once somebody has looked

    @property
    def is_live(self) -> bool:
        return len(self.link) > 1

    def next_attempt(self) -> None:
        self.key_used = False
        if self.inner_keys is not None:
            self.inner_keys.next_attempt()
        if self.spent_streams is not None:
            self.spent_streams.next_attempt()

    def worst_heard(self) -> Standing:
        if self.heard is None:
            return CLEAR
        return max((standing for standing in Standing if self.heard[standing] > 0), default=CLEAR)

    def passes_on(self, standing: Standing) -> bool:
        """Whether the calls around this one need to hear what it has heard."""
        # A repeat finds the ledger's entry, and does not reach the inner call. It does if that is only a checkpoint.
        if self.plan.ledger is not None and not self.plan.idempotent:
            return standing is UNFINISHED
        return not (standing is APPLIED and self.plan.idempotent)

    def close(self) -> None:
        close(self.link, had_key=self.key is not None)


class _KeyEnded(list[Any]):
    """An ended link that `current_key` does not look past: a leftover task must not get an outer call's key."""


def close(link: Link, had_key: bool = False) -> None:
    """End a call. Tasks that outlive it then belong to the nearest call around it that is still running."""
    outer = link[0] if link else None
    while outer is not None and len(parts := outer[:2]) < 2:  # sliced, as another thread may empty it
        had_key |= type(outer) is _KeyEnded
        outer = parts[0] if parts else None
    if outer is None:
        link.clear()
    else:
        link[:] = (_KeyEnded([outer]) if had_key else outer,)


def scope_of(link: Link) -> Scope | None:
    """`None` if the call has ended, which another thread may make it do at any moment."""
    with _lock:
        try:
            if type(scope := link[1]) is not Scope:
                link[1] = scope = scope.open_scope(link)
        except IndexError:
            return None
    return scope  # type: ignore[no-any-return]


def enclosing(link: Link | None, stop_at: type | None = None) -> tuple[Scope, ...]:
    """The scopes of the running calls, from this link outwards."""
    scopes = []
    while link is not None and type(link) is not stop_at and (parts := link[:2]):
        scope = parts[-1] if type(parts[-1]) is Scope else scope_of(link)
        if scope is not None:
            scopes.append(scope)
        link = parts[0]
    return tuple(scopes)


def hear(scopes: Sequence[Scope], standing: Standing, calls: int = 1) -> None:
    """Count inner calls in these scopes, innermost first. A negative number takes them back."""
    with _lock:
        for scope in scopes if standing is not CLEAR else ():
            heard = scope.heard = scope.heard or [0] * len(Standing)
            heard[standing] = max(heard[standing] + calls, 0)
            if not scope.passes_on(standing):
                break


def key_holder(scopes: Sequence[Scope]) -> Scope | None:
    """The innermost running call that has a key."""
    for scope in scopes:
        if scope.key is not None:
            return scope if scope.is_live else None
    return None


def remaining(scopes: Sequence[Scope]) -> float:
    left = math.inf
    for scope in scopes:
        if scope.deadline != math.inf and scope.is_live:
            left = min(left, scope.deadline - scope.clock.monotonic())
    return left


def current_key() -> str:
    """The idempotency key of the call that is running. It is the same in all of that call's attempts."""
    return read_key(active.get())


def read_key(link: Link | None) -> str:
    scopes = enclosing(link, stop_at=_KeyEnded)
    if (holder := key_holder(scopes)) is None:
        raise LookupError(
            "current_key() was called outside a keyed call: give the policy a provider, "
            "such as idempotency_key=random_key or idempotency_key=key_from_args('order_id'); "
            "in a hook, read attempt.key"
        )
    for scope in scopes[: scopes.index(holder) + 1]:
        scope.key_used = True
    return str(holder.key)


@overload
def time_left() -> float | None: ...
@overload
def time_left(*, at_most: float | timedelta) -> float: ...
def time_left(*, at_most: float | timedelta | None = None) -> float | None:
    """Seconds left of the tightest `max_time` around the running code, or `at_most` if that is less.

    `None` if there is neither.
    """
    left = remaining(enclosing(active.get()))
    if at_most is not None:
        left = min(left, _validate.seconds("at_most", at_most))
    return None if left == math.inf else max(left, 0.0)


@after_fork
def _start_outside_any_call() -> None:
    global _lock
    _lock = threading.RLock()
    active.set(None)
