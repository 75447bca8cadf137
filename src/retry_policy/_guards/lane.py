"""Waiting for permits.

Callers queue for a turn, and only the one whose turn it is asks for the permit and sleeps. Nothing is reserved ahead,
so a cancelled waiter wastes nothing, and a pause reaches those who already wait.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import _loops
from .._clock import Clock
from .._errors import LimitError
from .._waiting import Mode
from .adaptive import Adaptive
from .cell import Cell
from .line import Line
from .pace import Pace

_TOO_LATE = "the rate limiter has no permit within max_time"


def _paused(pause: float) -> LimitError:
    error = LimitError(f"the rate limiter is paused for {pause:.6g} s, longer than max_retry_after", pause)
    error._reason = "max_retry_after"
    return error


class Terms(NamedTuple):
    """How one caller is prepared to wait."""

    mode: Mode
    clock: Clock
    deadline: float
    patience: float  # the longest pause that it sits out
    urgent: bool  # it goes to the front of an adaptive limiter's line
    worthwhile: Callable[[], None]  # raises if there is no longer any point in waiting


class Lane:
    """One allowance."""

    __slots__ = ("announced", "asleep", "cell", "fetch", "line", "rule", "spare", "spare_until", "used")

    def __init__(self, rule: Pace | Adaptive, cell: Cell) -> None:
        self.rule = rule
        self.cell = cell
        self.line = Line(1)
        self.used = self.announced = self.spare_until = -math.inf
        self.spare, self.fetch = 0, 1
        self.asleep = 0.0  # the cost of the caller who has the turn, while it sleeps

    def idle(self, now: float) -> bool:
        busy_until = max(self.used, self.cell.state[0] - self.cell.offset)
        return bool(self.line.free) and now - busy_until > self.rule.memory

    def paused_for(self) -> float:
        return float(max(self.cell.state[1] - self.cell.now(), 0.0))

    async def take(self, mode: Mode, cost: float, spend: bool) -> float:
        cell, rule = self.cell, self.rule
        if cell.shared is None:
            return cell.local(rule.take, cost, spend)
        if rule.most_at_once == 1 or not spend:
            return await cell.run(mode, rule.take, cost, spend)
        now = cell.clock.monotonic()
        if self.spare and now < self.spare_until and not self.paused_for():
            self.spare -= 1
            return 0.0
        # Fetch as many as were wanted last time, and twice that if they ran out in time.
        wanted = 2 * self.fetch if now < self.spare_until else max(self.fetch - self.spare - 1, 1)
        self.fetch, self.spare = min(wanted, rule.most_at_once), 0
        if not (wait := await cell.run(mode, rule.take, self.fetch, True)):
            self.spare, self.spare_until = self.fetch - 1, now + rule.slack
        return wait

    def check(self, wait: float, deadline: float, patience: float) -> None:
        """Refuse a wait that can't end well. A new pause also turns away the waiters who can't sit it out."""
        pause, now = self.paused_for(), self.cell.clock.monotonic()
        if pause and self.announced != self.cell.state[1]:
            self.announced = self.cell.state[1]
            self.line.turn_away(lambda waiter: pause > min(waiter.patience, waiter.deadline - now) + 1e-6)
        if pause > patience + 1e-6:
            raise _paused(pause)
        if now + wait > deadline:
            raise LimitError(_TOO_LATE, wait)

    async def queue(self, cost: float, terms: Terms) -> None:
        mode, clock, deadline, patience, urgent, _ = terms
        least = self.rule.least_wait(self.cell.state, self.cell.now(), self.line.load + self.asleep)
        self.check(least, deadline, patience)
        if not await self.line.enter(mode, clock, deadline, patience, cost, urgent and isinstance(self.rule, Adaptive)):
            self.check(0, math.inf, patience)
            raise LimitError(_TOO_LATE, self.paused_for() or None)


async def acquire(wants: list[tuple[Any, Any, float]], terms: Terms) -> bool:
    """Take a permit from each (limiter, tenant, cost), all at the same moment. Returns whether there was a wait."""
    mode, clock, _, _, _, worthwhile = terms
    lanes: list[tuple[Lane, float]] = []
    turns: list[Lane] = []
    waited = False
    try:
        for limiter, tenant, cost in wants:
            lane = limiter._lane(clock, tenant)
            lanes.append((lane, cost))
            if lane.line.try_enter():
                turns.append(lane)
            elif mode.is_async or not _loops.current():  # a blocked loop could never pass the turn on
                await lane.queue(cost, terms)
                turns.append(lane)
                waited = True
                worthwhile()
            # Each turn is kept while waiting for the next limiter, so what is ready stays ready.
            while wait := await _take_all(lanes, len(lanes) == len(wants), terms):
                lane.asleep, waited = cost, True
                try:
                    await mode.sleep(clock, wait)
                finally:
                    lane.asleep = 0.0
                worthwhile()
        return waited
    finally:
        for lane in turns:
            lane.line.leave()


async def _take_all(lanes: list[tuple[Lane, float]], spend: bool, terms: Terms) -> float:
    for spending in (False, True) if spend and len(lanes) > 1 else (spend,):
        for lane, cost in lanes:
            if wait := await lane.take(terms.mode, cost, spending):
                lane.check(wait, terms.deadline, terms.patience)
                return wait
    return 0.0
