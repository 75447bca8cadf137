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


@dataclass(frozen=True, slots=True, repr=False)
class Backoff:
    """A schedule made by `fixed` or `exponential`."""

    initial: float
    factor: float
    cap: float
    jitter: str | float | None

    def wait(self, number: int, previous: float | None, random: Random) -> float:
        """The wait after attempt `number`, given the wait before it."""
        jitter = self.jitter
        if jitter == "decorrelated":
            return min(self.cap, random.uniform(self.initial, 3 * max(previous or 0, self.initial)))
        try:
            wait = self.initial if self.factor == 1.0 else min(self.cap, self.initial * self.factor ** (number - 1))
        except OverflowError:
            wait = self.cap if self.initial else 0.0
        if jitter is None:
            return wait
        if isinstance(jitter, float):
            return min(self.cap, wait + jitter * random.random())
        return wait * random.random() if jitter == "full" else wait * (1 + random.random()) / 2

    def __call__(self, attempt: Attempt) -> float:
        # Inside a user's own schedule the previous wait is unknown, so draw a history that could have been.
        random, wait = ambient.random(ambient.clock), None
        for _ in range(min(attempt.number, 32) - 1 if self.jitter == "decorrelated" else 0):
            wait = self.wait(attempt.number, wait, random)
        return self.wait(attempt.number, wait, random)

    def __repr__(self) -> str:
        if self.factor == 1:
            return f"fixed({self.initial:g}, jitter={self.jitter!r})"
        return f"exponential({self.initial:g}, factor={self.factor:g}, cap={self.cap:g}, jitter={self.jitter!r})"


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
    initial: float | timedelta = 1, *, factor: float = 2, cap: float | timedelta = 32, jitter: Jitter = "full"
) -> Backoff:
    """Wait `initial`, then `factor` times longer after each attempt, and never longer than `cap`."""
    first, most = _validate.seconds("initial", initial), _validate.seconds("cap", cap)
    if most < first:
        raise ValueError(f"cap ({most:g} s) must be at least initial ({first:g} s)")
    return Backoff(first, _validate.number("factor", factor, 1, 1000), most, _jitter(jitter))
