"""What an HTTP answer means, whether it was returned or raised."""

from collections.abc import Mapping
from typing import Any

from .._runtime.clock import Clock
from . import allowances, bodies, hints, probe, proxies
from .family import Family
from .request import host_of
from .verdict import FAILED, LOST, NOT_APPLIED, Verdict

# A gateway sends these when it has passed the request on, and has had no proper answer.
_LOST_REPLY = frozenset({502, 504, 520, 524})
_SHOULD_RETRY_HEADERS = ("x-should-retry", "stripe-should-retry", "transient-error")


def read(source: Any, status: int, family: Family, clock: Clock, verdict: Verdict) -> None:
    headers, now = family.headers_of(source), clock.time()
    body = family.body_of(source) if status in bodies.STATUSES else ""
    verdict.status, verdict.host = status, host_of(source)
    verdict.hint = hints.retry_after(headers, now)
    verdict.transient = status in (408, 429) or status >= 500
    if status == 409:
        verdict.transient = bodies.says_key_in_use(body) or "idempoten" in headers.get("link", "").lower()
    elif status in (403, 429):
        _read_throttle(source, headers, body, now, verdict)
    turned_away = verdict.throttled or verdict.quota_spent
    for name in _SHOULD_RETRY_HEADERS if status >= 400 and not verdict.quota_spent else ():
        if (advice := headers.get(name, "").strip().lower()) in ("true", "false"):
            verdict.transient = advice == "true"

    if turned_away or (400 <= status < 500 and not verdict.transient):  # a 409 for a key in use is being applied
        verdict.effect = NOT_APPLIED
    elif status == 503:
        verdict.effect = LOST if proxies.may_have_passed_on(headers, body) else NOT_APPLIED
    else:
        verdict.effect = LOST if status in _LOST_REPLY else FAILED
    verdict.hint = verdict.hint or None
    verdict.callers_fault = 400 <= status < 500 and status != 408


def _read_throttle(source: Any, headers: Mapping[str, str], body: str, now: float, verdict: Verdict) -> None:
    found = allowances.read(headers, now)
    throttled = verdict.status == 429 or verdict.hint is not None or found.is_spent or bodies.says_throttled(body)
    if throttled and verdict.hint is None:
        verdict.hint = wait_on(source) or bodies.wait_in(body) or found.reset() or bodies.usual_wait(body)
    verdict.quota_spent = bodies.quota_is_spent(verdict.status or 0, body, verdict.hint)
    verdict.throttled = throttled and not verdict.quota_spent
    verdict.transient = throttled or verdict.quota_spent
    if verdict.throttled and verdict.hint is None and verdict.status == 429:
        verdict.hint = found.likeliest_reset(body)


def read_unaccepted(response: Any, family: Family, clock: Clock, verdict: Verdict) -> None:
    """The user has not accepted a response with a good status. GraphQL servers report a throttle in that way."""
    found = allowances.read(family.headers_of(response), clock.time())
    if found.is_spent:
        verdict.throttled, verdict.hint = True, verdict.hint or found.reset()
        # The request that took the last of an allowance has the same headers, and was applied.
        if bodies.says_throttled(family.body_of(response)):
            verdict.effect = NOT_APPLIED


def wait_on(error: Any) -> float | None:
    """Many libraries put the server's wait on their error."""
    wait = probe.get(error, "__dict__", "retry_after")
    seconds = probe.get(wait, "total_seconds")
    return None if wait is None else hints.parse_retry_after(seconds() if callable(seconds) else wait)
