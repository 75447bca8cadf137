"""The one description of a failure that retry, breaker, limiter, queue and ledger all act on."""

import enum
from typing import Any


class Effect(enum.IntEnum):
    """The three outcomes of a failed attempt, from the most harmless to the least."""

    NOT_APPLIED = 0  # it was never sent, or it was turned away
    FAILED = 1  # the server says that it failed, perhaps halfway
    LOST = 2  # the reply is lost, or nothing is known


NOT_APPLIED, FAILED, LOST = Effect


class Write:
    """A request that a repeat would apply again, unless the server knows it by a key."""

    __slots__ = ("effect", "ignores_our_key", "key", "source")

    def __init__(self, effect: Effect, key: str | None, ignores_our_key: bool = False, source: int = 0) -> None:
        self.effect = effect
        self.key = key  # the key header or token that it carried, if one was seen
        self.ignores_our_key = ignores_our_key  # it takes no key, or its SDK makes up a new one each time
        self.source = source  # the id of the error or response that shows it


class Verdict:
    """What is known about one failed attempt."""

    __slots__ = (
        "callers_fault", "cancelled", "conflict", "effect", "hint", "host", "in_a_service", "overruled", "polling",
        "quota_spent", "refusal", "response", "retry", "status", "throttled", "transient", "writes",
    )  # fmt: skip

    def __init__(self) -> None:
        self.retry = False  # the policy's rules match it
        self.overruled = False  # they would, if it were not a 400 or 401
        self.transient = False
        self.throttled = False
        self.quota_spent = False  # no credit, or nothing left of the day's allowance
        self.conflict = False  # a transaction was rolled back, and may succeed if it is run again
        self.cancelled = False
        self.callers_fault = False  # a 4xx, which says nothing against the service's health
        self.in_a_service = False  # it came from a database or the like
        self.effect = LOST
        self.writes: tuple[Write, ...] = ()
        self.refusal = False  # an inner policy said no, so the service was not asked
        self.polling = False  # it is retried only because the user asked to poll
        self.status: int | None = None
        self.hint: float | None = None
        self.host: str | None = None
        self.response: Any = None  # to release if the call goes on without it

    @property
    def cut_off(self) -> bool:
        """Whether something other than a bug or a final answer ended the work."""
        return self.transient or self.cancelled

    @property
    def is_a_healthy_answer(self) -> bool:
        """Whether the service is working, though it did not give the caller what it wanted."""
        if self.throttled or (self.retry and not self.polling):
            return False
        return self.polling or 0 < (self.status or 0) < 500
