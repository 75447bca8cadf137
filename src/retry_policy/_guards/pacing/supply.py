"""Waiting for permits.

Callers queue for a turn, and only the one whose turn it is asks for the permit and sleeps. Nothing is reserved for a
caller, so one that is cancelled wastes nothing, and a pause reaches those who already wait.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..._errors import LimitError
from ..._runtime import loops
from ..._runtime.waiting import Signal, nap
from ..base import Terms
from ..state import StateHolder
from ..waiting_line import Place, WaitingLine
from .booking import Bookings
from .rule import DUE, RESUME, TAKEN, Rule

_TOO_LATE = "the rate limiter has no permit within max_time"
_NEWS = 5.0  # seconds after which a sleeper asks the store again, as another process may have ended a pause
_STALE_NEWS = 0.5  # a slot that was booked longer ago than this may have been overtaken by a pause
_SLOWEST_PACE = 80.0  # an adaptive limiter that waits longer is waiting for an allowance to reset
_ROUNDS = 3


def _paused(pause: float) -> LimitError:
    error = LimitError(f"the rate limiter is paused for {pause:.6g} s, longer than max_retry_after", pause)
    error._reason = "max_retry_after"
    return error


class Want(NamedTuple):
    """What a call needs from one limiter. The supply is looked up when it is needed, as idle ones are dropped."""

    supply: Callable[[], "Supply"]
    cost: float


class Supply:
    """The permits of one limiter, or of one of its tenants, and the callers who wait for them."""

    __slots__ = ("announced", "asleep", "bookings", "holder", "line", "not_before", "number", "rule", "sleeper")

    def __init__(self, rule: Rule, holder: StateHolder) -> None:
        self.rule = rule
        self.holder = holder
        self.line = WaitingLine(1, only_for_order=True)
        self.bookings = None if holder.shared is None else Bookings(rule, holder)
        self.announced = -math.inf  # the end of the pause that the waiters have been told of
        self.not_before = -math.inf  # keeps a process to its share while the store is down
        self.number = 0.0  # of the latest permit
        self.asleep = 0.0  # the cost of the caller who has the turn, while it sleeps
        self.sleeper: Signal | None = None

    def is_idle(self) -> bool:
        holder = self.holder
        busy_until = max(holder.used + holder.offset, holder.state[DUE], holder.state[RESUME])
        return bool(self.line.is_empty and holder.now() - busy_until > self.rule.memory)

    def paused_for(self) -> float:
        return float(max(self.holder.state[RESUME] - self.holder.now(), 0.0))

    def wake(self) -> None:
        """The permit may be nearer than the sleeper was told."""
        if (sleeper := self.sleeper) is not None:
            sleeper.set()

    def check(self, wait: float, deadline: float, patience: float) -> None:
        """Refuse a wait that can't end well. A new pause also turns away the waiters who can't sit it out."""
        pause, now = self.paused_for(), self.holder.clock.monotonic()
        if pause and self.announced != self.holder.state[RESUME]:
            self.announced = self.holder.state[RESUME]
            self.line.turn_away(lambda waiter: pause > min(waiter.patience, waiter.deadline - now) + 1e-6)
        if pause > patience + 1e-6:
            raise _paused(pause)
        if now + wait > deadline:
            raise LimitError(_TOO_LATE, wait)

    async def queue(self, place: Place, cost: float, terms: Terms, urgent: bool) -> None:
        mode, deadline, patience, _ = terms
        least = self.rule.least_wait(self.holder.state, self.holder.now(), self.line.load + self.asleep)
        self.check(least, deadline, patience)
        if not await self.line.enter(place, mode, self.holder.clock, deadline, patience, cost, urgent):
            self.check(0, math.inf, patience)
            raise LimitError(_TOO_LATE, self.paused_for() or None)

    async def peek(self, cost: float, terms: Terms) -> float:
        """The wait for a permit."""
        if self.bookings is not None and (wait := self.bookings.wait(cost, self.holder.now())) is not None:
            return wait
        return await self.holder.run(terms.mode, self.rule.take, cost, False)

    async def pay(self, cost: float, terms: Terms) -> float:
        """Wait for a permit, and take it. Returns for how long there was none."""
        waited = 0.0
        while wait := self._take_here(cost) if self.bookings is None else await self._take_shared(cost, terms):
            waited += await self.sleep(wait, cost, terms)
        return waited

    def _take_here(self, cost: float) -> float:
        wait = self.holder.local(self.rule.take, cost, True)
        self.number = self.holder.state[TAKEN]
        return wait

    async def _take_shared(self, cost: float, terms: Terms) -> float:
        holder, bookings = self.holder, self.bookings
        assert bookings is not None
        while not holder.is_alone:
            if (wait := bookings.wait(cost, holder.now())) is None:
                # On a clock of the policy's own, nothing says how long a trip takes, so only the present is booked.
                horizon = terms.deadline - holder.clock.monotonic() if holder.is_on_real_time else 0.0
                if wait := await bookings.refill(terms.mode, cost, horizon):
                    return wait
                if holder.is_alone and bookings.wait(cost, holder.now()) == 0:
                    break
            elif wait:
                return wait
            else:
                self.number = bookings.spend(cost)
                return 0.0
        return self._take_alone(cost, bookings)

    def _take_alone(self, cost: float, bookings: Bookings) -> float:
        now = self.holder.now()
        if (wait := bookings.wait(cost, now)) == 0:
            self.number = bookings.spend(cost)
        elif wait := wait or max(self.not_before - now - 1e-6, 0.0) or self._take_here(cost):
            return wait
        self.not_before = now + max(self.holder.state[DUE] - now, 0.0) / max(bookings.share, 0.01)
        return 0.0

    async def sleep(self, wait: float, cost: float, terms: Terms) -> float:
        """Returns how long it took."""
        holder = self.holder
        pause, may_come_sooner = self.paused_for(), self.rule.may_come_sooner
        self.check(wait, terms.deadline, terms.patience)
        if not self.rule.is_stated and wait > max(terms.patience, _SLOWEST_PACE):
            raise _paused(wait)
        asks_again = self.bookings is not None and holder.is_on_real_time and wait > _STALE_NEWS
        began = holder.clock.monotonic()
        self.asleep, self.sleeper = cost, terms.mode.signal()
        wait = min(wait - _STALE_NEWS / 2, _NEWS) if asks_again else wait
        try:
            if pause or may_come_sooner:
                await nap(self.sleeper, holder.clock, wait)
            else:
                await terms.mode.sleep(holder.clock, wait)
        finally:
            self.asleep, self.sleeper = 0.0, None
        terms.check()
        if asks_again:
            await holder.run(terms.mode, _look)
        return max(holder.clock.monotonic() - began, 1e-9)


def _look(state: tuple[object, ...], now: float) -> tuple[tuple[object, ...], None]:
    return state, None


async def acquire(wants: list[Want], terms: Terms, urgent: bool) -> tuple[bool, list[float]]:
    """Take a permit from each limiter, at about the same moment. Returns whether there was a wait, and their numbers.

    An `urgent` caller goes to the front of the line.
    """
    needs: list[tuple[Supply, float]] = []
    place, waited = Place(), False
    try:
        for find, cost in wants:
            # Each turn is kept while waiting for the next limiter, so what is ready stays ready.
            for previous, its_cost in needs[-1:]:
                if wait := await previous.peek(its_cost, terms):
                    waited = True
                    await previous.sleep(wait, its_cost, terms)
            needs.append((supply := find(), cost))
            # A blocked loop could never pass the turn on, so a sync call inside one does without.
            if not supply.line.try_enter(place) and (terms.mode.is_async or not loops.current()):
                await supply.queue(place, cost, terms, urgent)
                waited = True
                terms.check()
        waited |= await _pay_all(needs, terms)
        return waited, [supply.number for supply, _ in needs]
    finally:
        for supply, _ in needs:
            supply.line.leave(place)


async def _pay_all(needs: list[tuple[Supply, float]], terms: Terms) -> bool:
    """The one with the longest wait goes first. The others are then ready, unless a pause or a rival has come."""
    if len(needs) == 1:
        ((supply, cost),) = needs
        return bool(await supply.pay(cost, terms))
    waited, leeway = False, min(supply.rule.leeway for supply, _ in needs)
    for _ in range(_ROUNDS):
        waits = [await supply.peek(cost, terms) for supply, cost in needs]
        ordered = [need for _, need in sorted(zip(waits, needs, strict=True), key=lambda pair: -pair[0])]
        first, *others = [await supply.pay(cost, terms) for supply, cost in ordered]
        waited |= bool(first or any(others))
        if sum(others) <= leeway:
            break
    return waited
