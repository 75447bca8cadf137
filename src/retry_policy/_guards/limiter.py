"""The rate limiter. The algorithms are in `pacing`."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from datetime import timedelta
from typing import Any, Self

from .. import _validate
from .._classify import allowances, clients
from .._events import Call
from .._runtime.ambient import ambient
from .._runtime.clock import Clock
from .._runtime.logs import log_callback_error, logger
from .._runtime.waiting import Mode
from .._storage.store import Store
from .base import Guard, Permit, Report, Shortcut, Terms
from .pacing.adaptive import Adaptive
from .pacing.even import Pace, SettlingPace
from .pacing.rule import DUE, Reply, Rule, Throttle
from .pacing.supply import Supply, Want, acquire
from .state import PerClock, StateHolder, Tenants, Transition, identity, tenant_of

_LONG_PAUSE = 5.0  # seconds from which a pause is logged
_PREPAID = 0.005  # seconds for which a permit that went unused is still good
_serial = itertools.count()


class RateLimiter:
    """Pace attempts evenly, so that no `per` ever holds more than `limit`. A throttle pauses all who share it.

    Args:
        limit: Attempts, or units of `cost`, in each period.
        per: The period.
        burst: Send in batches of this many, rather than one at a time.
        cost: Weighs a call, for a limit on tokens or rows.
        used: Gives the true cost from a call's result, if `cost` is only an estimate.
        by: Names the call's credential or tenant. Each gets an allowance of its own.
        name: For logs, and to find shared state.
        store: Share the limiter with other processes.
    """

    _cost: Callable[[Call], float] | None = None
    _used: Callable[[Any], float] | None = None

    def __init__(
        self,
        limit: int,
        per: float | timedelta = 1,
        *,
        burst: int = 1,
        cost: Callable[[Call], float] | None = None,
        used: Callable[[Any], float] | None = None,
        by: Callable[[Call], Hashable] | None = None,
        name: str | None = None,
        store: Store | None = None,
    ) -> None:
        whole = int(limit) if isinstance(limit, float) and limit % 1 == 0 else limit
        limit, period = _validate.count("limit", whole), _validate.period("per", per)
        self._cost = None if cost is None else _validate.plain_function("cost", cost)
        self._used = None if used is None else _validate.plain_function("used", used)
        if used is not None and cost is None:
            raise TypeError("used needs cost too: the estimate that is reserved until the result is in")
        rule = (SettlingPace if used else Pace)(
            limit, period, _validate.count("burst", burst, high=limit), cost is not None
        )
        self._setup(rule, f"RateLimiter({limit}, per={period:g}", by, name, store)

    @classmethod
    def adaptive(
        cls,
        *,
        by: Callable[[Call], Hashable] | None = None,
        name: str | None = None,
        store: Store | None = None,
    ) -> Self:
        """A limiter that finds an unknown or changing limit, from the server's headers or else from its throttles."""
        self = cls.__new__(cls)
        self._setup(Adaptive(), "RateLimiter.adaptive(", by, name, store)
        return self

    def reset(self) -> None:
        """End a pause, and forget what throttles have taught. With a store, this blocks.

        With `by`, it covers the tenants that this process has called of late.
        """
        for supply in self._supplies.get(self._clock or ambient.clock).all():
            supply.holder.apply(self._rule.reset)
            supply.wake()

    def _setup(self, rule: Rule, label: str, by: object, name: object, store: object) -> None:
        self._rule, self._label = rule, label
        self._by = None if by is None else _validate.plain_function("by", by)
        kind = "adaptive" if isinstance(rule, Adaptive) else "pace"
        self.name, shared = identity(kind, name, store, rule.memory, rule.restored)
        self._shared = shared

        def supplies(clock: Clock) -> Tenants[Supply]:
            return Tenants(lambda key: Supply(rule, StateHolder(rule.initial, clock, shared, key)), Supply.is_idle)

        self._supplies = PerClock(supplies)
        self._clock: Clock | None = None  # the `clock` option of a policy that uses it
        # Everyone queues at several limiters in this order, which rules out deadlock. The narrowest comes first, so
        # that a caller who waits for its own allowance holds up no one else.
        self._order = (by is None, -rule.interval, next(_serial))

    def _want(self, call: Call, clock: Clock) -> Want:
        cost = 1.0
        if self._cost is not None and isinstance(self._rule, Pace):
            cost = _validate.number("the result of cost", self._cost(call), 0, math.inf)
            if cost > self._rule.limit:
                raise ValueError(f"a cost of {cost:g} can never fit {self!r}")
        return Want(functools.partial(self._supply, clock, tenant_of(call, self._by, self._shared)), cost)

    def _supply(self, clock: Clock, tenant: Hashable) -> Supply:
        supply = self._supplies.get(clock).get(tenant)
        supply.holder.used = clock.monotonic()
        return supply

    def __repr__(self) -> str:
        if self.name is None:
            return f"{self._label})"
        comma = "" if self._label.endswith("(") else ", "
        return f"{self._label}{comma}name={self.name!r})"


class LimiterGuard(Guard):
    """All of a policy's limiters, as an attempt takes their permits together."""

    __slots__ = ("_limiters",)

    def __init__(self, limiters: Iterable[RateLimiter]) -> None:
        self._limiters = sorted(set(limiters), key=lambda limiter: limiter._order)

    @property
    def is_shared(self) -> bool:
        return any(limiter._shared for limiter in self._limiters)

    def use_clock(self, own_clock: Clock | None) -> None:
        for limiter in self._limiters:
            limiter._clock = own_clock or limiter._clock

    def permit(self, call: Call, clock: Clock, ticket: object = None) -> Permit:
        return _Permit(self._limiters, call, clock, paid=ticket is not None)

    def shortcut(self, clock: Clock) -> Shortcut | None:
        limiter, *others = self._limiters
        if others or limiter._shared or limiter._cost or limiter._by or not isinstance(limiter._rule, Pace):
            return None
        supply = limiter._supply(clock, None)
        line, holder, take = supply.line, supply.holder, limiter._rule.take

        def admit(now: float) -> bool | None:
            if line.holders or line.waiting:
                return None
            with holder.lock:
                holder.state, wait = take(holder.state, now, 1.0, True)
            return None if wait else True

        return Shortcut(admit)


class _Permit(Permit):
    """Pays for each attempt, and tells the limiters how it went."""

    __slots__ = ("_clock", "_limiters", "_numbers", "_paid", "_prepaid_until", "_urgent", "_wants")

    def __init__(self, limiters: list[RateLimiter], call: Call, clock: Clock, paid: bool) -> None:
        self._limiters = limiters
        self._wants = [limiter._want(call, clock) for limiter in limiters]
        self._clock = clock
        self._paid = paid
        self._numbers = [0.0] * len(limiters)  # of its permits
        self._prepaid_until: float | None = None
        self._urgent = False

    async def admit(self, terms: Terms) -> bool:
        prepaid, waited = self._prepaid_until is not None and self._clock.monotonic() <= self._prepaid_until, False
        if not (self._paid or prepaid):
            waited, self._numbers = await acquire(self._wants, terms, self._urgent)
        self._paid, self._prepaid_until = True, None
        return waited

    def expire(self, late: float) -> bool:
        self._paid = self._paid and all(late <= limiter._rule.leeway for limiter in self._limiters)
        return not self._paid

    async def report(self, mode: Mode, report: Report) -> None:
        self._paid, self._urgent, verdict = False, False, report.verdict
        for limiter, want, number in zip(self._limiters, self._wants, self._numbers, strict=True):
            adaptive = limiter._rule if isinstance(limiter._rule, Adaptive) else None
            if verdict is not None and verdict.throttled and not ambient.no_retries:
                reply = Reply(report.duration, number, self._reported(report) if adaptive else ())
                await _pause(
                    limiter, want.supply(), mode, reply, Throttle(verdict.hint, report.wait, report.tries_left)
                )
                # Just after a pause is the safest moment, and a line as long as a cycle would put it last every time.
                self._urgent |= adaptive is not None and report.tries_left == 1
            elif adaptive is not None and (verdict is None or verdict.is_a_healthy_answer):
                reply = Reply(report.duration, number, self._reported(report))
                _tell(want.supply(), adaptive.accepted, reply)
            elif verdict is None and limiter._used is not None and isinstance(limiter._rule, Pace):
                _tell(want.supply(), limiter._rule.settle, report.duration, want.cost, _used(limiter, report, want))

    def _reported(self, report: Report) -> list[allowances.Allowance]:
        source = report.value if report.verdict is None else report.verdict.response
        return allowances.in_headers(clients.family_of(source).headers_of(source), self._clock.time())

    def release(self, mode: Mode) -> None:
        if self._paid:  # the function only returned a coroutine. If that starts at once, it need not pay again
            self._paid, self._prepaid_until = False, self._clock.monotonic() + _PREPAID


def _tell(supply: Supply, step: Transition[None], *args: object) -> None:
    """A call that has its answer does not wait for the store."""
    before = supply.holder.state
    supply.holder.send(step, *args)
    after = supply.holder.state
    if after[DUE] < before[DUE] - supply.rule.slack or supply.holder.now() > before[DUE]:
        supply.wake()


def _used(limiter: RateLimiter, report: Report, want: Want) -> float:
    """The call has succeeded, so a fault here must not fail it. The estimate stands instead."""
    try:
        assert limiter._used is not None
        return _validate.number("the result of used", limiter._used(report.value), 0, 1e15)
    except Exception as error:
        log_callback_error("used", error)
        return want.cost


async def _pause(limiter: RateLimiter, supply: Supply, mode: Mode, reply: Reply, throttle: Throttle) -> None:
    before = supply.paused_for()
    await supply.holder.run(mode, limiter._rule.throttled, reply, throttle)
    supply.check(0, math.inf, math.inf)
    if (pause := supply.paused_for()) - before >= _LONG_PAUSE - 0.1:
        logger.warning("%r was throttled, and pauses all its callers for %.3g s", limiter, pause)
