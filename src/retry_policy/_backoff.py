"""Schedules of waits."""

import math
from dataclasses import dataclass
from datetime import timedelta
from random import Random
from typing import Literal

from . import _validate
from ._events import Attempt
from ._runtime.ambient import ambient

Jitter = Literal["full", "equal", "decorrelated"] | float | timedelta | None

_USUAL_CAP = 32.0


@dataclass(frozen=True, slots=True, repr=False)
class Backoff:
    """A schedule made by `fixed` or `exponential`."""

    initial: float
    factor: float
    cap: float
    jitter: str | float | None
    floor: float = 0.0

    def wait(self, number: int, previous: float | None, random: Random) -> float:
        """The wait after attempt `number`, given the wait before it."""
        jitter = self.jitter
        if jitter == "decorrelated":
            least = max(self.initial, self.floor)
            return min(self.cap, random.uniform(least, 3 * max(previous or 0, least)))
        try:
            wait = self.initial if self.factor == 1.0 else min(self.cap, self.initial * self.factor ** (number - 1))
        except OverflowError:
            wait = self.cap if self.initial else 0.0
        if wait < self.floor:
            wait = self.floor
        if jitter is None:
            return wait
        if isinstance(jitter, float):
            return min(self.cap, wait + jitter * random.random())
        return random.uniform(self.floor if jitter == "full" else max(wait / 2, self.floor), wait)

    def __call__(self, attempt: Attempt) -> float:
        # Inside a user's own schedule the previous wait is unknown, so draw a history that could have been.
        random, wait = ambient.random(ambient.clock), None
        for _ in range(min(attempt.number, 32) - 1 if self.jitter == "decorrelated" else 0):
            wait = self.wait(attempt.number, wait, random)
        return self.wait(attempt.number, wait, random)

    def __repr__(self) -> str:
        if self.factor == 1 and not self.floor:
            return f"fixed({self.initial:g}, jitter={self.jitter!r})"
        limits = f"floor={self.floor:g}, cap={self.cap:g}" if self.floor else f"cap={self.cap:g}"
        return f"exponential({self.initial:g}, factor={self.factor:g}, {limits}, jitter={self.jitter!r})"


def _jitter(jitter: object) -> str | float | None:
    if not isinstance(jitter, str):
        return None if jitter is None else _validate.seconds("jitter", jitter) or None
    if (kind := jitter.strip().lower()) not in ("full", "equal", "decorrelated"):
        raise ValueError(f"jitter must be None, 'full', 'equal', 'decorrelated' or seconds, not {jitter!r}")
    return kind


def fixed(seconds: float | timedelta, *, jitter: Jitter = None) -> Backoff:
    """Wait the same time after every attempt. With `"decorrelated"` jitter, waits range up to three times that."""
    wait, kind = _validate.seconds("seconds", seconds), _jitter(jitter)
    return Backoff(wait, 1.0, 3 * wait if kind == "decorrelated" else math.inf, kind)


def exponential(
    initial: float | timedelta = 1,
    *,
    factor: float = 2,
    floor: float | timedelta = 0,
    cap: float | timedelta | None = None,
    jitter: Jitter = "full",
) -> Backoff:
    """Wait `initial`, then `factor` times longer after each attempt: never less than `floor`, nor more than `cap`.

    Without a `cap`, it is the largest of 32 seconds, `initial` and `floor`.
    """
    first, least = _validate.seconds("initial", initial), _validate.seconds("floor", floor)
    most = max(_USUAL_CAP, first, least) if cap is None else _validate.seconds("cap", cap)
    for name, seconds in (("initial", first), ("floor", least)):
        if most < seconds:
            raise ValueError(f"cap ({most:g} s) must be at least {name} ({seconds:g} s)")
    return Backoff(first, _validate.number("factor", factor, 1, 1000), most, _jitter(jitter), least)
