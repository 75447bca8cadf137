"""Telling people how a call is going: its attempts, hooks, log lines, and the note on its error."""

import logging
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

from .._classify import probe, responses
from .._classify.request import host_of
from .._events import Attempt, Call, Failure
from .._options.plan import Plan
from .._runtime.ambient import ambient
from .._runtime.logs import log_callback_error, logger, printable
from .._runtime.waiting import Mode
from .._scope import Scope
from .attempt import AttemptState
from .decide import UNHANDLED_CONFLICT, Decision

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


async def tell(plan: Plan, option: str, event: object, mode: Mode) -> None:
    """Call the policy's hook of this name, and every listener's."""
    for hook in (getattr(plan, option), *getattr(ambient, option)):
        try:
            if hook is not None and (answer := hook(event)) is not None:
                await mode.resolve(answer)
        except Exception as error:
            log_callback_error(option, error)


def _what(attempt: Attempt) -> str:
    parts = [attempt.error_type, f"status {attempt.status}" if attempt.status else None]
    what = ", ".join(filter(None, parts)) or "result not accepted"
    return printable(f"{what} from {attempt.host}" if attempt.host else what)


def log_wait(attempt: Attempt, wait: float, then: str) -> None:
    if logger.isEnabledFor(logging.WARNING):
        name = printable(attempt.name)
        logger.warning("%s: attempt %d failed (%s); %s in %.2f s", name, attempt.number, _what(attempt), then, wait)


def gave_up(failure: Failure, decision: Decision, error: BaseException | None, tries: int, elapsed: float) -> None:
    """A first failure that no rule matches is left exactly as it would be without the policy, a conflict aside."""
    unmatched = failure.reason == "final" and tries <= 1
    if unmatched and decision is not UNHANDLED_CONFLICT:
        return
    asked = f" (asked to wait {failure.retry_after:.6g} s)" if failure.retry_after else ""
    summary = f"gave up after {tries} {'try' if tries == 1 else 'tries'} in {elapsed:.2f} s: {decision.why}{asked}"
    if tries and not unmatched:
        logger.warning("%s: %s; last failure: %s", printable(failure.name), summary, _what(failure.attempts[-1]))
    elif failure.reason == "unsafe":  # other calls that made no attempt were refused by a guard, which has logged
        logger.warning("%s: %s", printable(failure.name), summary)
    notes = probe.get(error, "__notes__") or []
    if type(attributes := probe.get(error, "__dict__")) is dict and type(notes) is list:
        # Through the dict, as add_note fails on a frozen dataclass. An outer policy's note replaces an inner one's.
        others = [note for note in notes if not (type(note) is str and note.startswith(_PREFIX))]
        attributes["__notes__"] = [*others, _PREFIX + summary]
