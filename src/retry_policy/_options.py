"""A policy's options: their types, defaults and checks."""

import math
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from functools import partial
from typing import Any

from typing_extensions import TypedDict

from . import _validate
from ._ambient import ambient
from ._backoff import Backoff, exponential, fixed
from ._classify.rules import TRANSIENT, Classifier, Rules, RuleSet, is_collection
from ._clock import REAL, Clock
from ._durable.ledger import Ledger
from ._durable.queue import PendingQueue
from ._events import Attempt, Call, Failure
from ._guards.breaker import CircuitBreaker
from ._guards.budget import RetryBudget
from ._guards.concurrency import ConcurrencyLimit
from ._guards.limiter import RateLimiter
from ._guards.permits import Gate, Guards
from ._keys import KeyFromArgs, key_from_args
from ._names import full_name
from ._target import ASYNC_KINDS, Kind


class Options(TypedDict, total=False):
    max_tries: int | None
    max_time: float | timedelta | None
    backoff: Callable[[Attempt], float | timedelta]
    max_retry_after: float | timedelta
    retry_on: RuleSet
    never_on: RuleSet | None
    retry_if_result: Callable[[Any], object] | None
    idempotency_key: Callable[[Call], str] | None
    idempotent: bool | None
    on_attempt: Callable[[Attempt], object] | None
    on_give_up: Callable[[Failure], object] | None
    labels: Callable[[Call], Mapping[str, Any]] | None
    fallback: Callable[[Failure], Any] | None
    clock: Clock | None
    attempt_timeout: float | timedelta | None
    retry_exhausted: bool
    limiter: RateLimiter | Collection[RateLimiter] | None
    concurrency: ConcurrencyLimit | None
    breaker: CircuitBreaker | None
    budget: RetryBudget | None
    pending: PendingQueue | None
    ledger: Ledger | None
    verify: Callable[[Call], Any] | None


class NamedOptions(Options, total=False):
    name: str | None


def _instance(kind: type, wanted: str = "") -> Callable[[str, object], Any]:
    def check(option: str, value: object) -> Any:
        if isinstance(value, type) or not isinstance(value, kind):
            raise _validate.wrong_type(option, wanted or f"a {kind.__name__}", value)
        return value

    return check


def _made_by(*factories: object, wanted: str) -> Callable[[str, object], Any]:
    def check(option: str, value: object) -> Any:
        if any(value is factory for factory in factories):
            raise TypeError(
                f"{option} needs the result of calling it: write {option}={full_name(value).split('.')[-1]}(...)"
            )
        if not callable(value):
            raise _validate.wrong_type(option, wanted, value)
        return value if isinstance(value, Backoff | KeyFromArgs) else _validate.plain_function(option, value)

    return check


def _limiters(option: str, value: Any) -> tuple[RateLimiter, ...]:
    limiters = {_instance(RateLimiter)(option, each) for each in (value if is_collection(value) else [value])}
    return tuple(sorted(limiters, key=lambda limiter: limiter._order))


_REQUIRED = ("backoff", "max_retry_after", "retry_on", "retry_exhausted")  # the others may be None
_TABLE: dict[str, tuple[Any, Callable[[str, Any], Any]]] = {
    "name": (None, _validate.text),
    "max_tries": (5, _validate.count),
    "max_time": (None, partial(_validate.seconds, low=1e-6)),
    "backoff": (
        exponential(1, cap=32),
        _made_by(fixed, exponential, wanted="fixed(...), exponential(...) or your own"),
    ),
    "max_retry_after": (120, _validate.seconds),
    "retry_on": (TRANSIENT, Rules),
    "never_on": (None, Rules),
    "retry_if_result": (None, _validate.plain_function),
    "idempotency_key": (None, _made_by(key_from_args, wanted="random_key, key_from_args(...) or your own")),
    "idempotent": (None, _validate.flag),
    "on_attempt": (None, _validate.function),
    "on_give_up": (None, _validate.function),
    "labels": (None, _validate.plain_function),
    "fallback": (None, _validate.function),
    "clock": (None, _instance(Clock, "an object with monotonic, time, sleep and asleep")),
    "attempt_timeout": (None, partial(_validate.seconds, low=1e-6)),
    "retry_exhausted": (True, _validate.flag),
    "limiter": (None, _limiters),
    "concurrency": (None, _instance(ConcurrencyLimit)),
    "breaker": (None, _instance(CircuitBreaker)),
    "budget": (None, _instance(RetryBudget)),
    "pending": (None, _instance(PendingQueue)),
    "ledger": (None, _instance(Ledger)),
    "verify": (None, _validate.function),
}
DEFAULTS = {option: default for option, (default, _) in _TABLE.items()}
_CHECKED_DEFAULTS = {option: default and check(option, default) for option, (default, check) in _TABLE.items()}

_NEED_A_RESULT = ("retry_if_result", "pending", "ledger", "verify")
_MAY_BE_ASYNC = ("on_attempt", "on_give_up", "fallback", "verify")
_SEEN_ON_SUCCESS = ("idempotency_key", "on_attempt", "clock", "attempt_timeout", "pending", "ledger")


def frozen(options: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that the caller's later changes to a list can't reach."""
    lists = ("retry_on", "never_on", "limiter")
    return {name: tuple(value) if name in lists and is_collection(value) else value for name, value in options.items()}


class Plan:
    """Checked options, and what follows from them."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        values = dict(_CHECKED_DEFAULTS)
        for option, value in options.items():
            if option not in _TABLE:
                import difflib

                hint = "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(option, _TABLE, 1))
                raise TypeError(f"unknown option {option!r}{hint}")
            values[option] = None if value is None and option not in _REQUIRED else _TABLE[option][1](option, value)
        if values["ledger"] and values["idempotent"]:
            raise ValueError("ledger is for work that is not safe to repeat, so it can't go with idempotent=True")

        self.name: str | None = values["name"]
        self.max_tries: float = values["max_tries"] or math.inf
        self.max_time: float = values["max_time"] or math.inf
        self.backoff: Callable[[Attempt], object] = values["backoff"]
        self.max_retry_after: float = values["max_retry_after"]
        self.classifier = Classifier(values["retry_on"], values["never_on"], values["retry_if_result"])
        self.provider: Callable[[Call], object] | None = values["idempotency_key"]
        self.idempotent: bool | None = False if values["ledger"] else values["idempotent"]
        self.on_attempt: Callable[[Attempt], object] | None = values["on_attempt"]
        self.on_give_up: Callable[[Failure], object] | None = values["on_give_up"]
        self.labels: Callable[[Call], Any] | None = values["labels"]
        self.fallback: Callable[[Failure], Any] | None = values["fallback"]
        self.clock: Clock | None = None if values["clock"] is REAL else values["clock"]
        self.attempt_timeout: float | None = values["attempt_timeout"]
        self.retry_exhausted: bool = values["retry_exhausted"]
        self.pending: PendingQueue | None = values["pending"]
        self.ledger: Ledger | None = values["ledger"]
        self.verify: Callable[[Call], Any] | None = values["verify"]

        guards = Guards(values["limiter"] or (), values["concurrency"], values["breaker"], values["budget"], self.clock)
        self.guards = guards if any(guards[:4]) else None
        self.gate = Gate(guards) if self.guards and Gate.fits(guards) else None
        self.durable = self.pending is not None or self.ledger is not None
        # Whether nothing has to be awaited at the start of a call, or after a success.
        self.simple = not (self.guards or self.durable or self.on_attempt or self.classifier.retry_if_result)
        self.async_options = [option for option in _MAY_BE_ASYNC if _validate.is_async(values[option])]
        # Whether a call needs state of its own even if it succeeds at once.
        self.careful = (
            any(values[option] is not None for option in _SEEN_ON_SUCCESS)
            or self.classifier.sees_every_result
            or self.idempotent is False
            or (self.guards is not None and self.gate is None)
        )
        self._refusals: dict[Kind, str] = {}
        if guards.breaker and self.clock:
            guards.breaker._clock = self.clock
        keys_may_differ = (self.provider or self.pending is not None) and not isinstance(self.provider, KeyFromArgs)
        if keys_may_differ or values["idempotent"] is False:
            ambient.tracking = True

    def check(self, kind: Kind) -> None:
        """Refuse options that can't do their job on this kind of callable."""
        if (refusal := self._refusals.get(kind)) is None:
            refusal = self._refusals[kind] = self._refusal(kind)
        if refusal:
            raise TypeError(refusal)

    def _refusal(self, kind: Kind) -> str:
        acall = "; if it returns a coroutine, use policy.acall" if kind is Kind.FUNCTION else ""
        if kind not in ASYNC_KINDS and self.attempt_timeout:
            return (
                f"attempt_timeout can't interrupt {kind.value}: give the client a timeout, such as time_left(){acall}"
            )
        if kind not in ASYNC_KINDS and self.async_options:
            return f"{self.async_options[0]} is async, so it can't serve {kind.value}{acall}"
        if kind not in (Kind.FUNCTION, Kind.COROUTINE):
            for option in (*_NEED_A_RESULT, *(["fallback"] if kind in (Kind.BLOCK, Kind.ASYNC_BLOCK) else [])):
                if self.options.get(option) is not None:
                    return f"{option} needs a function that returns its result, so it can't serve {kind.value}"
        return ""
