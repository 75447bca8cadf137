"""Pacing to a known limit.

due, resume, taken   see `rule.py`
left                 of this batch, with `burst`
log                  (first, last, amount) for the permits of the last period, if spacing alone is not enough
slow                 how much longer than stated the period is taken to be, after throttles
share                of their estimates that calls turn out to use, with `used`
credit               refunds that came too late to bring `due` forward
"""

from typing import Any

from ..state import LONG_AGO, GuardState
from .rule import EARLY, MAX_SLACK, Reply, Rule, Throttle

# Permits are spaced as if the period were 2.5% longer. Up to 0.5% of that goes to catching up after late wake-ups.
# The rest is for requests that reach the server closer together than they left.
HEADROOM = 1.025
_GUARANTEED = 1.02
_SLACK = 0.005
# A throttle under the stated limit shows that the network needs more headroom, or that somebody else is sending too.
SLOWER, SLOWEST = 0.03, 1.25
RECOVERY = 1e-5  # for each permit. It takes 3,000 to undo a throttle, so that throttles stay rare
_SLIGHT, _LONGEST_ENTRY = 1 / 200, 1 / 8  # parts of the period or the limit, for merging entries in the log
_LEARNING = 0.2  # the weight of the latest call in `share`


class Pace(Rule):
    """Spaces permits evenly."""

    initial: GuardState = (LONG_AGO, LONG_AGO, 0.0, 0.0, (), 1.0, 1.0, 0.0)

    def __init__(self, limit: int, per: float, burst: int, weighted: bool) -> None:
        self.limit = limit
        self.burst = float(burst)
        self.memory = per * _GUARANTEED
        self.leeway = self.memory - per
        self.interval = per * HEADROOM / limit
        self.slack = min(per * _SLACK, MAX_SLACK)
        self.logged = weighted or burst > 1
        self.most_at_once = self.slack / self.interval

    def restored(self, stored: GuardState) -> GuardState:
        return (*stored[:2], 0.0, *stored[2:], *self.initial[5:]) if len(stored) == 4 else stored

    def take(self, state: GuardState, now: float, cost: float, spend: bool) -> tuple[GuardState, float]:
        due, resume, taken, left, log, slow, share, credit = state
        soon = now + EARLY
        if resume > soon:
            return state, resume - now
        if due <= soon:
            left = self.burst
            if now - due > self.slack:
                due = now
        elif cost > left:
            return state, due - now
        if self.logged:
            log, wait = self._add_to_log(log, now, cost, self.memory * slow)
            if wait:
                return state, wait
        if not spend:
            return state, 0.0
        # The log holds the whole estimate until it is settled. The spacing goes by what calls tend to use.
        charge = cost * share
        if credit:
            rebate = min(credit, charge / 2)
            charge, credit = charge - rebate, credit - rebate
        due += charge * self.interval * slow
        if slow > 1:
            slow = max(slow - RECOVERY, 1.0)
        return (due, resume, taken + cost, left - cost if left > cost else 0.0, log, slow, share, credit), 0.0

    def _add_to_log(self, old: Any, now: float, cost: float, memory: float) -> tuple[Any, float]:
        """Returns the wait instead, if there is no room."""
        log, excess, expired = [], cost - self.limit, now + EARLY - memory
        for entry in old:
            if entry[1] > expired:
                log.append(entry)
                excess += entry[2]
        for _, last, amount in log if excess > 1e-9 else ():
            if (excess := excess - amount) <= 1e-9:
                return old, last + memory - now
        # Entries merge if they are close or slight, which bounds the log and errs on the safe side.
        first, last, amount = log[-1] if log else (LONG_AGO, now, 0)
        age = (now - first) / memory
        if age < _SLIGHT or (age < _LONGEST_ENTRY and amount + cost <= self.limit * _SLIGHT):
            log[-1] = first, max(last, now), amount + cost
        else:
            log.append((now, now, cost))
        return log, 0.0

    def settle(self, state: GuardState, now: float, age: float, cost: float, used: float) -> tuple[GuardState, None]:
        """A call that was charged `cost` this long ago has turned out to use `used`."""
        due, resume, taken, left, log, slow, share, credit = state
        log, used = list(log), min(used, self.limit)  # one wild figure must not shut the limiter for years
        if used > cost:
            log.append((now, now, used - cost))
        elif earlier := [place for place, entry in enumerate(log) if entry[0] <= now - age + EARLY]:
            first, last, amount = log[earlier[-1]]
            log[earlier[-1]] = first, last, max(amount - cost + used, 0.0)
        owed, interval = used - cost * share - credit, self.interval * slow
        refunded = min(-owed, max(due - max(now, resume), 0.0) / interval)
        due = max(due, now) + owed * interval if owed > 0 else due - refunded * interval
        credit = min(max(-owed - refunded, 0.0), cost)
        share += _LEARNING * (min(used / cost, 1.0) - share) if cost else 0.0
        return (due, resume, taken, left, log, slow, share, credit), None

    def throttled(self, state: GuardState, now: float, reply: Reply, throttle: Throttle) -> tuple[GuardState, None]:
        """Without a hint, everyone waits out the throttled caller's backoff."""
        due, resume, taken, _, log, slow, share, _ = state
        if now - reply.age + EARLY >= resume:  # those that were under way at the last throttle tell nothing new
            slow = min(slow + SLOWER, SLOWEST)
        resume = max(resume, now + (throttle.hint or throttle.wait))
        return (max(due, resume), resume, taken, 0.0, log, slow, share, 0.0), None

    def least_wait(self, state: GuardState, now: float, ahead: float) -> float:
        """The caller may share the last one's batch."""
        due, resume = state[:2]
        sharing = self.burst if self.burst > 1 or ahead % 1 else 0
        return float(max(max(due - now, 0) + (ahead - sharing) * self.interval, resume - now, 0))

    def reset(self, state: GuardState, now: float) -> tuple[GuardState, None]:
        due, resume, taken, left, log, _, share, credit = state
        return (min(due, now) if due <= resume else due, LONG_AGO, taken, left, log, 1.0, share, credit), None


class SettlingPace(Pace):
    """With `used`, estimates say too little of the wait to refuse a caller by them."""

    may_come_sooner = True

    def least_wait(self, state: GuardState, now: float, ahead: float) -> float:
        return float(max(state[1] - now, 0))
