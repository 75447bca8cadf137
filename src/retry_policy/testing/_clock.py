"""A clock that jumps to the next wake-up when everyone who uses it is waiting."""

import contextlib
import heapq
import itertools
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import timedelta
from random import Random
from typing import Self

from .. import _validate
from .._runtime import loops
from .._runtime.ambient import Handle, ambient
from .._runtime.clock import VirtualClock
from .._runtime.waiting import TaskSignal, ThreadSignal, in_other_threads

# No public interface says that a loop or a thread is idle, so idleness is a stretch without use of the clock.
_QUIET_TURNS = 40  # of an event loop
_QUIET_SECONDS = 0.01  # of real time, for other threads
_PATIENCE = 0.1  # real seconds after which a thread that never rests is ignored

_watches: ContextVar[tuple["_Timer", ...]] = ContextVar("retry_policy_watches", default=())


class _Timer:
    """Something that is due at a moment of fake time."""

    __slots__ = ("fire", "waits")

    def __init__(self, fire: Callable[[], object], waits: float) -> None:
        self.fire: Callable[[], object] | None = fire  # None once it has fired or been cancelled
        self.waits = waits  # an attempt's timeout holds time back while nothing inside the attempt waits on the clock


class FakeClock(VirtualClock):
    """A clock whose waits take no real time.

    Pass it as `clock=`, or enter it as a context manager: it then serves every policy that has no clock of its own,
    in all threads. `seed` makes the jitter repeatable.

    Attributes:
        sleeps: Every wait that was asked for, in seconds.
    """

    def __init__(self, seed: int = 0) -> None:
        self.sleeps: list[float] = []
        self._random = Random(seed)
        self._id = f"/fake-{os.urandom(8).hex()}"
        self._now = 0.0
        self._epoch = float(int(time.time()))
        self._lock = threading.RLock()
        self._timers: list[tuple[float, int, _Timer]] = []
        self._order = itertools.count()
        self._events = 0
        self._sleepers: Counter[object] = Counter()  # by event loop
        self._pumps: set[object] = set()
        self._busy_until: dict[int, float] = {}  # by thread, in real time
        self._settled = threading.local()
        self._settled.known = True
        self._entered: list[Handle] = []

    def monotonic(self) -> float:
        """Seconds since the clock was made."""
        self._busy_until[threading.get_ident()] = time.monotonic() + _QUIET_SECONDS
        return self._now

    def time(self) -> float:
        """Epoch seconds, starting from the real time at which the clock was made."""
        return self._epoch + self._now

    def advance(self, seconds: float | timedelta) -> None:
        """Move time on, and wake whoever is due."""
        with self._lock:
            self._move_to(self._now + _validate.seconds("seconds", seconds, high=1000 * _validate.YEAR))

    def sleep(self, seconds: float) -> None:
        """Wait in fake time."""
        self._nap(seconds, ThreadSignal())

    def _nap(self, seconds: float, signal: ThreadSignal) -> None:
        with self._sleeping(seconds, signal.set) as timer:
            if not getattr(self._settled, "known", False):  # threads that start together get to sleep together
                self._settled.known = True
                if signal.block(_QUIET_SECONDS):
                    return
            since = time.monotonic(), self._now
            while timer.fire and not signal.block(0):
                if self._now != since[1]:
                    since = time.monotonic(), self._now
                if not self._others_busy(since[0]):
                    self._jump(lambda: timer.fire, force=True)
                elif signal.block(_QUIET_SECONDS / 10):
                    return

    async def asleep(self, seconds: float) -> None:
        """Wait in fake time, while other tasks run."""
        loop, signal = loops.running(), TaskSignal()
        asleep = [loop.key]

        def wake() -> None:
            with self._lock:
                self._sleepers -= Counter(asleep)
                asleep.clear()
            signal.set()

        with self._lock:
            self._sleepers[loop.key] += 1
        try:
            with self._sleeping(seconds, wake) as timer:
                if timer.fire and loop.key not in self._pumps:
                    self._pumps.add(loop.key)
                    loop.spawn(lambda: self._pump(loop))
                await (signal.wait() if timer.fire else loop.sleep(0))
        finally:
            if asleep:
                wake()

    async def _pump(self, loop: loops.Loop) -> None:
        try:
            quiet, events, since = 0, self._events, time.monotonic()
            while self._sleepers[loop.key]:
                quiet, events = quiet + 1 if events == self._events else 0, self._events
                if quiet < _QUIET_TURNS:
                    await loop.sleep(0)
                elif not self._others_busy(since) and self._jump(lambda: self._sleepers[loop.key], force=False):
                    since = time.monotonic()
                else:
                    await loop.sleep(_QUIET_SECONDS / 10)
        finally:
            self._pumps.discard(loop.key)

    def _others_busy(self, since: float) -> bool:
        now, me = time.monotonic(), threading.get_ident()
        busy = any(until > now for thread, until in self._busy_until.copy().items() if thread != me)
        return (busy or bool(in_other_threads)) and now - since < _PATIENCE

    def _jump(self, wanted: Callable[[], object], force: bool) -> bool:
        """Go to the next timer. A sleeping thread must `force` this, as it may be the one that runs the loop."""
        with self._lock:
            while self._timers and self._timers[0][2].fire is None:
                heapq.heappop(self._timers)
            if not (wanted() and (force or self._timers[0][2].waits)):
                return False
            self._move_to(self._timers[0][0])
            return True

    def _move_to(self, moment: float) -> None:
        self._now = max(self._now, moment)
        self._events += 1
        while self._timers and self._timers[0][0] <= self._now:
            timer = heapq.heappop(self._timers)[2]
            fire, timer.fire = timer.fire, None
            if fire:
                fire()

    def _add(self, seconds: float, timer: _Timer) -> None:
        with self._lock:
            self._events += 1
            if seconds < math.inf:
                heapq.heappush(self._timers, (self._now + seconds, next(self._order), timer))
                self._move_to(self._now)

    @contextlib.contextmanager
    def _sleeping(self, seconds: float, wake: Callable[[], object]) -> Iterator[_Timer]:
        self.sleeps.append(seconds := _validate.seconds("seconds", seconds, high=1000 * _validate.YEAR))
        with self._blocked(seconds, wake) as timer:
            yield timer

    @contextlib.contextmanager
    def _blocked(self, seconds: float, wake: Callable[[], object]) -> Iterator[_Timer]:
        thread, watches = threading.get_ident(), _watches.get()

        def fire() -> None:
            self._busy_until[thread] = time.monotonic() + _QUIET_SECONDS
            wake()

        self._busy_until.pop(thread, None)
        self._add(seconds, timer := _Timer(fire, 1))
        for watch in watches:
            watch.waits += 1
        try:
            yield timer
        finally:
            timer.fire = None
            self._events += 1
            for watch in watches:
                watch.waits -= 1

    def _watch(self, seconds: float, fire: Callable[[], object]) -> Callable[[], object]:
        loop, deadline, armed = loops.running(), self._now + seconds, [fire]

        def expire() -> None:
            if armed:
                armed.pop()()

        def really_late() -> None:  # the attempt hangs on something other than this clock
            with self._lock:
                self._move_to(deadline)

        self._add(seconds, timer := _Timer(lambda: loop.from_thread(expire), 0))
        cancel = loop.later(seconds, really_late)
        outer = _watches.get()
        _watches.set((*outer, timer))

        def end() -> None:
            armed.clear()
            timer.fire = None
            cancel()
            _watches.set(outer)

        return end

    def __enter__(self) -> Self:
        self._entered.append(ambient.add(clocks=self))
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._entered.pop().remove()

    def __repr__(self) -> str:
        return f"FakeClock(at {self._now:g} s)"
