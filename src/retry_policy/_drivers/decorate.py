"""Picking the driver for a callable, and keeping the callable's looks."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from .._call.run import Run
from .._callables.parameters import Args, Kwargs
from .._callables.target import Kind, Method, Target, by_instance, kind_of
from .._options.plan import Plan
from .._runtime.names import full_name
from . import generators
from .binding import Binding
from .wrapper import for_function

Wrap = Callable[[Any], Any]

# What `@contextmanager` and its twin return is told by its code.
_CONTEXT_MANAGERS: dict[object, Any] = {
    make(print).__code__: make  # type: ignore[arg-type]
    for make in (contextlib.contextmanager, contextlib.asynccontextmanager)
}


def through_descriptors(thing: Any, wrap: Wrap) -> Any:
    """Apply `wrap` to the functions inside descriptors and context managers, which are built anew around them."""

    def inside(inner: Any) -> Any:
        return inner and through_descriptors(inner, wrap)

    if isinstance(thing, classmethod | staticmethod):
        return type(thing)(inside(thing.__func__))
    if isinstance(thing, property):
        return type(thing)(inside(thing.fget), inside(thing.fset), inside(thing.fdel), thing.__doc__)
    if isinstance(thing, functools.cached_property):
        return type(thing)(inside(thing.func))
    if isinstance(thing, functools.partialmethod):
        return type(thing)(inside(thing.func), *thing.args, **thing.keywords)
    if isinstance(thing, functools.singledispatchmethod):
        raise TypeError("put the policy below singledispatchmethod, on each implementation")
    if isinstance(thing, type):
        raise TypeError(
            f"a policy can't decorate the class {thing.__name__}: decorate its methods, "
            "or, if it is an error to retry, pass it as retry_on="
        )
    if not callable(thing):
        raise TypeError(
            f"a policy decorates a callable, not {type(thing).__name__}; options go by name, as max_tries=3"
        )
    if inspect.isfunction(thing) and (make := _CONTEXT_MANAGERS.get(thing.__code__)):
        return make(inside(thing.__wrapped__))  # type: ignore[attr-defined]
    return wrap(thing)


def wrap_generator(kind: Kind, start: Callable[[Args, Kwargs], Run]) -> Callable[..., Any]:
    make = generators.wrap if kind is Kind.GENERATOR else generators.wrap_async
    return make(lambda *args, **kwargs: (start(args, kwargs), None))


def decorate(policy: Callable[[Any], Any], declared: Plan, fn: Any) -> Any:
    binding = Binding(declared, target := Target(fn))
    if target.kind in (Kind.FUNCTION, Kind.COROUTINE):
        wrapper = for_function(binding)
    else:
        wrapper = wrap_generator(target.kind, functools.partial(binding.start, target))
    if isinstance(fn, functools.partial | MethodType) or not hasattr(type(fn), "__get__"):
        return _Unbinding(wrapper, policy, fn)
    for name in ("cache_clear", "cache_info"):  # lru_cache keeps these on its class
        if hasattr(fn, name):
            setattr(wrapper, name, getattr(fn, name))
    return functools.wraps(fn)(wrapper)


class _Unbinding(functools.partial[Any]):
    """A decorated partial, bound method or callable object: it pickles, keeps its attributes, and takes no `self`.

    It is a partial because `inspect` sees through those to an async or generator function.
    """

    _recipe: tuple[Any, tuple[Any]]

    def __new__(cls, wrapper: Any, policy: Any, fn: Any) -> "_Unbinding":
        self = super().__new__(cls, functools.update_wrapper(wrapper, fn, updated=()))
        self._recipe = policy, (fn,)
        functools.update_wrapper(self, fn, updated=())
        return self

    def __get__(self, instance: object, owner: object = None) -> "_Unbinding":
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._recipe[1][0], name)

    def __reduce__(self) -> Any:
        return self._recipe

    def __repr__(self) -> str:
        return f"<{Target(self._recipe[1][0]).name} with {self._recipe[0]!r}>"


def with_policy_of_instance(policy_of: Callable[[Args], Any], fn: Any) -> Any:
    """A method whose policy is looked up at each call."""
    kind = kind_of(fn)
    target = Target(fn, kind)
    by_instance[full_name(fn, ":")] = Method(target, lambda args: Binding(policy_of(args)._declared, target))

    def method(*args: Any, **kwargs: Any) -> Any:
        return policy_of(args).call(fn, *args, **kwargs)

    async def async_method(*args: Any, **kwargs: Any) -> Any:
        return await policy_of(args).acall(fn, *args, **kwargs)

    def start(args: Args, kwargs: Kwargs) -> Run:
        return Binding(policy_of(args)._declared, target).start(target, args, kwargs)

    wrapper = {Kind.FUNCTION: method, Kind.COROUTINE: async_method}.get(kind) or wrap_generator(kind, start)
    return functools.wraps(fn)(wrapper)
