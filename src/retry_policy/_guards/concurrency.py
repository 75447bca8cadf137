import threading

from .. import _loops, _validate
from .._clock import Clock
from .._errors import LimitError
from .._waiting import Mode
from .cell import PerClock
from .line import Line


class ConcurrencyLimit:
    """Allow at most `n` attempts at a time, first in, first out. No slot is held during a backoff."""

    def __init__(self, n: int) -> None:
        self._n = n = _validate.count("n", n)
        self._lines = PerClock(lambda _: Line(n))  # slots need no clock, but must be freed after a fork
        self._loop_threads: set[int] = set()

    async def _enter(self, mode: Mode, clock: Clock, deadline: float) -> tuple[Line, bool]:
        """Returns the line to leave afterwards, and whether there was a wait."""
        line = self._lines.real
        if mode.is_async:
            self._loop_threads.add(threading.get_ident())
        if line.try_enter():
            return line, False
        if not mode.is_async and threading.get_ident() in self._loop_threads and _loops.current():
            raise TypeError(
                "a sync call would block the event loop whose tasks hold this ConcurrencyLimit's slots: "
                "use policy.acall if the function returns a coroutine, or else run it in a thread"
            )
        if not await line.enter(mode, clock, deadline):
            raise LimitError("no concurrency slot came free within max_time")
        return line, True

    def __repr__(self) -> str:
        return f"ConcurrencyLimit({self._n})"
