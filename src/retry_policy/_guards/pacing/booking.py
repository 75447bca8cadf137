"""Getting permits from a store.

A process books the next free moments, rather than asking again and again for the present one. So it takes one update
however many rivals it has, and they are served in order. The quicker it uses its permits, the more it books at a time.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from ..._runtime.waiting import Mode
from ..state import GuardState, StateHolder
from .rule import EARLY, RESUME, TAKEN, Rule

_LONGEST_GRACE = 0.05  # seconds for which a booked permit stays good
_TRIPS_AHEAD = 8  # a booking covers no more time than this many trips to the store take
_MOST_SLOTS = 16
_FADING = 0.9  # of earlier bookings, in the process's share


class Order(NamedTuple):
    """What a process asks the store for."""

    amount: float  # in each slot
    slots: int
    lead: float  # the time that the answer will take to arrive
    horizon: float  # the longest that the caller will wait


def book(state: GuardState, now: float, rule: Rule, order: Order) -> tuple[GuardState, tuple[list[float], float]]:
    """Returns the times of the slots or, if there are none, the wait."""
    if state[RESUME] > now + EARLY:
        return state, ([], state[RESUME] - now)
    at, latest, times = now + order.lead, now + order.horizon, list[float]()
    while len(times) < order.slots and (at <= latest or at == now + order.lead):
        after, wait = rule.take(state, at, order.amount, True)
        if not wait:
            state, latest = after, latest if times else at + _TRIPS_AHEAD * order.lead
            times.append(at)
        at += wait
    return state, (times, 0.0 if times else at - now)


@dataclass(slots=True)
class _Slot:
    """A moment that this process has booked."""

    at: float
    left: float  # of the amount
    number: float  # of its permit


class Bookings:
    """The slots that this process holds of one shared allowance, in the store's time."""

    def __init__(self, rule: Rule, holder: StateHolder) -> None:
        self._rule, self._holder = rule, holder
        self._grace = min(rule.leeway / 2, _LONGEST_GRACE)
        self._slots: deque[_Slot] = deque()
        self._used = 0.0  # since the last booking
        self._good_until = -math.inf
        self._ours = self._everyones = 0.0  # of late
        self._taken: float | None = None

    @property
    def share(self) -> float:
        """The part of the recent permits that went to this process."""
        return min(self._ours / self._everyones, 1.0) if self._everyones > 0 else 1.0

    def wait(self, cost: float, now: float) -> float | None:
        """Until a slot with room for the cost begins, or `None` if there is no such slot."""
        slots, resume = self._slots, self._holder.state[RESUME]
        while slots and (slots[0].at + self._grace < now or slots[0].left < cost or slots[0].at + EARLY < resume):
            slots.popleft()
        if not slots:
            return None
        return slots[0].at - now if slots[0].at > now + EARLY else 0.0

    def spend(self, cost: float) -> float:
        """Returns the permit's number."""
        self._slots[0].left -= cost
        self._used += cost
        return self._slots[0].number

    async def refill(self, mode: Mode, cost: float, horizon: float) -> float:
        """Returns the wait, if nothing could be booked."""
        holder, rule = self._holder, self._rule
        # Twice as much if the last lot ran out in time, and otherwise as much as was used of it.
        wanted = max(cost, 2 * self._used if holder.now() < self._good_until else self._used - cost)
        amount = max(cost, min(wanted, rule.most_at_once))
        slots = min(int(wanted / amount), _MOST_SLOTS) if amount else 1
        lead = max(holder.usual_delay - rule.slack, 0.0)
        times, wait = await holder.run(mode, book, rule, Order(amount, slots if lead else 1, lead, horizon))
        taken, ours = holder.state[TAKEN], amount * len(times)
        self._slots += (_Slot(at, amount, taken - ours + amount * place) for place, at in enumerate(times, 1))
        if times:
            self._used, self._good_until = 0.0, times[-1] + self._grace + amount * rule.interval
        if self._taken is not None and not holder.is_alone:
            self._ours = self._ours * _FADING + ours
            self._everyones = self._everyones * _FADING + max(taken - self._taken, ours)
        self._taken = None if holder.is_alone else taken
        return wait
