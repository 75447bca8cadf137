"""The limit on attempts at a time."""

from .. import _validate
from .._errors import LimitError
from .._events import Call
from .._runtime.clock import Clock
from .._runtime.waiting import Mode
from .base import Guard, Permit, Shortcut, Terms
from .state import PerClock
from .waiting_line import Place, WaitingLine


class ConcurrencyLimit:
    """Allow at most `n` attempts at a time, first in, first out. No slot is held during a backoff."""

    def __init__(self, n: int) -> None:
        self._n = n = _validate.count("n", n)
        self._lines = PerClock(lambda _: WaitingLine(n))  # slots need no clock, but must be freed after a fork

    def _guard(self) -> Guard:
        return _Guard(self)

    def __repr__(self) -> str:
        return f"ConcurrencyLimit({self._n})"


class _Guard(Guard):
    """A concurrency limit, in a policy."""

    __slots__ = ("_limit",)

    def __init__(self, limit: ConcurrencyLimit) -> None:
        self._limit = limit

    def permit(self, call: Call, clock: Clock, ticket: Place | None = None) -> Permit:
        return _Permit(self._limit._lines.real, clock, ticket)

    def shortcut(self, clock: Clock) -> Shortcut:
        line = self._limit._lines.real

        def admit(now: float) -> Place | None:
            return place if line.try_enter(place := Place()) else None

        return Shortcut(admit, lambda now, place: line.leave(place), line.leave)


class _Permit(Permit):
    """Holds a slot for the length of an attempt."""

    __slots__ = ("_clock", "_line", "_place")

    def __init__(self, line: WaitingLine, clock: Clock, place: Place | None) -> None:
        self._line, self._clock, self._place = line, clock, place

    async def admit(self, terms: Terms) -> bool:
        if self._place is not None:
            return False
        self._place = place = Place()
        if self._line.try_enter(place):
            return False
        if not terms.mode.is_async and place.loop is not None and self._line.is_used_by(place.loop):
            raise TypeError(
                "a sync call would block the event loop whose tasks hold this ConcurrencyLimit's slots: "
                "use policy.acall if the function returns a coroutine, or else run it in a thread"
            )
        if not await self._line.enter(place, terms.mode, self._clock, terms.deadline):
            raise LimitError("no concurrency slot came free within max_time")
        return True

    def release(self, mode: Mode) -> None:
        if (place := self._place) is not None:
            self._line.leave(place)
            self._place = None
