"""Pacing to a limit that is unknown, and may change. It is TCP's congestion control, with a rate for its window.

The rate starts low and grows with each success (slow start), until the server throttles. Everyone then stalls, and one
request probes after each pause, until one is accepted. However the server counts, the successes from one stall to the
next, over the time that they took, come close to its limit (Westwood). The rate starts again just below that, stays
near it for long, and then climbs ever faster in case it has risen (CUBIC). Allowances that the server reports hold the
rate down besides, so that there need be no throttle: see `reported.py`.
"""

from typing import Any, NamedTuple

from ..state import LONG_AGO, GuardState
from .reported import Followed
from .rule import EARLY, MAX_SLACK, Reply, Rule, Throttle

_FIRST_RATE, _GAIN = 4.0, 0.5  # a second, and its gain from each success in slow start: it doubles in 1.4 s
_DIP = 0.05  # a cycle starts this far below the limit, for the error in measuring it
_PLATEAU = 50  # the fewest successes in which it climbs back
_PAYBACK = 14  # or this many for each request or permit that the last stall wasted, which keeps the waste near 5%
_MEMORY = 1 / 3  # the weight of earlier cycles, as a single one may have met a gap in a sliding window
# The server was ready some time before the stall ended: within a hint's last second, or else within the last pause.
# More than half of that is discounted, as an estimate that is too high is corrected sooner than one that is too low.
_NEEDLESS = 0.75
# With no hint, a call must not use up its tries on probing. Its last waits for the longest usual window to end, the
# one before for an eighth of that, and so on.
_LONGEST_WINDOW, _STEP = 64.0, 8
_SLOWEST, _FASTEST = 1 / 60, 1e6
_MOST_FOLLOWED = 8


class _State(NamedTuple):
    """What the limiter has learnt so far."""

    due: float = LONG_AGO
    resume: float = LONG_AGO
    taken: float = 0.0
    last: float = LONG_AGO  # the time of the last permit
    rate: float = _FIRST_RATE
    ceiling: float = 0.0  # the limit, as last measured. It is 0 in slow start
    plateau: float = 0.0  # the successes that it takes to get back to it
    climbed: int = 0  # successes at the full rate, in this cycle
    accepted: float = 0.0  # in this cycle and, fading, in earlier ones
    start: float = LONG_AGO  # when those began, leaving out any time in which no permit was wanted
    stall: float | None = None  # when the first throttled request of this cycle was sent
    cut: float = LONG_AGO  # requests sent before this were under way at the last throttle, and tell nothing new
    lost: float = 0.0  # of the stall, what may be only the rounding of a hint
    throttles: int = 0
    at_full_rate: bool = True
    followed: Any = ()


class Adaptive(Rule):
    """The steps of any rule, and one more to learn from successes."""

    initial: GuardState = _State()
    interval = 1 / _FIRST_RATE
    memory = 600.0
    slack = MAX_SLACK
    leeway = 0.02
    is_stated = False
    may_come_sooner = True

    def restored(self, stored: GuardState) -> GuardState:
        if len(stored) != len(self.initial):
            return _State(due=stored[0], resume=stored[1], rate=stored[2])
        return _State(*stored[:-1], tuple(map(Followed.restored, stored[-1])))  # type: ignore[call-arg]

    def take(self, state: GuardState, now: float, cost: float, spend: bool) -> tuple[GuardState, float]:
        s: Any = state
        ready = max(s.due, s.resume, *(each.blocked_until(s.taken) for each in s.followed))
        if (late := now - ready) < -EARLY:
            return state, -late
        if not spend:
            return state, 0.0
        idle = max(late - 1 / s.rate, 0.0)
        last = ready if late <= self.slack else now
        interval = _interval(s)
        return s._replace(
            due=last + interval,
            taken=s.taken + 1,
            last=last,
            start=now if s.start == LONG_AGO else s.start + idle,
            stall=s.stall and s.stall + idle,
            at_full_rate=not idle and interval <= 2 / s.rate,
        ), 0.0

    def accepted(self, state: GuardState, now: float, reply: Reply) -> tuple[GuardState, None]:
        s, sent = _follow(state, now, reply), now - reply.age
        if s.stall is not None and sent >= s.cut:
            s = _next_cycle(s, s.stall, sent)
        s = s._replace(accepted=s.accepted + 1)
        if s.stall is None and s.at_full_rate:  # a rate that is not used is not tested, so it must not climb
            rate = s.ceiling * (1 + _DIP * (s.climbed / s.plateau - 1) ** 3) if s.ceiling else s.rate + _GAIN
            s = s._replace(rate=min(rate, _FASTEST), climbed=s.climbed + 1)
        if not s.ceiling and s.stall is None and (told := max((each.interval for each in s.followed), default=0.0)):
            s = s._replace(rate=max(s.rate, 1 / told))  # no need to feel its way
        return s._replace(due=s.last + _interval(s)), None

    def throttled(self, state: GuardState, now: float, reply: Reply, throttle: Throttle) -> tuple[GuardState, None]:
        s, sent, hint = _follow(state, now, reply), now - reply.age, throttle.hint
        pause = hint or 0.0
        if hint and reply.reported and any(each.explains_a_throttle for each in s.followed):
            followed = tuple(each.after_a_throttle() if sent >= s.resume else each for each in s.followed)
            return s._replace(resume=max(s.resume, now + hint), followed=followed), None
        stall = sent if s.stall is None else s.stall
        if sent >= s.cut:
            pause = hint or min(max(2 / s.rate, now - stall), _LONGEST_WINDOW)  # each pause doubles the stall
            s = s._replace(stall=stall, cut=now, lost=min(hint or 0.0, 1.0) * _NEEDLESS)
        if not hint and throttle.tries_left >= 1:
            pause = max(pause, stall + _LONGEST_WINDOW / _STEP ** min(throttle.tries_left - 1, 9) - now)
        return s._replace(resume=max(s.resume, now + pause), throttles=s.throttles + 1), None

    def least_wait(self, state: GuardState, now: float, ahead: float) -> float:
        return float(max(state[1] - now, 0))  # only the pause is certain, as the rate may yet climb

    def reset(self, state: GuardState, now: float) -> tuple[GuardState, None]:
        return _State(taken=state[2]), None


def _interval(s: _State) -> float:
    return float(max([1 / s.rate, *(each.interval * each.slow for each in s.followed)]))


def _follow(state: Any, now: float, reply: Reply) -> _State:
    if not reply.reported:
        return state  # type: ignore[no-any-return]
    followed = {each.name: each for each in state.followed}
    for report in reply.reported[:_MOST_FOLLOWED]:
        known = followed.pop(report.name, None) or Followed(report.name)
        followed[report.name] = known.after(report, now - reply.age, now, reply.number, state.taken)
    return state._replace(followed=tuple(followed.values())[-_MOST_FOLLOWED:])  # type: ignore[no-any-return]


def _next_cycle(s: _State, stall: float, end: float) -> _State:
    # The rate was climbing, so the limit lies between the cycle's mean and its final rate. In slow start the mean
    # is far too low, and the throttles are mostly those of its overshoot, which will not come again.
    sending, throttles = s.accepted / s.rate, s.throttles / 4
    if s.ceiling:
        sending, throttles = (sending + stall - s.start) / 2, s.throttles
    length = max(sending, EARLY) + max(end - stall - (s.lost or _NEEDLESS * (end - s.cut)), 0.0)
    ceiling = max(min(s.accepted / length, s.rate), _SLOWEST)
    return s._replace(
        rate=ceiling * (1 - _DIP),
        ceiling=ceiling,
        plateau=max(_PLATEAU, _PAYBACK * max(throttles, s.lost * ceiling)),
        climbed=0,
        accepted=s.accepted * _MEMORY,
        start=end - length * _MEMORY,
        stall=None,
        throttles=0,
    )
