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


def _each(headers: Mapping[str, str], now: float) -> Iterator[Allowance]:
    for name, text in headers.items():
        if name == "ratelimit":
            yield from _ietf(text.lower(), now)
        elif not re.search(_ABOUT_A_LIMIT, name):
            continue
        elif "remaining" in name:
            yield Allowance(name, None, hints.number(text), None)
        elif "reset" in name and f"{name}-after" not in headers:
            stem = re.sub(r"resets?(?:-after|-in)?", "reset", name.removesuffix("-ms"))
            limit, remaining = (
                hints.number(headers.get(stem.replace("reset", word))) for word in ("limit", "remaining")
            )
            yield Allowance(name, limit, remaining, hints.reset_time(name, text, hints.server_time(headers, now)))


def _ietf(text: str, now: float) -> Iterator[Allowance]:
    """The drafts have a list of policies, or earlier one set of limit=, remaining= and reset=."""
    for item in text.split(",") if ";" in text else [text]:
        found = dict(re.findall(_PARAMETER, item))
        remaining, reset = (
            found.get(a) or found.get(b) or found.get(c) for a, b, c in (("r", "a", "remaining"), ("t", "w", "reset"))
        )
        name = item.partition(";")[0].strip(' "') if ";" in item else ""
        yield Allowance(
            name, hints.number(found.get("limit")), hints.number(remaining), hints.parse_retry_after(reset, now=now)
        )
