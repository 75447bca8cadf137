"""Process-wide state that every policy consults: the fake clock, the off switch and listeners."""

import logging
import os
import threading
import traceback
from collections.abc import Callable
from random import Random
from typing import Any, Self

from . import _validate
from ._clock import REAL, Clock, VirtualClock
from ._events import Attempt, BreakerChange, Failure
from ._names import printable

logger = logging.getLogger("retry_policy")


class Ambient:
    """Layers that are added and removed in any order, and what they add up to."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._layers: dict[object, dict[str, Any]] = {}
        self._random = Random()
        # Set once any policy has random keys or unsafe work. From then on every call keeps a scope, for inner calls
        # in any task to report to.
        self.tracking = False
        self._total()

    def add(self, owner: object, **layer: Any) -> None:
        with self._lock:
            self._layers[owner] = layer
            self._total()

    def remove(self, owner: object) -> None:
        with self._lock:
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
        self.careful = self.clock is not REAL or bool(self.on_attempt)

    def random(self, clock: Clock) -> Random:
        return clock._random if clock is not REAL and isinstance(clock, VirtualClock) else self._random


def after_fork(callback: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


ambient = Ambient()
after_fork(ambient._random.seed)


def log_callback_error(option: str, error: BaseException) -> None:
    """Say where the user's callback failed. The exception's text stays out, because it may hold a secret."""
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    logger.error("%s raised %s at %s:%s", option, type(error).__name__, printable(frame.f_code.co_filename), line)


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
