from .. import _validate
from .cell import LONG_AGO, Cell, PerClock, State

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
        self._cells = PerClock(lambda clock: Cell(initial, clock))

    def _aged(self, state: State, now: float) -> State:
        """The state is the end of this period, what it has earned, what is left from the last one, and the reserve."""
        end, new, old, reserve = state
        if now < end:
            return state
        if now < end + _RECENT:
            return end + _RECENT, 0.0, new, min(self._reserve, reserve + old)
        return now + _RECENT, 0.0, 0.0, self._reserve

    def _earn(self, state: State, now: float) -> tuple[State, None]:
        end, new, old, reserve = self._aged(state, now)
        return (end, new + self._ratio, old, reserve), None

    def _spend(self, state: State, now: float) -> tuple[State, bool]:
        end, new, old, reserve = state = self._aged(state, now)
        if new + old + reserve < 1 - 1e-9:
            return state, False
        from_old = min(old, 1)
        from_new = min(new, 1 - from_old)
        return (end, new - from_new, old - from_old, reserve - (1 - from_old - from_new)), True

    def __repr__(self) -> str:
        return f"RetryBudget(ratio={self._ratio:g}, reserve={self._reserve})"
