"""A first-in, first-out semaphore that threads and tasks of any loop share."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable

from .._runtime.clock import Clock
from .._runtime.waiting import Mode, Signal, wait_for


class Waiter:
    """One caller in a line, and how long it is prepared to stay."""

    __slots__ = ("deadline", "granted", "patience", "signal", "weight")

    def __init__(self, signal: Signal, deadline: float, patience: float, weight: float) -> None:
        self.signal = signal
        self.deadline = deadline
        self.patience = patience
        self.weight = weight
        self.granted = False


class WaitingLine:
    """A number of places, handed out in the order in which they were asked for."""

    __slots__ = ("free", "load", "lock", "waiting")

    def __init__(self, places: int) -> None:
        self.free = places  # stays 0 while anyone waits, because a place is handed straight on
        self.load = 0.0  # the weight of all who wait
        self.waiting: OrderedDict[Waiter, None] = OrderedDict()
        self.lock = threading.RLock()

    def try_enter(self) -> bool:
        with self.lock:
            if self.free:
                self.free -= 1
                return True
        return False

    async def enter(
        self,
        mode: Mode,
        clock: Clock,
        deadline: float,
        patience: float = math.inf,
        weight: float = 0,
        urgent: bool = False,
    ) -> bool:
        """Wait for a place. False if the deadline came first, or the waiter was turned away."""
        waiter = Waiter(mode.signal(), deadline, patience, weight)
        with self.lock:
            if self.try_enter():
                return True
            self.waiting[waiter] = None
            self.waiting.move_to_end(waiter, last=not urgent)
            self.load += weight
        try:
            await wait_for(waiter.signal, clock, deadline - clock.monotonic())
        except BaseException:
            if self._withdraw(waiter):
                self.leave()
            raise
        return self._withdraw(waiter)

    def _withdraw(self, waiter: Waiter) -> bool:
        """Take a waiter out of the line. True if it has been given a place."""
        with self.lock:
            if waiter in self.waiting:
                del self.waiting[waiter]
                self.load = self.load - waiter.weight if self.waiting else 0.0
            return waiter.granted

    def leave(self) -> None:
        with self.lock:
            while self.waiting:
                waiter = next(iter(self.waiting))
                self._withdraw(waiter)
                waiter.granted = waiter.signal.set()
                if waiter.granted:
                    return
            self.free += 1

    def turn_away(self, hopeless: Callable[[Waiter], bool]) -> None:
        with self.lock:
            for waiter in [waiter for waiter in self.waiting if hopeless(waiter)]:
                self._withdraw(waiter)
                waiter.signal.set()
