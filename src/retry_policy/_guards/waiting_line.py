"""A first-in, first-out semaphore that threads and tasks of any loop share.

A caller may vanish at any point: an interrupt can skip its clean-up, and its event loop can be closed under it. So
places are not counted but held by name, and those who wait look out for holders that are gone.
"""

import math
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable

from .._runtime import loops
from .._runtime.clock import Clock
from .._runtime.waiting import Mode, Signal, wait_for

_LOOK_OUT = 0.5  # real seconds between a waiter's looks. Those far back in the line look less often
_RAREST_LOOK, _QUICKEST_LOOK = 60.0, 0.01


class Place:
    """One caller's claim to a place. It lapses when nothing refers to it any more."""

    __slots__ = ("__weakref__", "loop")

    def __init__(self) -> None:
        self.loop = loops.current()


class Waiter:
    """One caller in a line, and how long it is prepared to stay."""

    __slots__ = ("deadline", "patience", "signal", "turned_away", "weight")

    def __init__(self, signal: Signal, deadline: float, patience: float, weight: float) -> None:
        self.signal = signal
        self.deadline = deadline
        self.patience = patience
        self.weight = weight
        self.turned_away = False


class WaitingLine:
    """A number of places, handed out in the order in which they were asked for.

    If they are `only_for_order`, and guard nothing, one is also taken from a holder whose loop has merely stopped.
    """

    __slots__ = ("_looked_at", "_only_for_order", "_places", "holders", "load", "lock", "waiting")

    def __init__(self, places: int, only_for_order: bool = False) -> None:
        self._places, self._only_for_order = places, only_for_order
        self.holders: set[weakref.ref[Place]] = set()
        self.waiting: OrderedDict[weakref.ref[Place], Waiter] = OrderedDict()
        self.load = 0.0  # the weight of all who wait
        self.lock = threading.RLock()
        self._looked_at = -math.inf

    @property
    def is_empty(self) -> bool:
        return not (self.holders or self.waiting)

    def try_enter(self, place: Place) -> bool:
        with self.lock:
            if self.waiting or len(self.holders) >= self._places:
                return False
            self.holders.add(weakref.ref(place))
        return True

    async def enter(
        self,
        place: Place,
        mode: Mode,
        clock: Clock,
        deadline: float,
        patience: float = math.inf,
        weight: float = 0,
        urgent: bool = False,
    ) -> bool:
        """Wait for a place. False if the deadline came first, or the waiter was turned away. `leave` must follow."""
        name, waiter = weakref.ref(place), Waiter(mode.signal(), deadline, patience, weight)
        look_again = min(_LOOK_OUT * (1 + len(self.waiting) / 50), _RAREST_LOOK)
        give_up = time.monotonic() + deadline - clock.monotonic()  # in case a fake clock stands still
        while True:
            with self.lock:
                if name not in self.waiting and name not in self.holders and not waiter.turned_away:
                    self.waiting[name] = waiter
                    self.waiting.move_to_end(name, last=not urgent)
                    self.load += weight
                self._look_out()
                left = min(deadline - clock.monotonic(), give_up - time.monotonic())
                if name in self.holders or waiter.turned_away or left <= 1e-9:
                    self._withdraw(name)
                    return name in self.holders
            await wait_for(waiter.signal, clock, deadline - clock.monotonic(), min(look_again, left))
            waiter.signal = mode.signal()

    def leave(self, place: Place) -> None:
        """Give up a place, or the wait for one. It does no harm to a caller that has neither."""
        with self.lock:
            self.holders.discard(name := weakref.ref(place))
            if self.waiting:
                self._withdraw(name)
                self._hand_on()

    def is_used_by(self, loop: loops.Loop) -> bool:
        with self.lock:
            return any(
                (place := name()) and place.loop and place.loop.key is loop.key
                for name in (*self.holders, *self.waiting)
            )

    def turn_away(self, hopeless: Callable[[Waiter], bool]) -> None:
        with self.lock:
            for name, waiter in [pair for pair in self.waiting.items() if hopeless(pair[1])]:
                waiter.turned_away = True
                self._withdraw(name)
                waiter.signal.set()

    def _withdraw(self, name: weakref.ref[Place]) -> None:
        if (waiter := self.waiting.pop(name, None)) is not None:
            self.load = self.load - waiter.weight if self.waiting else 0.0

    def _hand_on(self) -> None:
        while self.waiting and len(self.holders) < self._places:
            name, waiter = next(iter(self.waiting.items()))
            if not self._is_gone(name):
                self.holders.add(name)
            self._withdraw(name)
            waiter.signal.set()  # one whose loop has only stopped joins the line again when it wakes

    def _look_out(self) -> None:
        if (now := time.monotonic()) - self._looked_at > _QUICKEST_LOOK:
            self._looked_at = now
            self.holders -= {name for name in self.holders.copy() if self._is_gone(name)}
        self._hand_on()

    def _is_gone(self, name: weakref.ref[Place]) -> bool:
        if (place := name()) is None or place.loop is None:
            return place is None
        return place.loop.has_stopped() if self._only_for_order else place.loop.is_closed()
