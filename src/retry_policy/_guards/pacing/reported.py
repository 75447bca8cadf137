"""Following an allowance that the server reports in its headers.

The reports show how long the whole allowance takes to come back, and how much of it each request takes. That gives an
even pace, as if the limit had been stated. If nothing remains all the same, everyone waits for the reset.

A reset is either the end of a window, or the time until a bucket is full again. Only a bucket's grows as more is used.
"""

import math
from typing import NamedTuple

from ..._classify.allowances import Allowance
from .even import HEADROOM, RECOVERY, SLOWER, SLOWEST

_HASTE = 60.0  # a short job need not crawl through an hour's allowance, so its first half goes within this
_TINY = 10  # so small an allowance may come back far sooner than a reset in whole seconds can say
_FEW = 10  # in a count below this, rounding up is a large error
_LEARNING = 0.1  # the weight of each request in `unit`
_ABOUT = 1.25  # figures within this factor agree, as far as the rounding in headers lets one tell


class Sighting(NamedTuple):
    """One report, and the request that brought it."""

    number: float
    sent: float
    used: float
    reset: float


class Followed(NamedTuple):
    """What is known of one allowance."""

    name: str
    latest: Sighting = Sighting(0.0, 0.0, 0.0, 0.0)
    remaining: float = 0.0
    resets_after: float = 0.0  # the reset comes between these two times
    resets_by: float = 0.0
    period: float = 0.0  # as stated, or else the longest reset so far
    peak: Sighting = latest  # when this period began, and the most that has been used in it
    mark: Sighting = latest  # an earlier report, to compare the reset with
    refill: float = 0.0  # a second, if it is a bucket
    unit: float = 0.0  # what a request takes of it: tokens, say, or more than one if another client has a share
    interval: float = 0.0
    slow: float = 1.0  # as in `even.py`

    @classmethod
    def restored(cls, stored: list[object]) -> "Followed":
        return cls(*(Sighting(*each) if isinstance(each, list) else each for each in stored))  # type: ignore[arg-type]

    def blocked_until(self, taken: float) -> float:
        """Requests that were sent after the reported one are still to be counted."""
        missing = (taken - self.latest.number + 1) * _rounded(self.unit) - self.remaining
        if missing <= 0 or not self.unit:
            return -math.inf
        if self.refill:
            return min(self.latest.sent + missing / self.refill, self.resets_by)
        # A sliding window at its limit is always about to reset, and the even pace keeps step with it.
        is_imminent = self.resets_after - self.latest.sent <= self.interval * self.slow
        return self.resets_after if is_imminent else self.resets_by

    @property
    def explains_a_throttle(self) -> bool:
        """It is spent, and has not been caught out too often."""
        return bool(self.unit) and self.remaining < self.unit and self.slow < SLOWEST

    def after_a_throttle(self) -> "Followed":
        return self._replace(slow=self.slow + SLOWER) if self.explains_a_throttle else self

    def after(self, report: Allowance, sent: float, now: float, number: float, taken: float) -> "Followed":
        if number <= self.latest.number:  # it has been overtaken
            return self
        remaining, reset, limit = report.remaining or 0.0, report.reset or 0.0, report.limit or 0.0
        seen = Sighting(number, sent, max(limit - remaining, 0.0), reset)
        # Periods are whole seconds, so a reset that has been rounded up is a little longer.
        whole = max(math.floor(reset) - (report.rounding - 1), 1.0) if report.rounding else reset
        period = report.window or max(self.period, whole)
        if limit <= _TINY and period <= 2 * report.rounding and not report.window:
            return Followed(self.name, period=period)
        mark, refill = (seen, 0.0) if report.window else self._as_a_bucket(seen, report, period)
        peak, unit = self._cost_of_a_request(seen, now, period, refill)
        unit = max(unit, 1.0)

        left = remaining / _rounded(unit) - (taken - number)  # in requests
        if refill:  # the second term settles with the bucket half full, whatever the rounding
            interval = min(HEADROOM * _rounded(unit) / refill, reset / left if left > 1 else math.inf)
        else:
            interval = HEADROOM * _rounded(unit) * period / limit if limit else reset / max(left, 1.0)
        if left > 1 and seen.used < remaining and period > 2 * _HASTE:
            interval = min(interval, _HASTE / left)
        times = sent + reset - report.rounding, now + reset
        pace = min(interval, _HASTE), max(self.slow - RECOVERY, 1.0)
        return Followed(self.name, seen, remaining, *times, period, peak, mark, refill, unit, *pace)

    def _as_a_bucket(self, seen: Sighting, report: Allowance, period: float) -> tuple[Sighting, float]:
        moved, more = seen.reset - self.mark.reset, seen.used - self.mark.used
        if not seen.used or abs(moved) <= report.rounding + 0.001:
            return self.mark, self.refill
        each = seen.reset / seen.used
        in_step = abs(moved - more * each) <= report.rounding + abs(moved) * (_ABOUT - 1) + each
        could_fill = each * (report.limit or 0) * _ABOUT >= period
        if not (self.mark.reset and in_step and could_fill and (self.refill or moved * more > 0)):
            return seen, 0.0
        # What is used is rounded up, so the rate is at most this. The reset may be rounded up too.
        is_bound = not report.rounding and seen.used < _FEW
        bounds = [self.mark.used / self.mark.reset, self.refill or math.inf] if is_bound else []
        return seen, min([1 / each, *bounds])

    def _cost_of_a_request(self, seen: Sighting, now: float, period: float, refill: float) -> tuple[Sighting, float]:
        if not self.unit:
            return seen, max(seen.used, 1.0) if "token" in self.name else 1.0
        peak, unit = self.peak._replace(used=max(self.peak.used, seen.used)), self.unit
        requests = seen.number - self.latest.number
        # Between two reports, the cost shows if it is known how much has come back.
        if refill or (now < self.resets_after and "token" in self.name):
            spent = min(seen.used - self.latest.used + refill * (seen.sent - self.latest.sent), seen.used)
            return seen, max(unit + min(_LEARNING * requests, 1.0) * (spent / requests - unit), 1.0)
        if (length := seen.sent - peak.sent) < period * _ABOUT:
            return peak, unit
        # Otherwise it takes a whole period, and is what was used at most, over the requests of a period.
        sent_in_a_period = (seen.number - peak.number) * period / length
        return seen, peak.used / sent_in_a_period if sent_in_a_period >= 2 and peak.used else unit


def _rounded(unit: float) -> float:
    return 1.0 if unit < _ABOUT else unit
