"""A retry decorator that is right for HTTP by default, sync or async."""

from ._ambient import add_listener
from ._backoff import exponential, fixed
from ._classify.hints import parse_retry_after
from ._classify.rules import TRANSIENT
from ._clock import Clock
from ._durable.ledger import Ledger
from ._durable.queue import PendingQueue
from ._durable.view import PendingCall
from ._engine.report import failure_of
from ._errors import CallParked, CircuitOpenError, LedgerError, LimitError, RetryPolicyError, StoreError, TryAgain
from ._events import Applied, Attempt, BreakerChange, Call, Failure, Outcome
from ._guards.breaker import CircuitBreaker
from ._guards.budget import RetryBudget
from ._guards.concurrency import ConcurrencyLimit
from ._guards.limiter import RateLimiter
from ._keys import key_from_args, random_key
from ._overrides import configure
from ._policy import RetryPolicy, policy_from, retry_policy
from ._scope import current_key, time_left

__all__ = [
    "TRANSIENT",
    "Applied",
    "Attempt",
    "BreakerChange",
    "Call",
    "CallParked",
    "CircuitBreaker",
    "CircuitOpenError",
    "Clock",
    "ConcurrencyLimit",
    "Failure",
    "Ledger",
    "LedgerError",
    "LimitError",
    "Outcome",
    "PendingCall",
    "PendingQueue",
    "RateLimiter",
    "RetryBudget",
    "RetryPolicy",
    "RetryPolicyError",
    "StoreError",
    "TryAgain",
    "add_listener",
    "configure",
    "current_key",
    "exponential",
    "failure_of",
    "fixed",
    "key_from_args",
    "parse_retry_after",
    "policy_from",
    "random_key",
    "retry_policy",
    "time_left",
]
