"""Pacing to a known limit.

Every pacing state starts with `due`, the time by which all permits so far are paid for, and `resume`, the end of the
shared pause.
"""

from typing import NamedTuple

from ..state import LONG_AGO, GuardState

# Permits are spaced as if the period were 2.5% longer. Up to 0.5% of that goes to catching up after late wake-ups.
# The rest is for requests that reach the server closer together than they left.
HEADROOM = 1.025
_GUARANTEED = 1.02
_SLACK, MAX_SLACK = 0.005, 0.005
EARLY = 1e-6  # rounding in epoch-sized times


class Throttle(NamedTuple):
    """What a limiter is told when the server throttles a request."""

    age: float  # of the request
    hint: float | None
    wait: float  # the throttled caller's own
    last_chance: bool  # whether that caller has just one try left


class Pace:
    """Spaces permits evenly, as pure steps on a state."""

    initial: GuardState = (LONG_AGO, LONG_AGO, 0, ())  # then what is left of this batch, and the log

    def __init__(self, limit: int, per: float, burst: int, weighted: bool) -> None:
        self.limit = limit
        self.burst = float(burst)
        self.memory = per * _GUARANTEED
        self.leeway = self.memory - per  # how late a request may be without breaking the limit
        self.interval = per * HEADROOM / limit
        self.slack = min(per * _SLACK, MAX_SLACK)
        # Spacing alone keeps the limit only for single permits. Batches and weights need a log of the last period.
        self.logged = weighted or burst > 1
        # At high rates one trip to a store may fetch the permits of the next moment too.
        self.most_at_once = 1 if self.logged else max(1, int(self.slack / self.interval))

    def take(self, state: GuardState, now: float, cost: float, spend: bool) -> tuple[GuardState, float]:
        """Returns 0 if the permit is to be had now, and otherwise the wait."""
        due, resume, left, log = state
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
            log = [entry for entry in log if entry[1] + self.memory > soon]
            excess = sum(entry[2] for entry in log) + cost - self.limit
            for _, last, amount in log if excess > 1e-9 else ():
                if (excess := excess - amount) <= 1e-9:
                    return state, last + self.memory - now
            # Entries (first, last, amount) merge if close or slight, which bounds the log and errs on the safe side.
            first, last, amount = log[-1] if log else (LONG_AGO, now, 0)
            age = (now - first) / self.memory
            if age < 1 / 200 or (age < 1 / 8 and amount + cost <= self.limit / 200):
                log[-1] = first, max(last, now), amount + cost
            else:
                log.append((now, now, cost))
        if not spend:
            return state, 0.0
        return (due + cost * self.interval, resume, left - cost if left > cost else 0.0, log), 0.0

    def throttled(self, state: GuardState, now: float, throttle: Throttle) -> tuple[GuardState, None]:
        """Without a hint, everyone waits out the throttled caller's backoff."""
        due, resume, _, log = state
        resume = max(resume, now + (throttle.hint or throttle.wait))
        return (max(due, resume), resume, 0, log), None

    def least_wait(self, state: GuardState, now: float, ahead: float) -> float:
        """How long a caller must wait at least, behind this much queued cost. It may share the last one's batch."""
        due, resume, _, _ = state
        sharing = self.burst if self.burst > 1 or ahead % 1 else 0
        return float(max(max(due - now, 0) + (ahead - sharing) * self.interval, resume - now, 0))
