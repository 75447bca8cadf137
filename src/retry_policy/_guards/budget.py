"""The retry budget."""

from .. import _validate
from .._events import Call
from .._runtime.clock import Clock
from .._runtime.waiting import Mode
from .base import Guard, Permit, Report, Shortcut, Veto
from .state import LONG_AGO, GuardState, PerClock, StateHolder

_RECENT = 60.0  # what a call earns lasts between one and two of these


class RetryBudget:
    """Keep retries within `ratio` of recent calls, plus a `reserve` for when there are few.

    The reserve is refilled by earnings that go unspent, and by two minutes without calls. An outage with steady traffic
    draws on it only once.
    """

    def __init__(self, ratio: float = 0.1, reserve: int = 10) -> None:
        self._ratio = _validate.number("ratio", ratio, 0, 100)
        self._reserve = _validate.count("reserve", reserve, low=0)
        initial = (LONG_AGO, 0.0, 0.0, reserve)
        self._holders = PerClock(lambda clock: StateHolder(initial, clock))

    def _guard(self) -> Guard:
        return _Guard(self)

    def _aged(self, state: GuardState, now: float) -> GuardState:
        """The state is the end of this period, what it has earned, what is left from the last one, and the reserve."""
        end, new, old, reserve = state
        if now < end:
            return state
        if now < end + _RECENT:
            return end + _RECENT, 0.0, new, min(self._reserve, reserve + old)
        return now + _RECENT, 0.0, 0.0, self._reserve

    def _earn(self, state: GuardState, now: float) -> tuple[GuardState, None]:
        end, new, old, reserve = self._aged(state, now)
        return (end, new + self._ratio, old, reserve), None

    def _spend(self, state: GuardState, now: float) -> tuple[GuardState, bool]:
        end, new, old, reserve = state = self._aged(state, now)
        if new + old + reserve < 1 - 1e-9:
            return state, False
        from_old = min(old, 1)
        from_new = min(new, 1 - from_old)
        return (end, new - from_new, old - from_old, reserve - (1 - from_old - from_new)), True

    def __repr__(self) -> str:
        return f"RetryBudget(ratio={self._ratio:g}, reserve={self._reserve})"


class _Guard(Guard):
    """Admits every call, and lets it earn its share."""

    __slots__ = ("_budget",)

    def __init__(self, budget: RetryBudget) -> None:
        self._budget = budget

    def permit(self, call: Call, clock: Clock, ticket: object = None) -> Permit:
        if ticket is None:
            self._budget._holders.get(clock).local(self._budget._earn)
        return _Permit(self._budget, clock)

    def shortcut(self, clock: Clock) -> Shortcut:
        holder, earn = self._budget._holders.get(clock), self._budget._earn

        def admit(now: float) -> bool:
            with holder.lock:
                holder.state, _ = earn(holder.state, now)
            return True

        return Shortcut(admit)


class _Permit(Permit):
    """Pays for each retry, or vetoes it."""

    __slots__ = ("_budget", "_clock")

    def __init__(self, budget: RetryBudget, clock: Clock) -> None:
        self._budget, self._clock = budget, clock

    async def report(self, mode: Mode, report: Report) -> Veto | None:
        if report.retrying and not self._budget._holders.get(self._clock).local(self._budget._spend):
            return Veto("budget")
        return None
