"""The one description of a failure that retry, breaker, limiter and queue all act on."""

from typing import Any


class Verdict:
    # Class-level defaults: most failures set two or three of these.
    retry = False  # the policy's rules match it
    transient = False
    throttled = False
    applied = True  # the work may have taken effect
    unkeyed_write = False
    refusal = False  # an inner policy's breaker or limiter said no
    polling = False  # only `retry_if_result` objects to it
    status: int | None = None
    hint: float | None = None
    host: str | None = None
    response: Any = None  # to release if the call goes on without it
