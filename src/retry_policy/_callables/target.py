"""What is called: its kind, its name and its parameters."""

import enum
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter
from types import CoroutineType, FunctionType, MethodType
from typing import Any, NamedTuple

from .._classify.verdict import Write
from .._events import Call
from .._runtime.names import full_name, without_partials
from .._scope import Scope
from . import bookmarks, streams
from .parameters import KEY_PARAMETER, Args, Kwargs, Parameters, parameters_of

Provider = Callable[[Call], object]


class Kind(enum.Enum):
    """What a policy can be applied to. The values are for error messages."""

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


class Target:
    """A callable. The HTTP integrations override what they know better."""

    __slots__ = ("_name", "_parameters", "defers", "fn", "kind")

    is_request = False  # whether a call is one HTTP request, rather than the user's code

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

    def look_through_wrappers(self) -> None:
        """A sync decorator around an async function, as SDKs have them, returns a coroutine when a loop is running."""
        wraps = self.kind is Kind.FUNCTION and hasattr(self.fn, "__wrapped__")
        if wraps and inspect.iscoroutinefunction(inspect.unwrap(self.fn)):
            self.defers = CoroutineType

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

    def destination(self, args: Args) -> str:
        """What stays the same even if a repeat of this call has other arguments."""
        return self.name

    def callers_key(self, args: Args, kwargs: Kwargs) -> Any:
        key = kwargs.get(KEY_PARAMETER)
        if key is None and args and self.declares(KEY_PARAMETER):
            key = dict(zip(self.parameters.positional, args, strict=False)).get(KEY_PARAMETER)
        if key is None and isinstance(self.fn, functools.partial):
            key = self.fn.keywords.get(KEY_PARAMETER)
        return key

    def with_key(self, args: Args, kwargs: Kwargs, key: str) -> tuple[Args, Kwargs]:
        """The arguments with the key among them, if the function takes one."""
        if not self.declares(KEY_PARAMETER):
            return args, kwargs
        parameters = self.parameters
        if KEY_PARAMETER in parameters.positional[: len(args)]:
            index = parameters.positional.index(KEY_PARAMETER)
            return (*args[:index], key, *args[index + 1 :]), kwargs
        if parameters.signature.parameters[KEY_PARAMETER].kind is Parameter.POSITIONAL_ONLY:
            skipped = parameters.positional[len(args) : parameters.positional.index(KEY_PARAMETER)]
            if not parameters.defaults.keys() >= set(skipped):
                return args, kwargs  # an argument is missing, which the function itself will say
            return (*args, *(parameters.defaults[name] for name in skipped), key), kwargs
        return args, kwargs | {KEY_PARAMETER: key}

    def streams(self, args: Args, kwargs: Kwargs) -> list[Any]:
        """The streams that are arguments of their own, or are inside an argument named `files`."""
        if isinstance(fn := self.fn, functools.partial):
            return Target(fn.func).streams(fn.args + args, fn.keywords | kwargs)
        if not (streams.any_stream(args, kwargs) or (args and self.declares(streams.FILES))):
            return []
        values: Iterable[Any] = (*self._without_own_stream(args), *kwargs.values())
        if streams.FILES in kwargs or self.declares(streams.FILES):
            values = streams.flatten(values)
        return [value for value in values if type(value) not in streams.non_stream_types and streams.is_stream(value)]

    def values(self, args: Args, kwargs: Kwargs) -> Iterable[Any]:
        """All that the call was given, at any depth of containers. A method's instance counts."""
        if isinstance(fn := self.fn, functools.partial):
            return Target(fn.func).values(fn.args + args, fn.keywords | kwargs)
        instance = () if type(fn) is FunctionType else (fn.__self__ if type(fn) is MethodType else fn,)
        if instance and streams.is_stream(instance[0]):
            instance = ()
        given = (*instance, *self._without_own_stream(args), *kwargs.values())
        return given if streams.SCALARS.issuperset(map(type, given)) else streams.flatten(given)

    def _without_own_stream(self, args: Args) -> Args:
        """A stream's own method is not an upload of it."""
        own = args and streams.is_stream(args[0]) and self.parameters.positional[:1] == ("self",)
        return args[1:] if own else args

    def mark(self, stream: Any, late: bool) -> bookmarks.Bookmark:
        return bookmarks.mark(stream, late)

    def check(self, options: Mapping[str, Any]) -> None:
        """Refuse options that make no sense here."""

    def idempotent(self, args: Args, option: bool | None) -> bool | None:
        """Whether this call may repeat an attempt that may have been applied. `None`: it depends on the failure."""
        return option

    def write(self, args: Args) -> Write | None:
        """The write that this call is, if that is known before it is made."""
        return None

    def provider(self, option: Provider | None, args: Args, around: tuple[Scope, ...]) -> Provider | None:
        return option

    def host(self, args: Args) -> str | None:
        return None

    def as_response(self, fake: Any, args: Args) -> Any:
        """A test's `FakeResponse`, in the form that this target's caller expects."""
        return fake

    def as_timeout(self, message: str, args: Args) -> BaseException:
        """The error that its caller would get for a lost reply."""
        return TimeoutError(message)


class Method(NamedTuple):
    """One that `policy_from` has decorated. Its policy is not known until there is an instance."""

    target: Target
    bind: Callable[[Args], object]  # applies the policy of the instance among these arguments


by_instance: dict[str, Method] = {}  # by `module:name`, for a replay to find
