"""The circuit breaker's transitions.

    closed    -> open        a failure takes the window to its threshold
    open      -> half_open   the cooldown is over and a caller asks: it becomes the probe
    half_open -> half_open   the probe ended without an answer, or hung for a cooldown: the next caller probes
    half_open -> open        the current probe fails
    not closed -> closed     any probe since the trip succeeds

Each transition starts a new epoch, and an attempt's ticket is the epoch that admitted it. That is how results from
before a trip are told apart, and ignored.
"""

from dataclasses import dataclass

from .state import LONG_AGO, GuardState

CLOSED, OPEN, HALF_OPEN = range(3)
SUCCESS, FAILURE, NEITHER = range(3)
REFUSED = -1
PHASE, EPOCH = 0, 1  # their places in the state

_BUCKETS = 20.0


def _fresh(phase: int, epoch: int, tripped: int = 0, until: float = 0.0) -> GuardState:
    """After these four come the newest bucket (start, attempts, failures) and the older ones."""
    return phase, epoch, tripped, until, LONG_AGO, 0, 0, ()


INITIAL = _fresh(CLOSED, 0)


@dataclass(frozen=True, slots=True)
class Circuit:
    """A breaker's settings, and its transitions as pure steps."""

    failures: int | None
    window: float
    cooldown: float
    failure_ratio: float
    min_attempts: int

    def admit(self, state: GuardState, now: float, held: int) -> tuple[GuardState, tuple[int, float]]:
        """Returns a ticket, or REFUSED and the wait. A probe that had to queue comes again with the one it `held`."""
        phase, epoch, tripped, until = state[:4]
        if phase == CLOSED:
            return state, (epoch, 0.0)
        if phase == OPEN or held != epoch:
            if now < until - 1e-6:
                return state, (REFUSED, until - now)
            epoch += 1
        return _fresh(HALF_OPEN, epoch, tripped, now + self.cooldown), (epoch, 0.0)

    def record(self, state: GuardState, now: float, ticket: int, outcome: int) -> tuple[GuardState, float]:
        """Returns how much longer the breaker stays open."""
        phase, epoch, tripped, until, start, attempts, failures, past = state
        if phase != CLOSED:
            if outcome == SUCCESS and ticket > tripped:
                return self.reset(state, now)
            if phase == OPEN or ticket != epoch:
                return state, max(until - now, 0.0) if phase == OPEN else 0.0
            return self.trip(state, now) if outcome == FAILURE else (_fresh(HALF_OPEN, epoch + 1, tripped, now), 0.0)
        if ticket != epoch or outcome == NEITHER or (self.failures and outcome == SUCCESS):
            return state, 0.0

        # When counting failures, each gets a bucket of its own, so that it leaves the window exactly on time.
        if self.failures or (now - start) * _BUCKETS > self.window:
            past = tuple(bucket for bucket in (*past, (start, attempts, failures)) if now - bucket[0] < self.window)
            start, attempts, failures = now, 0, 0
        if outcome == SUCCESS:
            return (phase, epoch, tripped, until, start, attempts + 1, failures, past), 0.0

        recent = [(start, attempts + 1, failures + 1), *(bucket for bucket in past if now - bucket[0] < self.window)]
        tried, failed = sum(bucket[1] for bucket in recent), sum(bucket[2] for bucket in recent)
        over_ratio = tried >= self.min_attempts and failed / tried >= self.failure_ratio
        if failed >= self.failures if self.failures else over_ratio:
            return self.trip(state, now)
        return (phase, epoch, tripped, until, *recent[0], past), 0.0

    def trip(self, state: GuardState, now: float) -> tuple[GuardState, float]:
        return _fresh(OPEN, state[EPOCH] + 1, state[EPOCH] + 1, now + self.cooldown), self.cooldown

    def reset(self, state: GuardState, now: float) -> tuple[GuardState, float]:
        return _fresh(CLOSED, state[EPOCH] + 1), 0.0

    def look(self, state: GuardState, now: float) -> tuple[GuardState, int]:
        phase, _, _, until = state[:4]
        return state, HALF_OPEN if phase == OPEN and now >= until - 1e-6 else phase
