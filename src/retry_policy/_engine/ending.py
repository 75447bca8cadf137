"""The ways in which a call ends, and the telling of it."""

from time import monotonic
from typing import Any, NoReturn

from .. import _scope
from .._ambient import ambient, log_callback_error
from .._classify import responses
from .._events import Attempt, Failure, Reason
from . import repeats, report, safety
from .state import DONE, TRIED, State

KEPT_ATTEMPTS = 100
_HOPELESS = ("final", "unsafe", "spent_argument")  # no fallback, and no replay


class _NoLabels(dict[str, Any]):
    """All attempts without labels share one of these, to save memory."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("set labels with the policy's labels option")

    __setitem__ = __ior__ = setdefault = update = _refuse


_NO_LABELS = _NoLabels()


def record(run: State, duration: float) -> Attempt:
    plan, verdict = run.plan, run.verdict
    if plan.labels is not None and run.labels is None:
        try:
            run.labels = dict(plan.labels(run.call))
        except Exception as error:
            run.labels = {}
            log_callback_error("labels", error)
    if verdict is None:
        status, hint = responses.status_of(run.value), None
        host = responses.host_of(run.value) if status else None
    else:
        status, hint, host = verdict.status, verdict.hint, verdict.host
    attempt = Attempt(
        plan.name or run.target.name,
        run.number,
        run.clock.time() - duration,
        duration,
        verdict is None,
        status,
        None if run.error is None else type(run.error).__name__,
        host or run.target.host(run.args),
        run.scope.key,
        hint,
        None,
        run.labels or _NO_LABELS,
    )
    if run.attempts is None:
        run.attempts = [attempt]
    else:
        run.attempts.append(attempt)
        if run.number > KEPT_ATTEMPTS:
            del run.attempts[0]
    return attempt


async def tell(run: State, option: str, event: object) -> None:
    for hook in (getattr(run.plan, option), *getattr(ambient, option)):
        try:
            if hook is not None and (answer := hook(event)) is not None:
                await run.mode.resolve(answer)
        except Exception as error:
            log_callback_error(option, error)


async def release(run: State) -> None:
    if run.verdict is not None and run.verdict.response is not None:
        response, run.verdict.response = run.verdict.response, None
        await responses.release(response, run.mode)


def done(run: State) -> None:
    run.phase = DONE
    if run.scope.parent is not None:
        repeats.succeeded(run.scope, run.issued)
        safety.warn_outer_calls(run, False)
        if run.plan.idempotent is False and not run.plan.ledger:
            for scope in _scope.enclosing(run.scope.parent):
                scope.did_unsafe_work = True


async def succeed(run: State, value: Any) -> None:
    run.value, run.error = value, None
    if run.journal:
        await run.journal.succeed(run.mode, value)
    done(run)


async def give_up(run: State, reason: Reason, refusal: Exception | None = None) -> None:
    """End with the last error or result or, if it is given, with a refusal that keeps the last error as its cause."""
    plan, verdict, result = run.plan, run.verdict, run.value
    run.phase = DONE
    if run.permits:
        run.permits.give_back(run.mode)
    if refusal:
        refusal.__cause__, run.error = run.error, refusal
    hint = getattr(refusal, "retry_after", None) or (verdict.hint if verdict else None)
    facts = plan.name or run.target.name, reason, tuple(run.attempts or ()), hint, run.scope.key
    failure = Failure(*facts, run.error, result, run.call)
    passing = reason not in _HOPELESS and (reason == "lease_lost" or not run.unsafe)
    if run.journal and (parked := await run.journal.fail(run.mode, failure, passing)):
        parked.__cause__, run.error = run.error, parked

    _mark(run, Failure(*facts))
    report.give_up(failure, run.error, run.number, run.clock.monotonic() - run.began)
    if run.on_failure:
        run.on_failure(failure)
    if plan.on_give_up or ambient.on_give_up:
        await tell(run, "on_give_up", failure)
    if passing and plan.fallback and not run.replayed:
        run.value, run.error = await run.mode.resolve(plan.fallback(failure)), None
    if result is not None and (run.error is not None or run.replayed or run.value is not result):
        await release(run)


def _mark(run: State, failure: Failure) -> None:
    """An outer policy may repeat this call only if the repeat is harmless, or will get the same key."""
    verdict = run.verdict
    unsafe = run.unsafe or bool(run.forgets_key and verdict and verdict.applied)
    ending = report.Ending(failure, monotonic(), unsafe)
    # A bug stops outer policies only while it is the error at hand. An unknown outcome does even if it is caught.
    safety.warn_outer_calls(run, lasting := bool(unsafe and verdict and (verdict.retry or verdict.transient)))
    if lasting:
        report.last_unsafe.set(ending.stamp)
    if run.error is None:
        report.mark(verdict and verdict.response, ending)
    elif failure.reason != "final" or run.number > 1 or not report.endings([run.error], run.stamp):
        report.mark(run.error, ending)  # unless this policy did nothing, and an inner one has more to say


def abandon(run: State, error: BaseException | None) -> None:
    """End without waiting, as the call was cancelled or a callback failed."""
    if run.permits:
        run.permits.give_back(run.mode)
    if run.journal:
        run.journal.abandon(run.mode, error)
    if run.phase is TRIED and error is not None and safety.cut_off_a_write(run, error):
        # An outer timeout may be behind this, and the outer policy must not start the work again.
        report.mark(error, report.Ending(Failure(run.target.name, "unsafe", ()), monotonic(), True))
        safety.warn_outer_calls(run, True)
    run.phase = DONE
    run.value = run.error = run.verdict = run.handling = None
    run.scope.close()


def outcome(run: State, keep_scope: bool = False) -> Any:
    """Return or raise what the call came to. The run lets go of the error, whose traceback holds the run."""
    value, error = run.value, run.error
    run.value = run.error = run.verdict = run.handling = None
    if error is not None or not keep_scope:
        run.scope.close()
    if error is None:
        return value
    context = error.__context__
    try:
        raise error
    finally:
        if context is not None:  # raising it again has put there whatever the caller is handling
            BaseException.__setattr__(error, "__context__", context)
        del error, context
