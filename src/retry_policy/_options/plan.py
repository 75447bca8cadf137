"""Each option's default and check, and what follows from a set of options."""

import importlib
import math
from collections.abc import Callable, Mapping
from functools import partial
from logging import Logger
from typing import TYPE_CHECKING, Any

from .. import _validate
from .._backoff import Backoff, exponential, fixed
from .._callables.target import ASYNC_KINDS, Kind, Provider
from .._classify.rules import TRANSIENT, Classifier, Rules, is_collection
from .._events import Attempt, Call, Failure
from .._guards.base import Guard
from .._runtime.clock import REAL, Clock
from .._runtime.logs import logger

if TYPE_CHECKING:
    from .._durable.ledger import Ledger
    from .._durable.queue import PendingQueue

# From an option's name and value to what the plan keeps.
Check = Callable[[str, Any], Any]


class _Option:
    """Declares an option. `None` turns it off unless it is `required`, and the plan then keeps the value `off`."""

    def __init__(self, default: Any, check: Check, *, required: bool = False, off: Any = None) -> None:
        self.default, self._check, self._required, self._off = default, check, required, off

    def checked(self, name: str, value: Any) -> Any:
        return self._off if value is None and not self._required else self._check(name, value)


_option: Callable[..., Any] = _Option  # so that each declaration can be annotated with the checked value's type


def _instance(module: str, name: str) -> Check:
    """The class is named rather than imported, so that a program loads only the guards and stores that it uses."""

    def check(option: str, value: object) -> object:
        if not isinstance(value, getattr(importlib.import_module(f"..{module}", __package__), name)):
            raise _validate.wrong_type(option, f"a {name}", value)
        return value

    return check


def _guard(module: str, name: str) -> Check:
    return lambda option, value: _instance(module, name)(option, value)._guard()


def _limiters(option: str, value: Any) -> Guard | None:
    from .._guards.limiter import LimiterGuard

    check = _instance("_guards.limiter", "RateLimiter")
    limiters: list[Any] = [check(option, each) for each in (value if is_collection(value) else [value])]
    return LimiterGuard(limiters) if limiters else None


def _clock(option: str, value: object) -> Clock | None:
    if isinstance(value, type) or not isinstance(value, Clock):
        raise _validate.wrong_type(option, "an object with monotonic, time, sleep and asleep", value)
    return None if value is REAL else value


def _logger(option: str, value: object) -> Logger:
    if not isinstance(value, Logger):
        raise _validate.wrong_type(option, "a logging.Logger, or None", value)
    return value


def _made(option: str, value: Any, factories: tuple[object, ...], wanted: str) -> Any:
    if any(value is factory for factory in factories):
        raise TypeError(f"{option} needs the result of calling it: write {option}={value.__name__}(...)")
    if not callable(value):
        raise _validate.wrong_type(option, wanted, value)
    return value if type(value) is Backoff else _validate.plain_function(option, value)


def _provider(option: str, value: object) -> Any:
    from .._keys import key_from_args

    return _made(option, value, (key_from_args,), "random_key, key_from_args(...) or your own")


_schedule = partial(_made, factories=(fixed, exponential), wanted="fixed(...), exponential(...) or your own")
_positive_seconds = partial(_validate.seconds, low=1e-6)


class Plan:
    """Checked options, and what follows from them."""

    name: str | None = _option(None, _validate.text)
    max_tries: float = _option(5, _validate.count, off=math.inf)
    max_time: float = _option(None, _positive_seconds, off=math.inf)
    backoff: Callable[[Attempt], object] = _option(exponential(1, cap=32), _schedule, required=True)
    max_retry_after: float = _option(120, _validate.seconds, off=math.inf)
    reset_after: float = _option(None, _positive_seconds, off=math.inf)
    retry_on: Rules = _option(TRANSIENT, Rules, required=True)
    never_on: Rules | None = _option(None, Rules)
    retry_if_result: Callable[[Any], object] | None = _option(None, _validate.plain_function)
    retry_exhausted: bool = _option(True, _validate.flag, required=True)
    attempt_timeout: float | None = _option(None, _positive_seconds)
    clock: Clock | None = _option(None, _clock)

    idempotency_key: Provider | None = _option(None, _provider)
    idempotent: bool | None = _option(None, _validate.flag)
    rewind: bool = _option(True, _validate.flag, required=True)
    verify: Callable[[Call], Any] | None = _option(None, _validate.function)
    pending: "PendingQueue | None" = _option(None, _instance("_durable.queue", "PendingQueue"))
    ledger: "Ledger | None" = _option(None, _instance("_durable.ledger", "Ledger"))

    before_retry: Callable[[Attempt], object] | None = _option(None, _validate.function)
    on_attempt: Callable[[Attempt], object] | None = _option(None, _validate.function)
    on_give_up: Callable[[Failure], object] | None = _option(None, _validate.function)
    labels: Callable[[Call], Any] | None = _option(None, _validate.plain_function)
    fallback: Callable[[Failure], Any] | None = _option(None, _validate.function)
    logger: Logger | None = _option(logger, _logger)

    # The guards, in the order in which an attempt passes them.
    breaker: Guard | None = _option(None, _guard("_guards.breaker", "CircuitBreaker"))
    concurrency: Guard | None = _option(None, _guard("_guards.concurrency", "ConcurrencyLimit"))
    limiter: Guard | None = _option(None, _limiters)
    budget: Guard | None = _option(None, _guard("_guards.budget", "RetryBudget"))

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        values = dict(_CHECKED_DEFAULTS)
        for name, value in options.items():
            if name not in _OPTIONS:
                raise _unknown(name)
            values[name] = _OPTIONS[name].checked(name, value)
        for name, value in values.items():
            setattr(self, name, value)

        if self.ledger is not None and self.idempotent is None:
            self.idempotent = False
        self.classifier = Classifier(self.retry_on, self.never_on, self.retry_if_result)
        self.guards = [value for value in values.values() if isinstance(value, Guard)]
        for guard in self.guards:
            guard.use_clock(self.clock)
        self.durable = self.pending is not None or self.ledger is not None
        # Whether a call has nothing to wait for at its start, and nobody to ask or tell when it returns.
        self.nothing_to_await = not (self.guards or self.durable or self.on_attempt or self.retry_if_result)
        self.async_options = [option for option in _MAY_BE_ASYNC if _validate.is_async(values[option])]
        self._refusals: dict[Kind, str] = {}

    def deadline_from(self, began: float) -> float:
        return math.inf if self.max_time == math.inf else began + self.max_time

    def check(self, kind: Kind) -> None:
        """Refuse options that can't do their job on this kind of callable."""
        if (refusal := self._refusals.get(kind)) is None:
            refusal = self._refusals[kind] = self._refusal(kind)
        if refusal:
            raise TypeError(refusal)

    def _refusal(self, kind: Kind) -> str:
        acall = "; if it returns a coroutine, use policy.acall" if kind is Kind.FUNCTION else ""
        if kind not in ASYNC_KINDS and self.attempt_timeout:
            return f"attempt_timeout can't interrupt {kind.value}: pass time_left(at_most=5) to the client{acall}"
        if kind not in ASYNC_KINDS and self.async_options:
            return f"{self.async_options[0]} is async, so it can't serve {kind.value}{acall}"
        if kind not in (Kind.FUNCTION, Kind.COROUTINE):
            for option in (*_NEED_A_RESULT, *(["fallback"] if kind in (Kind.BLOCK, Kind.ASYNC_BLOCK) else [])):
                if self.options.get(option) is not None:
                    return f"{option} needs a function that returns its result, so it can't serve {kind.value}"
        return ""


_NEED_A_RESULT = ("retry_if_result", "pending", "ledger", "verify")
_MAY_BE_ASYNC = ("before_retry", "on_attempt", "on_give_up", "fallback", "verify")

_OPTIONS = {name: option for name, option in vars(Plan).items() if isinstance(option, _Option)}
DEFAULTS = {name: option.default for name, option in _OPTIONS.items()}
_CHECKED_DEFAULTS = {name: option.checked(name, option.default) for name, option in _OPTIONS.items()}
for _name in _OPTIONS:
    delattr(Plan, _name)  # a class attribute of the same name would slow every read of an instance's


def _unknown(name: str) -> TypeError:
    import difflib

    hint = "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(name, _OPTIONS, 1))
    return TypeError(f"unknown option {name!r}{hint}")


def frozen(options: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that the caller's later changes to a list can't reach."""
    lists = ("retry_on", "never_on", "limiter")
    return {name: tuple(value) if name in lists and is_collection(value) else value for name, value in options.items()}
