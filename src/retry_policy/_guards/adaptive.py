"""Pacing to a limit that is unknown, and may change.

Time is cut into cycles. In each, the rate climbs until the server throttles; everyone then stalls, with one probe after
each pause, until a request is accepted again. Whatever way the server counts, the successes of a cycle over its length
come close to its limit, and the next cycle starts from that.

The climb is flat at first and then steep, so a limit that holds is seldom met and one that has risen is soon found.
The constants were fitted by simulation, against all four kinds of server in tests/benchmarks/quota.py.
"""

from typing import NamedTuple

from .cell import LONG_AGO, State
from .pace import EARLY, MAX_SLACK, Throttle

_FIRST_RATE, _FIRST_CLIMB = 5.0, 0.025  # a second, and its gain from each success until the first throttle
_SLOWEST, _FASTEST = 1 / 600, 1e6

_MEMORY = 0.25  # the weight of earlier cycles in the estimate
_OPTIMISM = 1.2  # cycles include time lost to rounded hints
_DUTY = 0.8  # a short stall means that the limit is just below the rate that met it
_BACK_OFF = 0.93  # a new cycle starts at least this much slower than the last one ended

_CLIMB, _STEEP_CLIMB = 0.016, 0.022  # gained in a cycle's first span, linearly and cubically
_SPAN, _SPAN_MEMORY = 54, 0.95  # in successes
# The more a stall costs, the rarer it is made. Up to a second of it may be mere rounding, and is a pure loss.
_SPAN_PER_THROTTLE, _SPAN_PER_LOST_PERMIT = 8.5, 12

_PAUSE_PERMITS, _PAUSE_OF_STALL, _PAUSE_OF_CYCLE, _LONGEST_PAUSE = 2.9, 0.74, 0.24, 60.0  # when there is no hint


class _State(NamedTuple):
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
    past_accepted: float = 0.0
    past_time: float = 0.0
    wanted: bool = True  # whether the last permit was taken about as soon as it could be


class Adaptive:
    initial: State = _State()
    memory = 600.0
    slack = MAX_SLACK
    most_at_once = 1
    interval = 1 / _FIRST_RATE

    def take(self, state: State, now: float, cost: float, spend: bool) -> tuple[State, float]:
        if (late := now - max(state[0], state[1])) < -EARLY:
            return state, -late
        if not spend:
            return state, 0.0
        s = _State(*state)
        idle = max(now - s.due - 1 / s.rate, 0.0) if s.stall is None else max(late - 1 / s.rate, 0.0)
        start = now if s.start == LONG_AGO else s.start + idle
        due = (s.due if now - s.due <= self.slack else now) + 1 / s.rate
        return (due, *s[1:5], start, *s[6:8], s.stall and s.stall + idle, *s[9:12], not idle), 0.0

    def accepted(self, state: State, now: float, age: float) -> tuple[State, None]:
        s, sent = _State(*state), now - age
        if s.stall is not None and sent >= s.cut:
            s = _next_cycle(s, s.stall, sent)
        rate = s.rate
        if s.stall is None and s.wanted:  # a rate that is not used is not tested, so it must not climb
            # Stepping from the rate itself keeps the climb smooth after successes that did not count.
            progress = _curve(s, s.accepted + 1) / _curve(s, s.accepted)
            rate = min(rate * progress, _FASTEST)
        return (*s[:2], rate, *s[3:6], s.accepted + 1, *s[7:]), None

    def throttled(self, state: State, now: float, throttle: Throttle) -> tuple[State, None]:
        s, sent, hint = _State(*state), now - throttle.age, throttle.hint
        pause = hint or 0.0
        if sent >= s.cut:
            stall = sent if s.stall is None else s.stall
            growing = min(_PAUSE_OF_STALL * (now - stall), _PAUSE_OF_CYCLE * (now - s.start), _LONGEST_PAUSE)
            pause = hint or max(min(_PAUSE_PERMITS / (s.base or s.rate), _LONGEST_PAUSE), growing)
            s = s._replace(stall=stall, cut=now)
        if throttle.last_chance and not hint:  # rather than lose a call to probing, sit out a whole window
            window = s.past_time / (1 + _MEMORY) if s.base else _LONGEST_PAUSE - (now - s.start)
            pause = max(pause, min(max(now - s.start, window), _LONGEST_PAUSE))
        return s._replace(resume=max(s.resume, now + pause), throttles=s.throttles + 1), None

    def least_wait(self, state: State, now: float, ahead: float) -> float:
        return float(max(state[1] - now, 0))  # only the pause is certain, as the rate may yet climb


def _curve(s: _State, accepted: int) -> float:
    if not s.base:
        return _FIRST_RATE + _FIRST_CLIMB * accepted
    return 1 + _CLIMB * accepted / s.span + _STEEP_CLIMB * (accepted / s.span) ** 3


def _next_cycle(s: _State, stall: float, end: float) -> _State:
    length = max(end - s.start, EARLY)
    accepted = s.past_accepted * _MEMORY + max(s.accepted, 0.5)
    time = s.past_time * _MEMORY + length
    estimate = max(_OPTIMISM * accepted / time, _DUTY * s.rate * (stall - s.start) / length)
    base = max(min(estimate, _BACK_OFF * s.rate), _SLOWEST)
    lost = min(end - stall, 1) * base
    span = max(_SPAN, s.span * _SPAN_MEMORY, _SPAN_PER_THROTTLE * s.throttles, _SPAN_PER_LOST_PERMIT * lost)
    return _State(max(s.due, end + 1 / base), s.resume, base, base, span, end, 0, 0, None, s.cut, accepted, time)
