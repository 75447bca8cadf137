"""Pacing to a limit that is unknown, and may change.

Time is cut into cycles. In each, the rate climbs until the server throttles; everyone then stalls, with one probe after
each pause, until a request is accepted again. Whatever way the server counts, the successes of a cycle over its length
come close to its limit, and the next cycle starts from that.

The climb is flat at first and then steep, so a limit that holds is seldom met and one that has risen is soon found.
The constants were fitted by simulation, against all four kinds of server in tests/benchmarks/quota.py.
"""

from typing import NamedTuple

from ..state import LONG_AGO, GuardState
from .even import EARLY, MAX_SLACK, Throttle

_FIRST_RATE, _FIRST_CLIMB = 4.0, 0.028  # a second, and its gain from each success until the first throttle
_SLOWEST, _FASTEST = 1 / 600, 1e6

_MEMORY = 0.34  # the weight of earlier cycles in the estimate
_OPTIMISM = 1.13  # cycles include time lost to rounded hints
_DUTY = 0.81  # a short stall means that the limit is just below the rate that met it
_BACK_OFF = 0.93  # a new cycle starts at least this much slower than the last one ended

_CLIMB, _STEEP_CLIMB = 0.022, 0.019  # gained in a cycle's first span, linearly and cubically
_SPAN, _SPAN_MEMORY = 55, 0.85  # in successes
# The more a stall costs, the rarer it is made. Up to a second of it may be mere rounding, and is a pure loss.
_SPAN_PER_THROTTLE, _SPAN_PER_LOST_PERMIT = 10, 12
# A gap in a sliding window can look like a very low limit. Far below the long-run rate, each success adds this much.
_FAR_BELOW, _CATCH_UP, _LONG_RUN = 0.42, 1.026, 400  # the long run is a half-life, in successes

_PAUSE_PERMITS, _PAUSE_OF_STALL, _PAUSE_OF_CYCLE, _LONGEST_PAUSE = 1.7, 0.68, 0.16, 60.0  # when there is no hint
_FEW_CALLERS = range(3, 8)  # the throttles in a stall, if one or two callers have met them all


class _State(NamedTuple):
    """What the limiter has learnt so far. It starts with `due` and `resume`, as every pacing state does."""

    due: float = LONG_AGO
    resume: float = LONG_AGO
    rate: float = _FIRST_RATE
    base: float = 0.0  # the rate at which this cycle began, or 0 in the first
    span: float = _SPAN
    start: float = LONG_AGO  # of this cycle, moved on by any time in which no one wanted a permit
    accepted: int = 0
    throttles: int = 0
    stall: float | None = None  # when the first throttled request of this cycle was sent
    cut: float = LONG_AGO  # requests sent before this were under way at the last reaction, and tell nothing new
    recent: tuple[float, float] = (0.0, 0.0)  # successes and time in earlier cycles, fading
    long_run: tuple[float, float] = (0.0, 0.0)
    longest_stall: float = 0.0
    wanted: bool = True  # whether the last permit was taken about as soon as it could be


class Adaptive:
    """The same steps as `Pace`, and one more to learn from successes."""

    initial: GuardState = _State()
    memory = 600.0
    slack = MAX_SLACK
    leeway = 0.02
    most_at_once = 1
    interval = 1 / _FIRST_RATE

    def take(self, state: GuardState, now: float, cost: float, spend: bool) -> tuple[GuardState, float]:
        if (late := now - max(state[0], state[1])) < -EARLY:
            return state, -late
        if not spend:
            return state, 0.0
        s = _State(*state)
        idle = max(now - s.due - 1 / s.rate, 0.0) if s.stall is None else max(late - 1 / s.rate, 0.0)
        start = now if s.start == LONG_AGO else s.start + idle
        due = (s.due if now - s.due <= self.slack else now) + 1 / s.rate
        return s._replace(due=due, start=start, stall=s.stall and s.stall + idle, wanted=not idle), 0.0

    def accepted(self, state: GuardState, now: float, age: float) -> tuple[GuardState, None]:
        s, sent = _State(*state), now - age
        if s.stall is not None and sent >= s.cut:
            s = _next_cycle(s, s.stall, sent)
        rate = s.rate
        if s.stall is None and s.wanted:  # a rate that is not used is not tested, so it must not climb
            rate *= _curve(s, s.accepted + 1) / _curve(s, s.accepted)
            if rate * s.long_run[1] < _FAR_BELOW * s.long_run[0]:
                rate *= _CATCH_UP
        return s._replace(rate=min(rate, _FASTEST), accepted=s.accepted + 1), None

    def throttled(self, state: GuardState, now: float, throttle: Throttle) -> tuple[GuardState, None]:
        s, sent, hint = _State(*state), now - throttle.age, throttle.hint
        pause = hint or 0.0
        if sent >= s.cut:
            stall = sent if s.stall is None else s.stall
            growing = min(_PAUSE_OF_STALL * (now - stall), _PAUSE_OF_CYCLE * (now - s.start), _LONGEST_PAUSE)
            pause = hint or max(min(_PAUSE_PERMITS / (s.base or s.rate), _LONGEST_PAUSE), growing)
            s = s._replace(stall=stall, cut=now)
        if throttle.last_chance and not hint:  # rather than lose a call to probing, sit out a whole window
            window = 1.5 * s.longest_stall if s.base else _LONGEST_PAUSE - (now - s.start)
            if s.throttles in _FEW_CALLERS:  # they can't probe for long, so be generous
                window = max(window, now - s.start, s.recent[1] / (1 + _MEMORY))
            pause = max(pause, min(max(2 * (now - (s.stall or now)), window), _LONGEST_PAUSE))
        return s._replace(resume=max(s.resume, now + pause), throttles=s.throttles + 1), None

    def least_wait(self, state: GuardState, now: float, ahead: float) -> float:
        return float(max(state[1] - now, 0))  # only the pause is certain, as the rate may yet climb


def _curve(s: _State, accepted: int) -> float:
    if not s.base:
        return _FIRST_RATE + _FIRST_CLIMB * accepted
    return 1 + _CLIMB * accepted / s.span + _STEEP_CLIMB * (accepted / s.span) ** 3


def _next_cycle(s: _State, stall: float, end: float) -> _State:
    length, fade = max(end - s.start, EARLY), 0.5 ** (s.accepted / _LONG_RUN)
    recent = s.recent[0] * _MEMORY + max(s.accepted, 0.5), s.recent[1] * _MEMORY + length
    estimate = max(_OPTIMISM * recent[0] / recent[1], _DUTY * s.rate * (stall - s.start) / length)
    base = max(min(estimate, _BACK_OFF * s.rate), _SLOWEST)
    lost = min(end - stall, 1) * base
    return _State(
        due=max(s.due, end + 1 / base),
        resume=s.resume,
        rate=base,
        base=base,
        span=max(_SPAN, s.span * _SPAN_MEMORY, _SPAN_PER_THROTTLE * s.throttles, _SPAN_PER_LOST_PERMIT * lost),
        start=end,
        cut=s.cut,
        recent=recent,
        long_run=(s.long_run[0] * fade + s.accepted, s.long_run[1] * fade + length),
        longest_stall=max(0.9 * s.longest_stall, end - stall),
    )
