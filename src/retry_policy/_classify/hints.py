"""How long the server asked us to wait."""

import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime

MAX_LENGTH = 1024
_LONGEST_WAIT = 31 * 86400.0  # anything longer is a mistake
_MILLISECOND_HEADERS = ("retry-after-ms", "x-ms-retry-after-ms", "x-amz-retry-after")
_EPOCH_SECONDS = 1e9  # no server asks for 31 years, so from here on a number is a point in time
_EPOCH_MILLISECONDS = 1e12

_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_PLAIN = re.compile(rf"\+?{_NUMBER}")
_UNITS = {
    **dict.fromkeys(["ns"], 1e-9),
    **dict.fromkeys(["us", "\N{MICRO SIGN}s"], 1e-6),
    **dict.fromkeys(["ms", "millisecond", "milliseconds"], 1e-3),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hour", "hours"], 3600.0),
    **dict.fromkeys(["d", "day", "days"], 86400.0),
}
_PART = re.compile(rf"({_NUMBER}) *([^0-9. ]+) *")
_WEEKDAY = re.compile(r"\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]* *,? *")
_SHORT_YEAR = re.compile(r"^([0-9]{1,2}[- ][a-z]{3}[- ])([0-9]{2})(?= )")


def parse_retry_after(value: object, *, now: float | None = None) -> float | None:
    """Read a `Retry-After` value as seconds from `now` (epoch seconds, by default the present).

    Understands seconds, HTTP and ISO 8601 dates, epoch times, durations such as `1m30s`, and lists of these, where
    the longest wins. A past time gives 0, and anything unreadable or beyond 31 days gives `None`. Never raises.
    """
    try:
        text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
        if len(text) > MAX_LENGTH:
            return None
        now = time.time() if now is None else now
        items = _WEEKDAY.sub("", " ".join(text.lower().split())).split(",")
        waits = [_read(item.strip(' "'), now) for item in items]
        return max((wait for wait in waits if wait is not None and wait <= _LONGEST_WAIT), default=None)
    except Exception:
        return None


def _read(text: str, now: float) -> float | None:
    if _PLAIN.fullmatch(text):
        value = float(text)
        if value < _EPOCH_SECONDS:
            return value
        return max(0.0, (value / 1000 if value >= _EPOCH_MILLISECONDS else value) - now)
    position, total = 0, 0.0
    while (part := _PART.match(text, position)) and part[2] in _UNITS:
        position, total = part.end(), total + float(part[1]) * _UNITS[part[2]]
    if text and position == len(text):
        return total
    moment = _date(text, now)
    return None if moment is None else max(0.0, moment - now)


def _date(text: str, now: float) -> float | None:
    from email.utils import parsedate_to_datetime

    def full_year(match: re.Match[str]) -> str:
        latest = time.gmtime(now).tm_year + 50  # RFC 9110, section 5.6.7
        return f"{match[1]}{latest - (latest - int(match[2])) % 100}"

    try:
        if text[4:5] == "-" and text[:4].isdigit():
            moment = datetime.fromisoformat(text.upper())
        else:
            moment = parsedate_to_datetime(_SHORT_YEAR.sub(full_year, text))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None


def server_time(headers: Mapping[str, str], now: float) -> float:
    """The server's own idea of the present, so that a wrong clock on either side does not matter."""
    return _date(_WEEKDAY.sub("", headers["date"].strip().lower()), now) or now if "date" in headers else now


def _milliseconds(text: str) -> float | None:
    numbers = [float(item) for item in text.split(",") if _PLAIN.fullmatch(item.strip())]
    return max((each / 1000 for each in numbers if each / 1000 <= _LONGEST_WAIT), default=None)


def retry_after(headers: Mapping[str, str], now: float) -> float | None:
    for name in _MILLISECOND_HEADERS:
        if name in headers and (wait := _milliseconds(headers[name])):
            return wait
    if "retry-after" in headers:
        return parse_retry_after(headers["retry-after"], now=server_time(headers, now))
    return None


def number(text: str | None) -> float | None:
    """A count. Placeholders such as -1 are unreadable."""
    counts = [float(item) for item in (text or "").split(",") if _PLAIN.fullmatch(item.strip())]
    return max(counts, default=None)


def reset_time(name: str, text: str, now: float) -> float | None:
    """The wait that a reset header gives. One in milliseconds may be a wait or a point in time."""
    if name.endswith("-ms") and (number(text) or 0) < _EPOCH_MILLISECONDS:
        return _milliseconds(text)
    return parse_retry_after(text, now=now)
