"""The rate-limit headers of a response: what remains of each allowance, and when it resets."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from . import hints

_ABOUT_A_LIMIT = r"limit|quota|throttl"
_PARAMETER = r"\b([a-z]+) *= *([0-9.]+)"
_COMMON_WORDS = frozenset({"x", "rate", "limit", "ratelimit", "quota", "reset", "after", "ms"})
_LONGEST_GUESS = 120.0  # a guess must not end a call that an ordinary backoff would have saved


class Allowance(NamedTuple):
    """Each number is `None` if the headers do not say."""

    name: str
    limit: float | None
    remaining: float | None
    reset: float | None  # seconds from now
    rounding: float = 0.0  # by which the reset may come earlier
    window: float | None = None  # the period of the limit


class Allowances(list[Allowance]):
    """All that one response mentions."""

    @property
    def is_spent(self) -> bool:
        return any(each.remaining == 0 for each in self)

    def reset(self) -> float | None:
        """The wait for those that are spent. With no word on what remains, any reset time will do."""
        wanted = 0 if self.is_spent else None
        return max((each.reset for each in self if each.remaining == wanted and each.reset), default=None)

    def likeliest_reset(self, body: str) -> float | None:
        """For a throttle with none at zero, as when a request needs more tokens than are left."""
        candidates = [each for each in self if each.reset and each.remaining and not self.is_spent]
        words = set(re.findall(r"[a-z]+", body.lower()))
        named = [each for each in candidates if words & (set(each.name.split("-")) - _COMMON_WORDS)]
        candidates = named or candidates
        if candidates and all(each.limit for each in candidates):
            candidates = [min(candidates, key=lambda each: (each.remaining or 0) / (each.limit or 1))]
        return max((each.reset for each in candidates if each.reset and each.reset <= _LONGEST_GUESS), default=None)


def read(headers: Mapping[str, str], now: float) -> Allowances:
    return Allowances(_each(headers, now))


def in_headers(headers: Mapping[str, str], now: float) -> list[Allowance]:
    """Those that a limiter can follow. A response from a cache says nothing of the present."""
    if hints.number(headers.get("age")):
        return []
    return [each for each in _each(headers, now) if each.remaining is not None and each.reset]


def _each(headers: Mapping[str, str], now: float) -> Iterator[Allowance]:
    for name, text in headers.items():
        if name == "ratelimit":
            yield from _ietf(text.lower(), headers.get("ratelimit-policy", "").lower(), now)
        elif not re.search(_ABOUT_A_LIMIT, name):
            continue
        elif "remaining" in name:
            yield Allowance(name, None, hints.number(text), None)
        elif "reset" in name and f"{name}-after" not in headers:
            stem = re.sub(r"resets?(?:-after|-in)?", "reset", name.removesuffix("-ms"))
            limit, remaining = (
                hints.number(headers.get(stem.replace("reset", word))) for word in ("limit", "remaining")
            )
            reset = hints.reset_time(name, text, hints.server_time(headers, now))
            # Times are rounded up to the second. The date that a point in time is measured from is rounded down.
            is_a_point = (hints.number(text) or 0) > 1e9 or ":" in text
            rounding = (not re.search(r"\.|ms", text) and not name.endswith("-ms")) + (is_a_point and "date" in headers)
            yield Allowance(name, limit, remaining, reset, rounding)


def _ietf(text: str, policies: str, now: float) -> Iterator[Allowance]:
    """The drafts have a list of policies, or earlier one set of limit=, remaining= and reset=."""
    for item in text.split(",") if ";" in text else [text]:
        found = dict(re.findall(_PARAMETER, item))
        remaining, reset = (
            found.get(a) or found.get(b) or found.get(c) for a, b, c in (("r", "a", "remaining"), ("t", "w", "reset"))
        )
        name = item.partition(";")[0].strip(' "') if ";" in item else ""
        listed = [each for each in policies.split(",") if each.partition(";")[0].strip(' "') == name]
        policy = dict(re.findall(_PARAMETER, listed[0] if listed else "" if "," in policies else policies))
        limit, window = hints.number(found.get("limit") or policy.get("q")), hints.number(policy.get("w"))
        yield Allowance(name, limit, hints.number(remaining), hints.parse_retry_after(reset, now=now), 1.0, window)
