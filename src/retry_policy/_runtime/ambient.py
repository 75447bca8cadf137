"""Process-wide settings that every policy consults: listeners, and what tests put in place."""

import os
import threading
import weakref
from collections.abc import Callable
from random import Random
from typing import Any, Protocol, Self

from .. import _validate
from .._events import Attempt, BreakerChange, Failure
from .clock import REAL, Clock, VirtualClock


class Follower(Protocol):
    """Something that keeps a copy of the settings."""

    def forget_settings(self) -> None: ...


class Ambient:
    """Settings that are added and removed in any order. Each is kept by its owner, oldest first."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        # Each is told of the next change, once. It copies the settings and joins while it holds the lock.
        self.followers: weakref.WeakSet[Follower] = weakref.WeakSet()
        self.clock: Clock = REAL  # the latest of `clocks`
        self.clocks: dict[object, Clock] = {}
        self.no_retries: dict[object, bool] = {}
        self.injections: dict[object, Any] = {}
        self.on_attempt: dict[object, Callable[[Attempt], object]] = {}
        self.on_give_up: dict[object, Callable[[Failure], object]] = {}
        self.on_breaker_change: dict[object, Callable[[BreakerChange], object]] = {}
        self._random = Random()

    def add(self, **settings: Any) -> "Handle":
        owner = object()

        def undo() -> None:
            with self.lock:
                for name in settings:
                    getattr(self, name).pop(owner, None)
                self._changed()

        with self.lock:
            for name, value in settings.items():
                getattr(self, name)[owner] = value
            self._changed()
        return Handle(undo)

    def each(self, name: str) -> list[Any]:
        """The values of one setting, as a copy that other threads can't change."""
        return list(getattr(self, name).copy().values())

    def _changed(self) -> None:
        self.clock = next(reversed(self.clocks.values()), REAL)
        while self.followers:
            self.followers.pop().forget_settings()

    def random(self, clock: Clock) -> Random:
        """The source of jitter. A fake clock has a seeded one."""
        return clock._random if clock is not REAL and isinstance(clock, VirtualClock) else self._random


def after_fork(callback: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


ambient = Ambient()


@after_fork
def _start_afresh() -> None:
    ambient.lock = threading.RLock()  # its holder may be a thread that the child does not have
    ambient._random.seed()
    ambient._changed()  # followers hold on to the state of guards, which the child replaces


class Handle:
    """Undoes `configure` or `add_listener`: call `remove()`, or use it as a context manager."""

    def __init__(self, undo: Callable[[], None]) -> None:
        self._undo = undo

    def remove(self) -> None:
        """Undo. A second call does nothing."""
        self._undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.remove()


def add_listener(
    *,
    on_attempt: Callable[[Attempt], object] | None = None,
    on_give_up: Callable[[Failure], object] | None = None,
    on_breaker_change: Callable[[BreakerChange], object] | None = None,
) -> Handle:
    """Hear every policy and breaker in the process. Listeners are plain functions; one that raises is logged."""
    hooks = {"on_attempt": on_attempt, "on_give_up": on_give_up, "on_breaker_change": on_breaker_change}
    return ambient.add(**{name: _validate.plain_function(name, fn) for name, fn in hooks.items() if fn is not None})
