"""The options as a type checker sees them. Their defaults and checks are in `plan.py`."""

from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from logging import Logger
from typing import TYPE_CHECKING, Any, TypedDict

from .._classify.rules import RuleSet
from .._events import Attempt, Call, Failure
from .._runtime.clock import Clock

if TYPE_CHECKING:  # these are loaded only by programs that use them
    from .._durable.ledger import Ledger
    from .._durable.queue import PendingQueue
    from .._guards.breaker import CircuitBreaker
    from .._guards.budget import RetryBudget
    from .._guards.concurrency import ConcurrencyLimit
    from .._guards.limiter import RateLimiter


class Options(TypedDict, total=False):
    """The options that `configure` can change."""

    max_tries: int | None
    max_time: float | timedelta | None
    backoff: Callable[[Attempt], float | timedelta]
    max_retry_after: float | timedelta | None
    reset_after: float | timedelta | None
    retry_on: RuleSet
    never_on: RuleSet | None
    retry_if_result: Callable[[Any], object] | None
    idempotency_key: Callable[[Call], str] | None
    idempotent: bool | None
    rewind: bool
    before_retry: Callable[[Attempt], object] | None
    on_attempt: Callable[[Attempt], object] | None
    on_give_up: Callable[[Failure], object] | None
    labels: Callable[[Call], Mapping[str, Any]] | None
    fallback: Callable[[Failure], Any] | None
    logger: Logger | None
    clock: Clock | None
    attempt_timeout: float | timedelta | None
    retry_exhausted: bool
    limiter: "RateLimiter | Collection[RateLimiter] | None"
    concurrency: "ConcurrencyLimit | None"
    breaker: "CircuitBreaker | None"
    budget: "RetryBudget | None"
    pending: "PendingQueue | None"
    ledger: "Ledger | None"
    verify: Callable[[Call], Any] | None


class NamedOptions(Options, total=False):
    """All options."""

    name: str | None
