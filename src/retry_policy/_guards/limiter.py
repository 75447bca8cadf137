"""The rate limiter. The algorithms are in `pacing`."""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Hashable, Iterable
from datetime import timedelta
from typing import Self

from .. import _validate
from .._events import Call
from .._runtime.ambient import ambient
from .._runtime.clock import Clock
from .._runtime.logs import logger
from .._runtime.waiting import Mode
from .._storage import codec
from .._storage.store import Store
from .base import Guard, Permit, Report, Shortcut, Terms
from .pacing.adaptive import Adaptive
from .pacing.allowance import Allowance, Want, acquire
from .pacing.even import Pace, Throttle
from .state import PerClock, Shared, StateHolder, identity

_LONG_PAUSE = 5.0  # seconds from which a pause is logged
_PREPAID = 0.005  # seconds for which a permit that went unused is still good
_serial = itertools.count()


class Allowances:
    """A limiter's allowances on one clock. Those that have been idle for a period are dropped."""

    def __init__(self, rule: Pace | Adaptive, clock: Clock, shared: Shared | None) -> None:
        self.common = Allowance(rule, StateHolder(rule.initial, clock, shared))
        self.tenants: dict[Hashable, Allowance] = {}
        self._lock = threading.RLock()
        self._sweep_at = 256

    def get(self, tenant: Hashable) -> Allowance:
        rule, holder = self.common.rule, self.common.holder
        now = holder.clock.monotonic()
        with self._lock:
            if (allowance := self.tenants.get(tenant)) is None:
                if len(self.tenants) >= self._sweep_at:
                    self.tenants = {
                        key: allowance for key, allowance in self.tenants.items() if not allowance.idle(now)
                    }
                    self._sweep_at = 2 * len(self.tenants) + 256
                allowance = self.tenants[tenant] = Allowance(
                    rule, StateHolder(rule.initial, holder.clock, holder.shared, str(tenant))
                )
            allowance.used = now
        return allowance


class RateLimiter:
    """Pace attempts evenly, so that no `per` ever holds more than `limit`. A throttle pauses all who share it.

    Args:
        limit: Attempts, or units of `cost`, in each period.
        per: The period.
        burst: Send in batches of this many, rather than one at a time.
        cost: Weighs a call, for a limit on tokens or rows.
        by: Names the call's credential or tenant. Each gets an allowance of its own.
        name: For logs, and to find shared state.
        store: Share the limiter with other processes.
    """

    def __init__(
        self,
        limit: int,
        per: float | timedelta = 1,
        *,
        burst: int = 1,
        cost: Callable[[Call], float] | None = None,
        by: Callable[[Call], Hashable] | None = None,
        name: str | None = None,
        store: Store | None = None,
    ) -> None:
        whole = int(limit) if isinstance(limit, float) and limit % 1 == 0 else limit
        limit, period = _validate.count("limit", whole), _validate.period("per", per)
        rule = Pace(limit, period, _validate.count("burst", burst, high=limit), cost is not None)
        self._setup(rule, f"RateLimiter({limit}, per={period:g}", cost, by, name, store)

    @classmethod
    def adaptive(
        cls,
        *,
        by: Callable[[Call], Hashable] | None = None,
        name: str | None = None,
        store: Store | None = None,
    ) -> Self:
        """A limiter that finds an unknown or changing limit from the throttles that it meets."""
        self = cls.__new__(cls)
        self._setup(Adaptive(), "RateLimiter.adaptive(", None, by, name, store)
        return self

    def _setup(self, rule: Pace | Adaptive, label: str, cost: object, by: object, name: object, store: object) -> None:
        self._rule, self._label = rule, label
        self._cost = None if cost is None else _validate.plain_function("cost", cost)
        self._by = None if by is None else _validate.plain_function("by", by)
        self.name, self._shared = _, shared = identity(type(rule).__name__.lower(), name, store, rule.memory)
        self._allowances = PerClock(lambda clock: Allowances(rule, clock, shared))
        # Everyone queues at several limiters in this order, which rules out deadlock. The narrowest comes first, so
        # that a caller who waits for its own allowance holds up no one else.
        self._order = (by is None, -rule.interval, next(_serial))

    def _want(self, call: Call, clock: Clock) -> Want:
        cost, tenant = 1.0, None
        if self._cost is not None and isinstance(self._rule, Pace):
            cost = _validate.number("the result of cost", self._cost(call), 0, math.inf)
            if cost > self._rule.limit:
                raise ValueError(f"a cost of {cost:g} can never fit {self!r}")
        if self._by is not None:
            tenant = self._by(call)
            if self._shared:  # a credential stays out of the store
                tenant = codec.digest(codec.canonical(tenant))
            elif not isinstance(tenant, Hashable):
                raise _validate.wrong_type("the result of by", "hashable", tenant)
        return Want(functools.partial(self._allowance, clock, tenant), cost)

    def _allowance(self, clock: Clock, tenant: Hashable) -> Allowance:
        allowances = self._allowances.get(clock)
        return allowances.common if tenant is None else allowances.get(tenant)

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

    def permit(self, call: Call, clock: Clock, ticket: object = None) -> Permit:
        return _Permit(self._limiters, call, clock, paid=ticket is not None)

    def shortcut(self, clock: Clock) -> Shortcut | None:
        limiter, *others = self._limiters
        if others or limiter._shared or limiter._cost or limiter._by or not isinstance(limiter._rule, Pace):
            return None
        allowance = limiter._allowance(clock, None)
        line, holder, take = allowance.line, allowance.holder, limiter._rule.take

        def admit(now: float) -> bool | None:
            if not line.free:
                return None
            with holder.lock:
                holder.state, wait = take(holder.state, now, 1.0, True)
            return None if wait else True

        return Shortcut(admit)


class _Permit(Permit):
    """Pays for each attempt, and tells the limiters of throttles."""

    __slots__ = ("_clock", "_limiters", "_paid", "_prepaid_until", "_urgent", "_wants")

    def __init__(self, limiters: list[RateLimiter], call: Call, clock: Clock, paid: bool) -> None:
        self._limiters = limiters
        self._wants = [limiter._want(call, clock) for limiter in limiters]
        self._clock = clock
        self._paid = paid
        self._prepaid_until: float | None = None
        self._urgent = False

    async def admit(self, terms: Terms) -> bool:
        prepaid = self._prepaid_until is not None and self._clock.monotonic() <= self._prepaid_until
        waited = not (self._paid or prepaid) and await acquire(self._wants, terms, self._clock, self._urgent)
        self._paid, self._prepaid_until = True, None
        return waited

    def expire(self, late: float) -> bool:
        self._paid = self._paid and all(late <= limiter._rule.leeway for limiter in self._limiters)
        return not self._paid

    async def report(self, mode: Mode, report: Report) -> None:
        self._paid = False
        verdict = report.verdict
        throttled = verdict is not None and verdict.throttled
        # Just after a hinted pause is the safest moment, and a line as long as the limit would put it last every time.
        self._urgent = bool(report.last_chance and verdict and throttled and verdict.hint)
        for limiter, want in zip(self._limiters, self._wants, strict=True):
            if verdict is not None and throttled and not ambient.no_retries:
                throttle = Throttle(report.duration, verdict.hint, report.wait, report.last_chance)
                await _pause(limiter, want.allowance(), mode, throttle)
            elif isinstance(limiter._rule, Adaptive) and (verdict is None or verdict.is_a_healthy_answer):
                await want.allowance().holder.run(mode, limiter._rule.accepted, report.duration)

    def release(self, mode: Mode) -> None:
        if self._paid:  # the function only returned a coroutine. If that starts at once, it need not pay again
            self._paid, self._prepaid_until = False, self._clock.monotonic() + _PREPAID


async def _pause(limiter: RateLimiter, allowance: Allowance, mode: Mode, throttle: Throttle) -> None:
    before = allowance.paused_for()
    await allowance.holder.run(mode, limiter._rule.throttled, throttle)
    allowance.check(0, math.inf, math.inf)
    if (pause := allowance.paused_for()) - before >= _LONG_PAUSE - 0.1:
        logger.warning("%r was throttled, and pauses all its callers for %.3g s", limiter, pause)
