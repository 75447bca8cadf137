"""The policy object: frozen options, and the ways to apply them."""

import functools
import inspect
import logging
import sys
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Generator, Iterable
from datetime import timedelta
from typing import Any, NoReturn, ParamSpec, TypeVar, Unpack, overload

from . import _validate
from ._callables.parameters import Args, Kwargs
from ._callables.target import Kind, Target
from ._drivers import bulk
from ._drivers.binding import Binding, CallBinding
from ._drivers.block import Block
from ._drivers.decorate import decorate, through_descriptors, with_policy_of_instance
from ._drivers.wrapper import for_call
from ._events import Failed, Succeeded
from ._options.keywords import NamedOptions
from ._options.plan import DEFAULTS, Plan, frozen
from ._runtime.logs import printable
from ._runtime.names import full_name

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")
Decoratable = TypeVar(
    "Decoratable", bound="Callable[..., Any] | classmethod[Any, Any, Any] | property | functools.cached_property[Any]"
)

_Caller = Callable[[Any, Args, Kwargs], Any]


class RetryPolicy:
    """An immutable set of options, checked when built. Make one with `retry_policy(...)`.

    Use it as a decorator, through `call`, `acall`, `map` and `amap`, or as a block: `for attempt in policy:`.
    Each option can be read as an attribute.
    """

    _declared: Plan
    _binding: CallBinding
    # Made on first use, but not by cached_property: on Python 3.11 a forked child could inherit its lock.
    _call: _Caller | None
    _acall: _Caller | None

    def __init__(self, **options: Unpack[NamedOptions]) -> None:
        declared = Plan(frozen(options))
        vars(self).update(_declared=declared, _binding=CallBinding(declared, Kind.FUNCTION), _call=None, _acall=None)

    def __call__(self, fn: Decoratable, /) -> Decoratable:
        return through_descriptors(fn, functools.partial(decorate, self, self._declared))  # type: ignore[no-any-return]

    def replace(self, **options: Unpack[NamedOptions]) -> "RetryPolicy":
        """A copy with some options changed. It shares this policy's limiter, breaker and other guards."""
        return RetryPolicy(**{**self._declared.options, **options})

    def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `fn(*args, **kwargs)` under this policy."""
        call = self._call or self._make_caller("_call", Kind.FUNCTION)
        return call(fn, args, kwargs)  # type: ignore[no-any-return]

    async def acall(self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Await `fn(*args, **kwargs)` under this policy. `fn` may be any callable that returns an awaitable."""
        call = self._acall or self._make_caller("_acall", Kind.COROUTINE)
        return await call(fn, args, kwargs)  # type: ignore[no-any-return]

    def _make_caller(self, name: str, kind: Kind) -> _Caller:
        vars(self)[name] = caller = for_call(CallBinding(self._declared, kind))
        return caller

    def map(
        self, fn: Callable[[Item], T], items: Iterable[Item], concurrency: int = 1
    ) -> Generator[Succeeded[Item, T] | Failed[Item, T], None, None]:
        """Call `fn(item)` for each item, in `concurrency` threads. Yields the outcomes lazily, in order."""
        target = Target(_validate.function("fn", fn))
        if target.kind is not Kind.FUNCTION:
            raise TypeError(f"map needs a sync function, not {target.kind.value}; for an async function use amap")
        return bulk.each(Binding(self._declared, target), iter(items), _workers(concurrency))

    def amap(
        self, fn: Callable[[Item], Awaitable[T]], items: Iterable[Item] | AsyncIterable[Item], concurrency: int = 1
    ) -> AsyncGenerator[Succeeded[Item, T] | Failed[Item, T], None]:
        """Await `fn(item)` for each item, in `concurrency` tasks. Yields the outcomes lazily, in order."""
        if (kind := Target(_validate.function("fn", fn)).kind) not in (Kind.FUNCTION, Kind.COROUTINE):
            raise TypeError(f"amap needs an async function, not {kind.value}")
        return bulk.each_async(Binding(self._declared, Target(fn, Kind.COROUTINE)), items, _workers(concurrency))

    def __iter__(self) -> Block:
        return Block(self._binding, Kind.BLOCK, sys._getframe(1))

    def __aiter__(self) -> Block:
        return Block(self._binding, Kind.ASYNC_BLOCK, sys._getframe(1))

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a RetryPolicy is immutable: use replace(), or configure() for a named one")

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(RetryPolicy, **self._declared.options), ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RetryPolicy) and all(getattr(self, name) == getattr(other, name) for name in DEFAULTS)

    def __hash__(self) -> int:
        return hash((self._declared.name, self._declared.max_tries))

    def __repr__(self) -> str:
        return f"RetryPolicy({', '.join(f'{name}={_show(value)}' for name, value in self._declared.options.items())})"

    def __getattr__(self, name: str) -> Any:
        if name not in DEFAULTS:
            raise AttributeError(f"a RetryPolicy has no attribute {name!r}")
        return self._declared.options.get(name, DEFAULTS[name])


def _workers(concurrency: object) -> int:
    return _validate.count("concurrency", concurrency, high=100_000)


def _show(value: object) -> str:
    """Other people's objects appear by name alone, as their reprs may hold secrets."""
    if isinstance(value, tuple):
        return f"[{', '.join(map(_show, value))}]"
    is_ours = type(value).__module__.startswith("retry_policy.")
    if is_ours or isinstance(value, str | int | float | timedelta | logging.Logger | None):
        return repr(value)
    return printable(full_name(value, ":").partition(":")[2])


@overload
def retry_policy(fn: Decoratable, /, **options: Unpack[NamedOptions]) -> Decoratable: ...
@overload
def retry_policy(**options: Unpack[NamedOptions]) -> RetryPolicy: ...
def retry_policy(*fn: Any, **options: Any) -> Any:
    """Decorate a function with the default policy or, given only options, return a `RetryPolicy`.

    Durations are seconds or a `timedelta`.

    - `max_tries=5`: attempts in all, the first included. `None` for no limit.
    - `max_time=None`: no attempt starts and no wait ends later than this.
    - `backoff=exponential(1, cap=32)`: also `fixed(...)`, or a function from an `Attempt` to seconds.
    - `max_retry_after=120`: a server that asks for a longer wait ends the call. `None` for no limit.
    - `reset_after=None`: an attempt that ran this long counts as the first again.
    - `attempt_timeout=None`: cancels a slow async attempt.
    - `retry_on=TRANSIENT`: exception classes, statuses, `"5xx"`, predicates on the exception, or a list of these.
    - `never_on=None`: the same kinds of rule. It wins over `retry_on`.
    - `retry_if_result=None`: a predicate on the returned value, for polling.
    - `retry_exhausted=True`: whether to retry what an inner policy has given up on.
    - `idempotency_key=None`: `random_key`, `key_from_args(...)` or your own. Read it with `current_key()`.
    - `idempotent=None`: `True` if a repeat is harmless, `False` to repeat only what had no effect.
    - `rewind=True`: whether to put files among the arguments back before a retry.
    - `verify=None`: asked whether a call in doubt was applied. Returns `Applied(value)` or `None`.
    - `pending=None`: a `PendingQueue`, which keeps failed calls for a replay.
    - `ledger=None`: a `Ledger`, which runs each key once.
    - `before_retry=None`: called with the failed `Attempt` after the wait. Its error ends the call.
    - `on_attempt=None`: called with each `Attempt`, before the wait.
    - `on_give_up=None`: called with the `Failure`.
    - `fallback=None`: makes a result from the `Failure`. `raise_failure` raises instead.
    - `labels=None`: makes a mapping from the `Call`, for hooks and log records.
    - `logger=logging.getLogger("retry_policy")`: for retries and giving up. `None` for silence.
    - `name=None`: for logs, and for `configure`.
    - `limiter=None`: a `RateLimiter`, or several.
    - `concurrency=None`: a `ConcurrencyLimit`.
    - `breaker=None`: a `CircuitBreaker`.
    - `budget=None`: a `RetryBudget`.
    - `clock=None`: a `Clock` in place of the real one.
    """
    if len(fn) > 1:
        raise TypeError("retry_policy takes its options by name, as max_tries=3")
    return RetryPolicy(**options)(fn[0]) if fn else RetryPolicy(**options)


retry_policy.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        inspect.Parameter("fn", inspect.Parameter.POSITIONAL_ONLY, default=...),
        *(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value) for name, value in DEFAULTS.items()),
    ]
)


def policy_from(attribute: str) -> Callable[[Decoratable], Decoratable]:
    """Decorate a method with the policy that its instance holds in `attribute`, looked up at each call."""
    _validate.text("the attribute given to policy_from", attribute)

    def policy_of(args: Args) -> RetryPolicy:
        policy = getattr(args[0], attribute, None) if args else None
        if not isinstance(policy, RetryPolicy):
            found = type(policy).__name__ if args and hasattr(args[0], attribute) else "missing"
            raise TypeError(f"for policy_from, the instance's {attribute!r} must be a RetryPolicy, not {found}")
        return policy

    return lambda fn: through_descriptors(fn, functools.partial(with_policy_of_instance, policy_of))
