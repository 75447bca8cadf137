"""The retry decision. Nothing here waits."""

from .. import _validate
from .._ambient import ambient
from .._backoff import Backoff
from .._classify import probe, responses
from .._classify.verdict import Verdict
from .._events import Attempt, Reason
from . import report, safety, tracebacks
from .state import State

_EXHAUSTED = ("max_tries", "max_time", "max_retry_after", "budget", "exhausted")


def judge(run: State) -> Reason | None:
    """Set the verdict, `None` for a success. Returns the reason to stop, if the failure itself gives one."""
    plan, error, since = run.plan, run.error, run.stamp
    if error is None:
        chain, verdict = [], plan.classifier.result(run.value, responses.status_of(run.value), run.clock)
        if verdict is None:
            return None
    else:
        chain = probe.chain(error, run.handling)
        verdict = plan.classifier.error(chain, run.handling, run.clock)
        if verdict.retry and len(chain) > 1:
            tracebacks.raise_buried_interrupt(chain, run.cancellations)
    run.verdict = verdict

    inner = safety.inner_endings(chain, verdict, since)
    idempotent = run.target.idempotent(run.args, plan.idempotent)
    if (
        run.scope.hazards
        or (run.scope.did_unsafe_work and not idempotent)
        or report.last_unsafe.get() >= since
        or (inner and any(ending.unsafe for ending in inner))
    ):
        run.unsafe = verdict.applied = True
    elif idempotent is None and verdict.unkeyed_write:
        keyed = safety.has_key(run.target, run.args, run.kwargs, run.scope, since)
        run.unsafe = not (keyed or safety.vouched_for(error, since))
    else:
        run.unsafe = idempotent is False and verdict.applied

    if not verdict.retry:
        return "final"
    if run.unsafe and plan.verify is None:
        return "unsafe"
    if not plan.retry_exhausted and any(ending.failure.reason in _EXHAUSTED for ending in inner):
        return "exhausted"
    return None


def wait(run: State, verdict: Verdict, attempt: Attempt, left: float) -> float:
    """The wait that this failure calls for, whether or not there is room for it."""
    plan, schedule = run.plan, run.plan.backoff
    if hint := verdict.hint:
        if type(schedule) is not Backoff or schedule.jitter is None:
            return hint
        spread = hint * (1 + 0.1 * ambient.random(run.clock).random())
        return max(hint, min(spread, left, plan.max_retry_after))
    if not (verdict.retry or verdict.throttled):
        return 0.0
    if type(schedule) is Backoff:
        return schedule.wait(run.number, run.wait, ambient.random(run.clock))
    if run.number >= plan.max_tries or not verdict.retry:  # the user's schedule need not reach this far
        return run.wait or 1.0
    try:
        return _validate.seconds("the result of backoff", schedule(attempt))
    except Exception as problem:
        raise problem from run.error


def limit(run: State, verdict: Verdict, wait: float, left: float) -> Reason | None:
    """What stands in the way of a retry that the rules allow. If nothing does, uploads have been rewound."""
    if run.number >= run.plan.max_tries or ambient.no_retries:
        return "max_tries"
    if verdict.hint and verdict.hint > run.plan.max_retry_after:
        return "max_retry_after"
    if wait > left:
        return "max_time"
    if run.number == 1:
        for stream in run.target.uploads(run.args, run.kwargs, True):
            run.rewinds = rewinds = run.rewinds or {}
            rewinds[id(stream)] = rewinds.get(id(stream)) or run.target.mark(stream, True)
    return None if run.rewinds is None or rewound(run) else "spent_argument"


def rewound(run: State) -> bool:
    return all(rewind() for rewind in (run.rewinds or {}).values())
