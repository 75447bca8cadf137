"""How long to wait after a failure."""

from .. import _validate
from .._backoff import Backoff
from .._classify.verdict import Verdict
from .._events import Attempt
from .._options.plan import Plan
from .._runtime.ambient import ambient
from .._runtime.clock import Clock

# For a throttle that gives no time. Together they outlast a quota that is counted by the minute.
_THROTTLE_WAITS, _THROTTLE_SPREAD = (1.0, 4.0, 16.0, 40.0), 0.25
_HINT_SPREAD = 0.1  # so that callers who were given the same hint do not all come back together


def after(attempt: Attempt, verdict: Verdict, plan: Plan, clock: Clock, previous: float, time_left: float) -> float:
    """The wait that this failure calls for, whether or not there is room for it."""
    schedule = plan.backoff
    if hint := verdict.hint:
        if type(schedule) is not Backoff:
            return hint
        spread = hint * (1 + _HINT_SPREAD * ambient.random(clock).random()) if schedule.jitter else hint
        return max(hint, schedule.floor, min(spread, time_left, plan.max_retry_after))
    if not (verdict.retry or verdict.throttled):
        return 0.0
    if verdict.throttled and plan.limiter is None and "backoff" not in plan.options:
        step = next((step for step in _THROTTLE_WAITS if step > previous), _THROTTLE_WAITS[-1])
        return step * (1 + _THROTTLE_SPREAD * ambient.random(clock).random())
    if type(schedule) is Backoff:
        return schedule.wait(attempt.number, previous, ambient.random(clock))
    if attempt.number >= plan.max_tries or not verdict.retry:  # the user's schedule need not reach this far
        return previous or 1.0
    return _validate.seconds("the result of backoff", schedule(attempt))
