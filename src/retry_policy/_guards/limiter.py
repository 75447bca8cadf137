import itertools
import math
import threading
from collections.abc import Callable, Hashable
from datetime import timedelta
from typing import Self

from .. import _codec, _validate
from .._ambient import logger
from .._clock import Clock
from .._events import Call
from .._store import Store
from .._waiting import Mode
from .adaptive import Adaptive
from .cell import Cell, PerClock, Shared, identity
from .lane import Lane
from .pace import Pace, Throttle

_LONG_PAUSE = 5.0  # seconds from which a pause is logged
_serial = itertools.count()


class Lanes:
    """A limiter's allowances on one clock. Those that have been idle for a period are dropped."""

    def __init__(self, rule: Pace | Adaptive, clock: Clock, shared: Shared | None) -> None:
        self.common = Lane(rule, Cell(rule.initial, clock, shared))
        self.tenants: dict[Hashable, Lane] = {}
        self._lock = threading.RLock()
        self._sweep_at = 256

    def get(self, tenant: Hashable) -> Lane:
        rule, cell = self.common.rule, self.common.cell
        now = cell.clock.monotonic()
        with self._lock:
            if (lane := self.tenants.get(tenant)) is None:
                if len(self.tenants) >= self._sweep_at:
                    self.tenants = {key: lane for key, lane in self.tenants.items() if not lane.idle(now)}
                    self._sweep_at = 2 * len(self.tenants) + 256
                lane = self.tenants[tenant] = Lane(rule, Cell(rule.initial, cell.clock, cell.shared, str(tenant)))
            lane.used = now
        return lane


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
        self._lanes = PerClock(lambda clock: Lanes(rule, clock, shared))
        # Everyone queues at several limiters in this order, which rules out deadlock. The narrowest comes first, so
        # that a caller who waits for its own allowance holds up no one else.
        self._order = (by is None, -rule.interval, next(_serial))

    def _want(self, call: Call) -> tuple["RateLimiter", Hashable, float]:
        cost, tenant = 1.0, None
        if self._cost is not None and isinstance(self._rule, Pace):
            cost = _validate.number("the result of cost", self._cost(call), 0, math.inf)
            if cost > self._rule.limit:
                raise ValueError(f"a cost of {cost:g} can never fit {self!r}")
        if self._by is not None:
            tenant = self._by(call)
            if self._shared:  # a credential stays out of the store
                tenant = _codec.digest(_codec.canonical(tenant))
            elif not isinstance(tenant, Hashable):
                raise _validate.wrong_type("the result of by", "hashable", tenant)
        return self, tenant, cost

    def _lane(self, clock: Clock, tenant: Hashable) -> Lane:
        lanes = self._lanes.get(clock)
        return lanes.common if tenant is None else lanes.get(tenant)

    async def _throttled(self, mode: Mode, clock: Clock, tenant: Hashable, throttle: Throttle) -> None:
        lane = self._lane(clock, tenant)
        before = lane.paused_for()
        await lane.cell.run(mode, self._rule.throttled, throttle)
        lane.check(0, math.inf, math.inf)
        if (pause := lane.paused_for()) - before >= _LONG_PAUSE - 0.1:
            logger.warning("%r was throttled, and pauses all its callers for %.3g s", self, pause)

    def __repr__(self) -> str:
        name = f"name={self.name!r}" if self.name else ""
        return f"{self._label}{', ' if name and not self._label.endswith('(') else ''}{name})"
