"""What a pacing algorithm is: pure steps from a state and the time to a new state and a result.

Every state starts with the same three numbers:

    due      the time by which all the permits so far are paid for
    resume   the end of the shared pause
    taken    all the cost so far, by all who share it
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from ..._classify.allowances import Allowance
from ..state import GuardState

DUE, RESUME, TAKEN = range(3)
EARLY = 1e-6  # rounding in epoch-sized times
MAX_SLACK = 0.005


class Reply(NamedTuple):
    """What a limiter is told of a request that the server has answered."""

    age: float  # of the request
    number: float  # what `taken` was, just after its permit
    reported: Sequence[Allowance] = ()


class Throttle(NamedTuple):
    """What it is told besides, if the answer is a throttle."""

    hint: float | None
    wait: float  # the throttled caller's own
    tries_left: float  # for that caller


class Rule(ABC):
    """A limiter's settings and its steps."""

    initial: GuardState
    interval: float  # between permits, as far as that is known beforehand
    memory: float  # how far back it looks
    slack: float  # how much lateness it makes up for
    leeway: float  # how late a request may be without breaking the limit
    most_at_once = 0.0  # the cost that may be fetched from a store as one
    is_stated = True  # or else each wait is the server's doing, and counts as a pause
    may_come_sooner = False  # whether a reply can bring the next permit forward

    @abstractmethod
    def restored(self, stored: GuardState) -> GuardState:
        """From what a store holds, which 0.1.0 may have written."""

    @abstractmethod
    def take(self, state: GuardState, now: float, cost: float, spend: bool) -> tuple[GuardState, float]:
        """Returns 0 if the permit is to be had now, and otherwise the wait."""

    @abstractmethod
    def throttled(self, state: GuardState, now: float, reply: Reply, throttle: Throttle) -> tuple[GuardState, None]: ...

    @abstractmethod
    def least_wait(self, state: GuardState, now: float, ahead: float) -> float:
        """How long a caller must wait at least, behind this much queued cost."""

    @abstractmethod
    def reset(self, state: GuardState, now: float) -> tuple[GuardState, None]:
        """End the pause."""
