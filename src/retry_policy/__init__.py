"""A retry decorator that is right for HTTP by default, sync or async."""

import importlib
from typing import TYPE_CHECKING

# Each name is loaded on first use, so that a program pays only for what it uses.
# A policy loads all that a failure needs: an import could fail just when files or sockets have run out.
_NAMES = {
    "._backoff": ("exponential", "fixed"),
    "._call.endings": ("failure_of",),
    "._call.fallbacks": ("raise_failure",),
    "._classify.hints": ("parse_retry_after",),
    "._classify.rules": ("TRANSACTION_CONFLICT", "TRANSIENT"),
    "._durable.ledger": ("Ledger",),
    "._durable.queue": ("PendingQueue",),
    "._durable.view": ("PendingCall",),
    "._errors": (
        "CallParked",
        "CircuitOpenError",
        "LedgerError",
        "LimitError",
        "RetryPolicyError",
        "StoreError",
        "TryAgain",
    ),
    "._events": ("Applied", "Attempt", "BreakerChange", "Call", "Failure", "Outcome"),
    "._guards.breaker": ("CircuitBreaker",),
    "._guards.budget": ("RetryBudget",),
    "._guards.concurrency": ("ConcurrencyLimit",),
    "._guards.limiter": ("RateLimiter",),
    "._keys": ("key_from_args", "random_key"),
    "._options.configure": ("configure",),
    "._policy": ("RetryPolicy", "policy_from", "retry_policy"),
    "._runtime.ambient": ("add_listener",),
    "._runtime.clock": ("Clock",),
    "._scope": ("current_key", "time_left"),
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}

if TYPE_CHECKING:
    from ._backoff import exponential, fixed
    from ._call.endings import failure_of
    from ._call.fallbacks import raise_failure
    from ._classify.hints import parse_retry_after
    from ._classify.rules import TRANSACTION_CONFLICT, TRANSIENT
    from ._durable.ledger import Ledger
    from ._durable.queue import PendingQueue
    from ._durable.view import PendingCall
    from ._errors import CallParked, CircuitOpenError, LedgerError, LimitError, RetryPolicyError, StoreError, TryAgain
    from ._events import Applied, Attempt, BreakerChange, Call, Failure, Outcome
    from ._guards.breaker import CircuitBreaker
    from ._guards.budget import RetryBudget
    from ._guards.concurrency import ConcurrencyLimit
    from ._guards.limiter import RateLimiter
    from ._keys import key_from_args, random_key
    from ._options.configure import configure
    from ._policy import RetryPolicy, policy_from, retry_policy
    from ._runtime.ambient import add_listener
    from ._runtime.clock import Clock
    from ._scope import current_key, time_left
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(_MODULES[name], __name__), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})


__all__ = [
    "TRANSACTION_CONFLICT",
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
    "raise_failure",
    "random_key",
    "retry_policy",
    "time_left",
]
