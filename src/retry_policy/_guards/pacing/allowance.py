"""Waiting for permits.

Callers queue for a turn, and only the one whose turn it is asks for the permit and sleeps. Nothing is reserved ahead,
so a cancelled waiter wastes nothing, and a pause reaches those who already wait.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..._errors import LimitError
from ..._runtime import loops
from ..._runtime.clock import Clock
from ..._runtime.waiting import Mode
from ..base import Terms
from ..state import StateHolder
from ..waiting_line import WaitingLine
from .adaptive import Adaptive
from .even import Pace

_TOO_LATE = "the rate limiter has no permit within max_time"


def _paused(pause: float) -> LimitError:
    error = LimitError(f"the rate limiter is paused for {pause:.6g} s, longer than max_retry_after", pause)
    error._reason = "max_retry_after"
    return error


class Want(NamedTuple):
    """What a call needs from one limiter. The allowance is looked up when it is needed, as idle ones are dropped."""

    allowance: Callable[[], "Allowance"]
    cost: float


class Allowance:
    """The permits of one limiter, or of one of its tenants, and the callers who wait for them."""

    __slots__ = ("announced", "asleep", "fetch", "holder", "line", "rule", "spare", "spare_until", "used")

    def __init__(self, rule: Pace | Adaptive, holder: StateHolder) -> None:
        self.rule = rule
        self.holder = holder
        self.line = WaitingLine(1)
        self.used = -math.inf  # when a call last asked for it
        self.announced = -math.inf  # the end of the pause that the waiters have been told of
        self.spare, self.spare_until = 0, -math.inf  # permits fetched from the store ahead of need
        self.fetch = 1  # how many were fetched last time
        self.asleep = 0.0  # the cost of the caller who has the turn, while it sleeps

    def idle(self, now: float) -> bool:
        due, *_ = self.holder.state
        busy_until = max(self.used, due - self.holder.offset)
        return bool(self.line.free) and now - busy_until > self.rule.memory

    @property
    def resume(self) -> float:
        """When the shared pause ends."""
        return float(self.holder.state[1])

    def paused_for(self) -> float:
        return max(self.resume - self.holder.now(), 0.0)

    async def take(self, mode: Mode, cost: float, spend: bool) -> float:
        holder, rule = self.holder, self.rule
        if holder.shared is None:
            return holder.local(rule.take, cost, spend)
        if rule.most_at_once == 1 or not spend:
            return await holder.run(mode, rule.take, cost, spend)
        now = holder.clock.monotonic()
        if self.spare and now < self.spare_until and not self.paused_for():
            self.spare -= 1
            return 0.0
        # Fetch as many as were wanted last time, and twice that if they ran out in time.
        wanted = 2 * self.fetch if now < self.spare_until else max(self.fetch - self.spare - 1, 1)
        self.fetch, self.spare = min(wanted, rule.most_at_once), 0
        if not (wait := await holder.run(mode, rule.take, self.fetch, True)):
            self.spare, self.spare_until = self.fetch - 1, now + rule.slack
        return wait

    def check(self, wait: float, deadline: float, patience: float) -> None:
        """Refuse a wait that can't end well. A new pause also turns away the waiters who can't sit it out."""
        pause, now = self.paused_for(), self.holder.clock.monotonic()
        if pause and self.announced != self.resume:
            self.announced = self.resume
            self.line.turn_away(lambda waiter: pause > min(waiter.patience, waiter.deadline - now) + 1e-6)
        if pause > patience + 1e-6:
            raise _paused(pause)
        if now + wait > deadline:
            raise LimitError(_TOO_LATE, wait)

    async def queue(self, cost: float, terms: Terms, urgent: bool) -> None:
        mode, deadline, patience, _ = terms
        clock = self.holder.clock
        least = self.rule.least_wait(self.holder.state, self.holder.now(), self.line.load + self.asleep)
        self.check(least, deadline, patience)
        if not await self.line.enter(mode, clock, deadline, patience, cost, urgent and isinstance(self.rule, Adaptive)):
            self.check(0, math.inf, patience)
            raise LimitError(_TOO_LATE, self.paused_for() or None)


async def acquire(wants: list[Want], terms: Terms, clock: Clock, urgent: bool) -> bool:
    """Take a permit from each limiter, all at the same moment. Returns whether there was a wait.

    An `urgent` caller goes to the front of an adaptive limiter's line.
    """
    mode = terms.mode
    allowances: list[tuple[Allowance, float]] = []
    turns: list[Allowance] = []
    waited = False
    try:
        for find, cost in wants:
            allowance = find()
            allowances.append((allowance, cost))
            if allowance.line.try_enter():
                turns.append(allowance)
            elif mode.is_async or not loops.current():  # a blocked loop could never pass the turn on
                await allowance.queue(cost, terms, urgent)
                turns.append(allowance)
                waited = True
                terms.check()
            # Each turn is kept while waiting for the next limiter, so what is ready stays ready.
            while wait := await _take_all(allowances, len(allowances) == len(wants), terms):
                allowance.asleep, waited = cost, True
                try:
                    await mode.sleep(clock, wait)
                finally:
                    allowance.asleep = 0.0
                terms.check()
        return waited
    finally:
        for allowance in turns:
            allowance.line.leave()


async def _take_all(allowances: list[tuple[Allowance, float]], spend: bool, terms: Terms) -> float:
    for spending in (False, True) if spend and len(allowances) > 1 else (spend,):
        for allowance, cost in allowances:
            if wait := await allowance.take(terms.mode, cost, spending):
                allowance.check(wait, terms.deadline, terms.patience)
                return wait
    return 0.0
