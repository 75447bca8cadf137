"""What is called: its kind, its name and its parameters."""

import enum
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter
from types import FunctionType, MethodType
from typing import Any

from . import _streams
from ._events import Call
from ._names import full_name, without_partials
from ._scope import Scope

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Provider = Callable[[Call], object]

KEY_PARAMETER = "idempotency_key"


class Kind(enum.Enum):
    FUNCTION = "a sync function"
    COROUTINE = "an async function"
    GENERATOR = "a generator"
    ASYNC_GENERATOR = "an async generator"
    BLOCK = "a sync block"
    ASYNC_BLOCK = "an async block"


ASYNC_KINDS = (Kind.COROUTINE, Kind.ASYNC_GENERATOR, Kind.ASYNC_BLOCK)
_FLAGS = {
    inspect.CO_COROUTINE: Kind.COROUTINE,
    inspect.CO_GENERATOR: Kind.GENERATOR,
    inspect.CO_ASYNC_GENERATOR: Kind.ASYNC_GENERATOR,
}
_ALL_FLAGS = sum(_FLAGS)


def kind_of(fn: Any) -> Kind:
    if type(fn) is FunctionType and not fn.__dict__:
        return _FLAGS.get(fn.__code__.co_flags & _ALL_FLAGS, Kind.FUNCTION)
    fn = without_partials(fn)
    for candidate in (fn, type(fn).__call__):
        if inspect.iscoroutinefunction(candidate):
            return Kind.COROUTINE
        if inspect.isgeneratorfunction(candidate):
            return Kind.GENERATOR
        if inspect.isasyncgenfunction(candidate):
            return Kind.ASYNC_GENERATOR
    return Kind.FUNCTION


def _anything(*args: Any, **kwargs: Any) -> None: ...


class Parameters:
    """A signature, laid out so that an ordinary call is bound without `Signature.bind`, which is slow."""

    def __init__(self, fn: Any) -> None:
        try:
            self.signature = inspect.signature(fn)
        except (TypeError, ValueError):  # some built-ins have none
            self.signature = inspect.signature(_anything)
        every = self.signature.parameters.values()
        self.positional = tuple(p.name for p in every if p.kind <= Parameter.POSITIONAL_OR_KEYWORD)
        self.named = frozenset(p.name for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        self.defaults = {p.name: p.default for p in every if p.default is not p.empty}
        self.defaults |= {p.name: () for p in every if p.kind is p.VAR_POSITIONAL}
        self.rest = next((p.name for p in every if p.kind is p.VAR_KEYWORD), "")

    def given(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """The arguments that were passed, by name. `**kwargs` is spread out unless a name would clash."""
        values = dict(zip(self.positional, args, strict=False), **kwargs)
        if len(values) == len(args) + len(kwargs) and kwargs.keys() <= self.named and not self.rest:
            return values
        values = self.signature.bind_partial(*args, **kwargs).arguments
        if self.signature.parameters.keys().isdisjoint(values.get(self.rest, ())):
            values.update(values.pop(self.rest, ()))
        return values

    def spread(self, values: Mapping[str, Any]) -> tuple[Args, Kwargs]:
        """The reverse of `given`. Raises TypeError if the values no longer fit."""
        known = self.signature.parameters
        bound = inspect.BoundArguments(self.signature, {n: values[n] for n in known if n in values})
        args, kwargs = bound.args, bound.kwargs | {name: value for name, value in values.items() if name not in known}
        filled_later = {KEY_PARAMETER: None} if KEY_PARAMETER in self.named - values.keys() else {}
        self.signature.bind(*args, **kwargs, **filled_later)
        return args, kwargs


_parameters: tuple[weakref.WeakKeyDictionary[Any, Parameters], ...] = tuple(weakref.WeakKeyDictionary() for _ in "fm")


def parameters_of(fn: Any) -> Parameters:
    is_method = type(fn) is MethodType
    function = fn.__func__ if is_method else fn
    if type(function) is not FunctionType:
        return Parameters(fn)
    if (found := _parameters[is_method].get(function)) is None:
        found = _parameters[is_method][function] = Parameters(fn)
    return found


class Target:
    """A callable. The HTTP integrations override what they know better."""

    __slots__ = ("_name", "_parameters", "defers", "fn", "kind")

    def __init__(self, fn: Callable[..., Any], kind: Kind | None = None, name: str | None = None) -> None:
        self.fn = fn
        self.kind = kind or kind_of(fn)
        self.defers: type | None = None  # the type of deferred work that this plain function is known to return
        self._name = name
        self._parameters: Parameters | None = None

    @property
    def name(self) -> str:
        if self._name is None:
            self._name = full_name(self.fn)
        return self._name

    @property
    def parameters(self) -> Parameters:
        self._parameters = self._parameters or parameters_of(self.fn)
        return self._parameters

    @property
    def is_awaited(self) -> bool:
        """Whether it is async, or is known to return its work undone."""
        return self.kind is Kind.COROUTINE or self.defers is not None

    def declares(self, name: str) -> bool:
        fn = self.fn
        if type(fn) is FunctionType and not fn.__dict__ and name not in fn.__code__.co_varnames:
            return False
        return name in self.parameters.named

    def arguments(self, args: Args, kwargs: Kwargs) -> Kwargs:
        if isinstance(fn := self.fn, functools.partial):  # what a partial has bound tells calls apart too
            return Target(fn.func).arguments(fn.args + args, fn.keywords | kwargs)
        parameters = self.parameters
        given = parameters.given(args, kwargs)
        return given | parameters.defaults | given if parameters.defaults else given

    def identity(self, args: Args, kwargs: Kwargs) -> list[Any]:
        """What is equal when an outer policy repeats this call."""
        return [self.name, *(part for pair in sorted(self.arguments(args, kwargs).items()) for part in pair)]

    def callers_key(self, args: Args, kwargs: Kwargs) -> Any:
        key = kwargs.get(KEY_PARAMETER)
        if key is None and args and self.declares(KEY_PARAMETER):
            key = dict(zip(self.parameters.positional, args, strict=False)).get(KEY_PARAMETER)
        if key is None and isinstance(self.fn, functools.partial):
            key = self.fn.keywords.get(KEY_PARAMETER)
        return key

    def with_key(self, args: Args, kwargs: Kwargs, key: str) -> tuple[Args, Kwargs] | None:
        """The arguments with the key among them, or `None` if the function does not take one."""
        if not self.declares(KEY_PARAMETER):
            return None
        parameters = self.parameters
        if KEY_PARAMETER in parameters.positional[: len(args)]:
            index = parameters.positional.index(KEY_PARAMETER)
            return (*args[:index], key, *args[index + 1 :]), kwargs
        if parameters.signature.parameters[KEY_PARAMETER].kind is Parameter.POSITIONAL_ONLY:
            skipped = parameters.positional[len(args) : parameters.positional.index(KEY_PARAMETER)]
            if not parameters.defaults.keys() >= set(skipped):
                return None  # an argument is missing, which the function itself will say
            return (*args, *(parameters.defaults[name] for name in skipped), key), kwargs
        return args, kwargs | {KEY_PARAMETER: key}

    def uploads(self, args: Args, kwargs: Kwargs, deep: bool) -> Iterable[Any]:
        """The streams among the arguments. Searching all containers is too slow for calls that succeed."""
        if isinstance(fn := self.fn, functools.partial):
            return Target(fn.func).uploads(fn.args + args, fn.keywords | kwargs, deep)
        if not (values := (*args, *kwargs.values()) if kwargs else args):
            return ()
        if deep or _streams.FILES in kwargs or self.declares(_streams.FILES):
            found = list(_streams.find(values))
        else:
            found = [value for value in values if type(value) not in _streams.inert and _streams.is_stream(value)]
        if found and args and found[0] is args[0] and self.parameters.positional[:1] == ("self",):
            del found[0]  # a stream's own method is not an upload of it
        return found

    def mark(self, stream: Any, late: bool) -> _streams.Rewind:
        return _streams.mark(stream, late)

    def check(self, options: Mapping[str, Any]) -> None:
        """Refuse options that make no sense here."""

    def idempotent(self, args: Args, option: bool | None) -> bool | None:
        return option

    def provider(self, option: Provider | None, args: Args, parent: Scope | None) -> Provider | None:
        return option

    def host(self, args: Args) -> str | None:
        return None
