"""The one description of a failure that retry, breaker, limiter and queue all act on."""

from typing import Any


class Verdict:
    __slots__ = (
        "applied", "hint", "host", "polling", "refusal", "response", "retry", "status", "throttled", "transient",
        "unkeyed_write",
    )  # fmt: skip

    def __init__(self) -> None:
        self.retry = False  # the policy's rules match it
        self.transient = False
        self.throttled = False
        self.applied = True  # the work may have taken effect
        self.unkeyed_write = False
        self.refusal = False  # an inner policy's breaker or limiter said no
        self.polling = False  # it is retried only because the user asked to poll
        self.status: int | None = None
        self.hint: float | None = None
        self.host: str | None = None
        self.response: Any = None  # to release if the call goes on without it
