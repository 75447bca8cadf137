"""Telling people how a call is going: its attempts, hooks, log lines, and the note on its error."""

import logging
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

from .._classify import probe, responses
from .._classify.request import host_of
from .._events import Attempt, Call, Failure
from .._options.plan import Plan
from .._runtime import interrupts
from .._runtime.ambient import ambient
from .._runtime.logs import log_callback_error, printable
from .._runtime.waiting import Mode
from .._scope import Scope
from .attempt import AttemptState
from .decide import Decision, stop_for

KEPT_ATTEMPTS = 100
_PREFIX = "retry_policy: "


class _NoLabels(dict[str, Any]):
    """All attempts without labels share one of these, to save memory."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("set labels with the policy's labels option")

    __setitem__ = __ior__ = setdefault = update = _refuse


NO_LABELS: Mapping[str, Any] = _NoLabels()


def labels_of(plan: Plan, call: Call) -> Mapping[str, Any]:
    try:
        return dict(plan.labels(call)) if plan.labels else NO_LABELS
    except Exception as error:
        log_callback_error("labels", error)
        return NO_LABELS


def describe(state: AttemptState, number: int, duration: float, scope: Scope, labels: Mapping[str, Any]) -> Attempt:
    """An attempt as hooks see it."""
    verdict, target = state.verdict, scope.target
    if verdict is None:
        status, hint = responses.status_of(state.value), None
        host = host_of(state.value) if status else None
    else:
        status, hint, host = verdict.status, verdict.hint, verdict.host
    name, started_at = scope.plan.name or target.name, scope.clock.time() - duration
    error_type = None if state.error is None else sys.intern(type(state.error).__name__)
    host = host or target.host(scope.args)
    return Attempt(
        name, number, started_at, duration, verdict is None, status, error_type, host, scope.key, hint, None, labels
    )


async def tell_of_attempt(plan: Plan, record: Attempt, state: AttemptState, call: Call, mode: Mode) -> None:
    try:
        record._show(state.error, state.value, call)
        await tell(plan, "on_attempt", record, mode)
    finally:
        record._hide()


async def before_retry(plan: Plan, record: Attempt, state: AttemptState, call: Call, mode: Mode) -> Exception | None:
    """Call that hook, and return its error."""
    assert plan.before_retry is not None
    try:
        record._show(state.error, state.value, call)
        await mode.resolve(plan.before_retry(record))
    except Exception as problem:
        interrupts.do_not_swallow(problem)
        return problem
    finally:
        record._hide()
    return None


async def tell(plan: Plan, option: str, event: object, mode: Mode) -> None:
    """Call the policy's hook of this name, and every listener's."""
    for hook in (getattr(plan, option), *ambient.each(option)):
        try:
            if hook is not None and (answer := hook(event)) is not None:
                await mode.resolve(answer)
        except Exception as error:
            log_callback_error(option, error)


def _what(attempt: Attempt) -> str:
    parts = [attempt.error_type, f"status {attempt.status}" if attempt.status else None]
    what = ", ".join(filter(None, parts)) or "result not accepted"
    return printable(f"{what} from {attempt.host}" if attempt.host else what)


def _extra(attempt: Attempt) -> dict[str, Any]:
    """For structured logs. The prefix keeps clear of a log record's own names. The key may be a secret."""
    return {
        "retry_name": attempt.name,
        "retry_number": attempt.number,
        "retry_started_at": attempt.started_at,
        "retry_duration": attempt.duration,
        "retry_status": attempt.status,
        "retry_error_type": attempt.error_type,
        "retry_host": attempt.host,
        "retry_after": attempt.retry_after,
        "retry_wait": attempt.wait,
        "retry_labels": dict(attempt.labels),
    }


def log_wait(logger: logging.Logger | None, attempt: Attempt, wait: float, then: str) -> None:
    if logger is not None and logger.isEnabledFor(logging.WARNING):
        parts = printable(attempt.name), attempt.number, _what(attempt), then, wait
        logger.warning("%s: attempt %d failed (%s); %s in %.2f s", *parts, extra=_extra(attempt))


def gave_up(
    logger: logging.Logger | None, failure: Failure, decision: Decision, error: BaseException | None, elapsed: float
) -> None:
    """A first failure that no rule matches is left exactly as it would be without the policy."""
    tries = failure.attempts[-1].number if failure.attempts else 0
    if len(failure.attempts) <= 1 and decision == stop_for("final"):
        return
    count = f"gave up after {tries} {'try' if tries == 1 else 'tries'}"
    _add_note(error, f"{count}: {decision.why}")  # with no times in it, so that error trackers can group by it
    # Other calls that made no attempt were refused by a guard, which has logged.
    if logger is not None and (tries or failure.reason == "unsafe"):
        asked = f" (asked to wait {failure.retry_after:.6g} s)" if failure.retry_after else ""
        last = f"; last failure: {_what(failure.attempts[-1])}" if tries else ""
        extra = _extra(failure.attempts[-1]) if tries else {"retry_name": failure.name}
        extra |= {"retry_reason": failure.reason, "retry_wait": None}
        parts = printable(failure.name), count, elapsed, decision.why + asked + last
        logger.warning("%s: %s in %.2f s: %s", *parts, extra=extra)


def _add_note(error: BaseException | None, summary: str) -> None:
    notes = probe.get(error, "__notes__") or []
    if type(attributes := probe.get(error, "__dict__")) is dict and type(notes) is list:
        # Through the dict, as add_note fails on a frozen dataclass. An outer policy's note replaces an inner one's.
        others = [note for note in notes if not (type(note) is str and note.startswith(_PREFIX))]
        attributes["__notes__"] = [*others, _PREFIX + summary]
