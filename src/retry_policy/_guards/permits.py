"""One call's dealings with its policy's guards."""

from time import monotonic
from typing import NamedTuple

from .._ambient import ambient
from .._classify.verdict import Verdict
from .._clock import REAL, Clock
from .._errors import CircuitOpenError, LimitError
from .._events import Call
from .._waiting import Mode
from . import circuit, lane
from .adaptive import Adaptive
from .breaker import CircuitBreaker
from .budget import RetryBudget
from .concurrency import ConcurrencyLimit
from .limiter import RateLimiter
from .line import Line
from .pace import Throttle

_PREPAID = 0.005  # seconds for which a permit is still good after it was taken


class Guards(NamedTuple):
    limiters: tuple[RateLimiter, ...]
    concurrency: ConcurrencyLimit | None
    breaker: CircuitBreaker | None
    budget: RetryBudget | None
    clock: Clock | None  # the policy's own

    @property
    def shared(self) -> bool:
        return any(guard and guard._shared for guard in (*self.limiters, self.breaker))


class Permits:
    __slots__ = ("clock", "gate", "gated", "guards", "paid_until", "slot", "ticket", "urgent", "wants")

    def __init__(
        self, guards: Guards, gate: "Gate | None", call: Call, clock: Clock, ticket: int | None = None
    ) -> None:
        """A `ticket` means that the first attempt has passed the `Gate` already."""
        self.guards = guards
        self.gate = gate if clock is REAL else None
        self.urgent = False
        self.gated = False  # whether this attempt passed the gate
        self.clock = clock
        self.wants = [limiter._want(call) for limiter in guards.limiters]
        self.ticket = circuit.REFUSED if ticket is None else ticket
        self.slot: Line | None = None
        self.paid_until: float | None = None
        if guards.budget and ticket is None:
            guards.budget._cells.get(clock).local(guards.budget._earn)
        if guards.breaker:
            guards.breaker._clock = guards.clock

    async def acquire(self, mode: Mode, deadline: float, patience: float) -> None:
        """Get all that the next attempt needs, or raise the refusal. Then `finish` or `give_back` must follow."""
        ticket = self.gate.enter(monotonic(), False) if self.gate and self.paid_until is None else None
        self.gated = ticket is not None
        if ticket is not None:
            self.ticket = ticket
            return
        _, concurrency, breaker, _, _ = self.guards
        clock, waited = self.clock, False
        if breaker:
            self.ticket = await breaker._admit(mode, clock, circuit.REFUSED)
        if concurrency:
            self.slot, waited = await concurrency._enter(mode, clock, deadline)
        if self.wants and (self.paid_until is None or clock.monotonic() > self.paid_until):
            waited |= await lane.acquire(
                self.wants, lane.Terms(mode, clock, deadline, patience, self.urgent, self._unless_open)
            )
        self.paid_until = None
        if waited and clock.monotonic() > deadline:
            raise LimitError("the wait for a permit used up max_time")
        if waited and breaker:  # it may have opened meanwhile
            self.ticket = await breaker._admit(mode, clock, self.ticket)

    def _unless_open(self) -> None:
        if breaker := self.guards.breaker:
            cell = breaker._cells.get(self.clock)
            if wait := breaker._rule.record(cell.state, cell.now(), circuit.REFUSED, circuit.NEITHER)[1]:
                raise breaker._refusal(wait)

    async def finish(
        self, mode: Mode, verdict: Verdict | None, started: float, wait: float, last_chance: bool
    ) -> CircuitOpenError | None:
        """Report an attempt. Returns the breaker's refusal if it stays open past the `wait` for the next one."""
        if verdict is None and self.gated and self.gate:
            self.gate.succeeded(self.ticket, started)
            return None
        # Just after a hinted pause is the safest moment, and a line as long as the limit would put it last every time.
        self.urgent = bool(last_chance and verdict and verdict.throttled and verdict.hint)
        try:
            # The pause comes before the slot is freed, or the next caller would walk into the same throttle.
            outcome, age = _outcome(verdict), self.clock.monotonic() - started
            for limiter, tenant, _ in self.wants:
                if verdict and verdict.throttled and not ambient.no_retries:
                    await limiter._throttled(mode, self.clock, tenant, Throttle(age, verdict.hint, wait, last_chance))
                elif outcome == circuit.SUCCESS and isinstance(limiter._rule, Adaptive):
                    await limiter._lane(self.clock, tenant).cell.run(mode, limiter._rule.accepted, age)
            if breaker := self.guards.breaker:
                open_for = await breaker._record(mode, self.clock, self.ticket, outcome)
                self.ticket = circuit.REFUSED
                if open_for > wait + 1e-6:
                    return breaker._refusal(open_for)
            return None
        finally:
            self.give_back(mode)

    def may_retry(self) -> bool:
        budget = self.guards.budget
        return budget is None or budget._cells.get(self.clock).local(budget._spend)

    def give_back(self, mode: Mode) -> None:
        """Free the slot and the probe, without waiting."""
        slot, ticket, self.slot, self.ticket = self.slot, self.ticket, None, circuit.REFUSED
        if slot:
            slot.leave()
        if self.guards.breaker and ticket != circuit.REFUSED:
            self.guards.breaker._give_back(mode, self.clock, ticket)

    def postpone(self, mode: Mode) -> None:
        """The attempt has yet to start. If it starts at once, it need not pay the limiter twice."""
        self.give_back(mode)
        self.paid_until = self.clock.monotonic() + _PREPAID


def _outcome(verdict: Verdict | None) -> int:
    """What an attempt says of the service's health. A final status is a healthy answer; a bug says nothing."""
    if verdict is None:
        return circuit.SUCCESS
    if verdict.throttled:
        return circuit.NEITHER
    if verdict.retry and not verdict.polling:
        return circuit.NEITHER if verdict.refusal else circuit.FAILURE
    return circuit.SUCCESS if verdict.polling or 0 < (verdict.status or 0) < 500 else circuit.NEITHER


class Gate:
    """The same steps for the commonest case, with nothing built per call: in memory, on the real clock, no wait."""

    __slots__ = ("breaker", "budget", "limiter")

    def __init__(self, guards: Guards) -> None:
        self.limiter = guards.limiters[0] if guards.limiters else None
        self.breaker = guards.breaker
        self.budget = guards.budget

    @staticmethod
    def fits(guards: Guards) -> bool:
        simple = all(not (each._cost or each._by or isinstance(each._rule, Adaptive)) for each in guards.limiters)
        return simple and len(guards.limiters) <= 1 and not guards.concurrency and not guards.shared

    def enter(self, now: float, first: bool = True) -> int | None:
        """The breaker's ticket, or `None` if the call has to go the long way."""
        ticket = 0
        if (breaker := self.breaker) is not None:
            breaker._clock = None
            state = breaker._cells.real.state
            if state[0] != circuit.CLOSED:
                return None
            ticket = state[1]
        if (limiter := self.limiter) is not None:
            common = limiter._lanes.real.common
            if not common.line.free:
                return None
            cell = common.cell
            with cell.lock:
                cell.state, wait = common.rule.take(cell.state, now, 1.0, True)
            if wait:
                return None
        if (budget := self.budget) is not None and first:
            cell = budget._cells.real
            with cell.lock:
                cell.state, _ = budget._earn(cell.state, now)
        return ticket

    def succeeded(self, ticket: int, now: float) -> None:
        if (breaker := self.breaker) is not None:
            cell = breaker._cells.real
            with cell.lock:
                cell.state = breaker._rule.record(cell.state, now, ticket, circuit.SUCCESS)[0]
