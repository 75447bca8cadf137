"""The limit on attempts at a time."""

import threading

from .. import _validate
from .._errors import LimitError
from .._events import Call
from .._runtime import loops
from .._runtime.clock import Clock
from .._runtime.waiting import Mode
from .base import Guard, Permit, Terms
from .state import PerClock
from .waiting_line import WaitingLine


class ConcurrencyLimit:
    """Allow at most `n` attempts at a time, first in, first out. No slot is held during a backoff."""

    def __init__(self, n: int) -> None:
        self._n = n = _validate.count("n", n)
        self._lines = PerClock(lambda _: WaitingLine(n))  # slots need no clock, but must be freed after a fork
        self._loop_threads: set[int] = set()

    def _guard(self) -> Guard:
        return _Guard(self)

    def __repr__(self) -> str:
        return f"ConcurrencyLimit({self._n})"


class _Guard(Guard):
    """A concurrency limit, in a policy."""

    __slots__ = ("_limit",)

    def __init__(self, limit: ConcurrencyLimit) -> None:
        self._limit = limit

    def permit(self, call: Call, clock: Clock, ticket: object = None) -> Permit:
        return _Permit(self._limit, clock)


class _Permit(Permit):
    """Holds a slot for the length of an attempt."""

    __slots__ = ("_clock", "_entered", "_limit")

    def __init__(self, limit: ConcurrencyLimit, clock: Clock) -> None:
        self._limit, self._clock = limit, clock
        self._entered: WaitingLine | None = None

    async def admit(self, terms: Terms) -> bool:
        if self._entered is not None:
            return False
        line, loop_threads = self._limit._lines.real, self._limit._loop_threads
        if terms.mode.is_async:
            loop_threads.add(threading.get_ident())
        if must_wait := not line.try_enter():
            if not terms.mode.is_async and threading.get_ident() in loop_threads and loops.current():
                raise TypeError(
                    "a sync call would block the event loop whose tasks hold this ConcurrencyLimit's slots: "
                    "use policy.acall if the function returns a coroutine, or else run it in a thread"
                )
            if not await line.enter(terms.mode, self._clock, terms.deadline):
                raise LimitError("no concurrency slot came free within max_time")
        self._entered = line
        return must_wait

    def release(self, mode: Mode) -> None:
        line, self._entered = self._entered, None
        if line is not None:
            line.leave()
