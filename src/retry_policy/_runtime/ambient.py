"""Process-wide settings that every policy consults: the fake clock, the off switch and listeners."""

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
    """Layers of settings that are added and removed in any order, and what they add up to."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        # Each is told of the next change, once. It copies the settings and joins while it holds the lock.
        self.followers: weakref.WeakSet[Follower] = weakref.WeakSet()
        self._layers: dict[object, dict[str, Any]] = {}
        self._random = Random()
        self._total()

    def add(self, owner: object, **layer: Any) -> None:
        with self.lock:
            self._layers[owner] = layer
            self._total()

    def remove(self, owner: object) -> None:
        with self.lock:
            self._layers.pop(owner, None)
            self._total()

    def _total(self) -> None:
        def each(name: str) -> tuple[Any, ...]:
            return tuple(layer[name] for layer in self._layers.values() if layer.get(name) is not None)

        self.clock: Clock = (REAL, *each("clock"))[-1]
        self.no_retries = bool(each("no_retries"))
        self.on_attempt = each("on_attempt")
        self.on_give_up = each("on_give_up")
        self.on_breaker_change = each("on_breaker_change")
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
    ambient._total()  # followers hold on to the state of guards, which the child replaces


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
    owner = object()
    ambient.add(owner, **{name: _validate.plain_function(name, fn) for name, fn in hooks.items() if fn is not None})
    return Handle(lambda: ambient.remove(owner))
