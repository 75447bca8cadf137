"""The circuit breaker. Its transitions are in `circuit.py`."""

import logging
from collections.abc import Callable, Hashable
from datetime import timedelta
from typing import Any

from .. import _validate
from .._classify.verdict import Verdict
from .._errors import CircuitOpenError
from .._events import BreakerChange, BreakerState, Call
from .._runtime.ambient import ambient
from .._runtime.clock import Clock
from .._runtime.logs import log_callback_error, logger
from .._runtime.waiting import AWAITING, Mode
from .._storage.store import Store
from . import circuit
from .base import Guard, Permit, Report, Shortcut, Terms, Veto
from .state import GuardState, PerClock, StateHolder, T, Tenants, Transition, identity, tenant_of

_STATES: tuple[BreakerState, ...] = ("closed", "open", "half_open")


def _watched(state: GuardState, now: float, step: Transition[T], *args: Any) -> tuple[GuardState, tuple[T, int, int]]:
    """Take a step, and also return the phase before and after it."""
    after, result = step(state, now, *args)
    return after, (result, state[circuit.PHASE], after[circuit.PHASE])


class CircuitBreaker:
    """Stop calling a service that keeps failing, and send one probe after each cooldown until it is back.

    Args:
        failures: Open on this many failures in the window. By default, open on `failure_ratio` instead.
        window: How far back to look.
        cooldown: How long to stay open, and how long a probe may hang before another goes.
        failure_ratio: The share of the window's attempts that must have failed.
        min_attempts: How many attempts the window needs before the ratio counts.
        by: Names the call's host or tenant. Each gets a state of its own.
        name: For logs and listeners, and to find shared state.
        store: Share the breaker with other processes.
    """

    def __init__(
        self,
        failures: int | None = None,
        window: float | timedelta = 60,
        cooldown: float | timedelta = 30,
        *,
        failure_ratio: float = 0.5,
        min_attempts: int = 10,
        by: Callable[[Call], Hashable] | None = None,
        name: str | None = None,
        store: Store | None = None,
    ) -> None:
        self._rule = rule = circuit.Circuit(
            None if failures is None else _validate.count("failures", failures, high=10_000),
            _validate.period("window", window),
            _validate.period("cooldown", cooldown),
            _validate.number("failure_ratio", failure_ratio, 0.0001, 1),
            _validate.count("min_attempts", min_attempts),
        )
        self.name, shared = identity("breaker", name, store, rule.window + rule.cooldown)
        self._shared = shared
        self._by = None if by is None else _validate.plain_function("by", by)

        def is_idle(holder: StateHolder) -> bool:
            return holder.clock.monotonic() - holder.used > rule.window + rule.cooldown

        self._holders = PerClock(
            lambda clock: Tenants(lambda key: StateHolder(circuit.INITIAL, clock, shared, key), is_idle)
        )
        self._clock: Clock | None = None  # the `clock` option of the policy that used it last

    @property
    def state(self) -> BreakerState:
        """`"closed"`, `"open"` or `"half_open"`. With a store, reading it blocks, as do `trip` and `reset`.

        With `by`, these three cover the tenants that this process has called of late, and the state is the worst one.
        """
        phases = self._by_hand(self._rule.look)
        return _STATES[circuit.OPEN if circuit.OPEN in phases else max(phases)]

    def trip(self) -> None:
        """Open the breaker for one cooldown."""
        self._by_hand(self._rule.trip)

    def reset(self) -> None:
        """Close the breaker and forget its failures."""
        self._by_hand(self._rule.reset)

    def _by_hand(self, step: Transition[Any]) -> list[int]:
        tenants = self._holders.get(self._clock or ambient.clock)
        common, *by_tenant = tenants.all()
        holders = by_tenant or [common]
        return [self._announce(*holder.apply(_watched, step)) for holder in holders]

    def _guard(self) -> Guard:
        return _Guard(self)

    def _refusal(self, wait: float) -> CircuitOpenError:
        return CircuitOpenError(f"{self!r} is open; try again in {wait:.3g} s", wait)

    def _announce(self, result: Any, old: int, new: int) -> Any:
        if old != new:
            level = logging.WARNING if new == circuit.OPEN else logging.INFO
            logger.log(level, "%r went from %s to %s", self, _STATES[old], _STATES[new])
            for listener in ambient.each("on_breaker_change"):
                try:
                    listener(BreakerChange(self.name, _STATES[old], _STATES[new]))
                except Exception as error:
                    log_callback_error("on_breaker_change", error)
        return result

    def __repr__(self) -> str:
        rule = self._rule
        if self.name:
            return f"CircuitBreaker(name={self.name!r})"
        opens = f"failures={rule.failures}" if rule.failures else f"failure_ratio={rule.failure_ratio:g}"
        return f"CircuitBreaker({opens}, window={rule.window:g}, cooldown={rule.cooldown:g})"


class _Guard(Guard):
    """A breaker, in a policy that may have a clock of its own."""

    __slots__ = ("_breaker", "_own_clock")

    def __init__(self, breaker: CircuitBreaker) -> None:
        self._breaker = breaker
        self._own_clock: Clock | None = None

    def use_clock(self, own_clock: Clock | None) -> None:
        self._own_clock = own_clock
        self._breaker._clock = own_clock or self._breaker._clock

    @property
    def is_shared(self) -> bool:
        return self._breaker._shared is not None

    def permit(self, call: Call, clock: Clock, ticket: int | None = None) -> Permit:
        self._breaker._clock = self._own_clock
        breaker = self._breaker
        holder = breaker._holders.get(clock).get(tenant_of(call, breaker._by, breaker._shared))
        return _Permit(breaker, holder, circuit.REFUSED if ticket is None else ticket)

    def shortcut(self, clock: Clock) -> Shortcut | None:
        breaker, own_clock = self._breaker, self._own_clock
        holder, record = breaker._holders.get(clock).common, breaker._rule.record

        def admit(now: float) -> int | None:
            breaker._clock, state = own_clock, holder.state
            return state[circuit.EPOCH] if state[circuit.PHASE] == circuit.CLOSED else None

        def succeeded(now: float, ticket: int) -> None:
            with holder.lock:
                holder.state, _ = record(holder.state, now, ticket, circuit.SUCCESS)

        return None if self.is_shared or breaker._by else Shortcut(admit, succeeded)


class _Permit(Permit):
    """Holds an attempt's ticket, which in a breaker that is not closed is the right to probe."""

    __slots__ = ("_breaker", "_holder", "_ticket")

    def __init__(self, breaker: CircuitBreaker, holder: StateHolder, ticket: int) -> None:
        self._breaker, self._holder, self._ticket = breaker, holder, ticket

    async def admit(self, terms: Terms) -> bool:
        breaker, self._holder.used = self._breaker, self._holder.clock.monotonic()
        change = await self._holder.run(terms.mode, _watched, breaker._rule.admit, self._ticket, undo=self._undo)
        self._ticket, wait = change[0]
        breaker._announce(*change)
        if self._ticket == circuit.REFUSED:
            raise breaker._refusal(wait)
        return False

    def _undo(self, change: Any) -> None:
        """The task was cancelled while its ticket was on the way from the store."""
        (ticket, _), _, _ = change
        self._give_back(AWAITING, ticket)

    def check(self) -> None:
        holder = self._holder
        _, open_for = self._breaker._rule.record(holder.state, holder.now(), circuit.REFUSED, circuit.NEITHER)
        if open_for:
            raise self._breaker._refusal(open_for)

    async def report(self, mode: Mode, report: Report) -> Veto | None:
        breaker = self._breaker
        change = await self._holder.run(mode, _watched, breaker._rule.record, self._ticket, _health(report.verdict))
        self._ticket = circuit.REFUSED
        open_for = breaker._announce(*change)
        return Veto("circuit_open", breaker._refusal(open_for)) if open_for > report.wait + 1e-6 else None

    def release(self, mode: Mode) -> None:
        ticket, self._ticket = self._ticket, circuit.REFUSED
        if ticket != circuit.REFUSED:
            self._give_back(mode, ticket)

    def _give_back(self, mode: Mode, ticket: int) -> None:
        take_step = self._holder.apply if mode.may_block else self._holder.send
        take_step(self._breaker._rule.record, ticket, circuit.NEITHER)


def _health(verdict: Verdict | None) -> int:
    """What an attempt says of the service. A throttle, a 4xx, a conflict, a bug or a refusal says nothing."""
    if verdict is None or verdict.is_a_healthy_answer:
        return circuit.SUCCESS
    failed = verdict.retry and not (verdict.throttled or verdict.callers_fault or verdict.conflict or verdict.refusal)
    return circuit.FAILURE if failed else circuit.NEITHER
