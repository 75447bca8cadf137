"""What the body of a refusal says. It is searched as text, as SDKs pass it on in many forms, and often cut short.

Patterns are kept as text, which `re` compiles on first use.
"""

import re

from . import hints

STATUSES = frozenset({403, 409, 429, 503})  # those whose bodies are looked at

_NO_CREDIT = r"insufficient_quota|credit_balance_exhausted|(?:organization|project)_(?:spend|usage)_limit_exceeded"
_DAILY_CODE = r"[a-z]PerDay|dailyLimitExceeded|\bquotaExceeded"
_DAILY_WORDS = (
    r"(?i)(?:\bper[ -]|calls ?/ ?)(?:day|month)\b|\b(?:daily|monthly) (?:\w{1,20} ){0,2}(?:limit|quota|allowance)"
)
_SHORTER_PERIOD = r"(?i)\bper[ -](?:min|sec)"
_SOON = 60.0  # an allowance of a day that frees up within this is a rolling one, and worth waiting for

_RATE_LIMITED = r"(?i)rate.?limit.?(?:exceeded|ed)|secondary rate limit"
_SECONDARY_LIMIT_WAIT = 60.0  # GitHub asks for a minute when it gives no time
_KEY_IN_USE = r"(?i)in.use|in.progress|in.flight|outstanding|processing|being processed|still|concurrent"

_NUMBER = r"[0-9]{1,10}(?:\.[0-9]{1,12})?(?![0-9])"
_UNIT = r"(?:milliseconds?|seconds?|minutes?|hours?|days?|secs?|mins?|ms|[smhd])(?![a-z])"
_QUOTE = r"""[\\"' ]{0,8}"""
_WAITS = (
    rf"retry[_-]?(?:after|delay)[_-]?(?:in[_-]?)?(?P<unit>ms|seconds|secs|s)?{_QUOTE}[:=]{_QUOTE}"
    rf"(?P<wait>{_NUMBER}(?:{_UNIT})?)(?![-:0-9a-z])",
    rf"retry_delay ?\{{\s{{0,20}}seconds: (?P<wait>{_NUMBER})",  # a protocol buffer, printed
    rf"(?:(?:try again|retry|available|resets?) (?:in|after)|wait(?: for)?) (?:~|about )?"
    rf"(?P<wait>(?:{_NUMBER} ?{_UNIT},? ?(?:and )?){{1,4}})",
    rf"retry after (?P<wait>{_NUMBER})(?= ?(?:[\\\"',;)]|\.(?![0-9])|$))",
)


def quota_is_spent(status: int, body: str, hint: float | None) -> bool:
    if re.search(_NO_CREDIT, body) or re.search(_DAILY_CODE, body):
        return True
    if status != 429 or (hint is not None and hint <= _SOON):
        return False
    return bool(re.search(_DAILY_WORDS, body)) and not re.search(_SHORTER_PERIOD, body)


def says_throttled(body: str) -> bool:
    return bool(re.search(_RATE_LIMITED, body))


def says_key_in_use(body: str) -> bool:
    return "idempoten" in body.lower() and bool(re.search(_KEY_IN_USE, body))


def wait_in(body: str) -> float | None:
    """The longest wait that the body of a throttle asks for."""
    waits = []
    for pattern in _WAITS:
        for found in re.finditer(pattern, body.lower()):
            wait = re.sub(",|and", "", found["wait"])
            waits.append(hints.parse_retry_after(wait + (found.groupdict().get("unit") or "")))
    return max(filter(None, waits), default=None)


def usual_wait(body: str) -> float | None:
    """For a throttle that names no time anywhere."""
    return _SECONDARY_LIMIT_WAIT if "secondary rate limit" in body.lower() else None
