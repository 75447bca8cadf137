"""Where time comes from."""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from random import Random
from typing import Any, Protocol, runtime_checkable

from . import loops


@runtime_checkable
class Clock(Protocol):
    """What a policy needs from its `clock`."""

    def monotonic(self) -> float: ...
    def time(self) -> float: ...
    def sleep(self, seconds: float, /) -> None: ...
    def asleep(self, seconds: float, /) -> Awaitable[None]: ...


class RealClock:
    """The system's time, and the running event loop's sleep."""

    monotonic = staticmethod(time.monotonic)

    def time(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        if seconds > 0:
            time.sleep(seconds)

    def asleep(self, seconds: float) -> Awaitable[None]:
        return loops.running().sleep(seconds)


class VirtualClock(ABC):
    """What the engine tells a fake clock, so that it can jump when everyone waits and at no other time."""

    _random: Random
    _id: str

    @abstractmethod
    def _blocked(self, seconds: float, wake: Callable[[], object]) -> AbstractContextManager[object]:
        """The caller waits for another caller. Wake it if time passes `seconds`, but don't jump for it."""

    @abstractmethod
    def _nap(self, seconds: float, signal: Any) -> None:
        """`sleep`, which the thread's signal can end early."""

    @abstractmethod
    def _watch(self, seconds: float, fire: Callable[[], object]) -> Callable[[], object]:
        """Time an attempt that may be doing real I/O. Returns the function that ends the watch."""


REAL: Clock = RealClock()
