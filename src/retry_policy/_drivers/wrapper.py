"""The function that callers call. It makes the first attempt itself, and builds a `Run` only if that is needed.

It is made from one template, for sync and async alike, with the same parameters as the function that it wraps:
packing them into `*args` and `**kwargs` would cost as much as all the rest.
"""

import functools
import inspect
import itertools
import keyword
import linecache
from collections.abc import Callable, Sequence
from types import CodeType, CoroutineType, FunctionType
from typing import Any, NamedTuple

from .._callables.parameters import KEY_PARAMETER, Args, Kwargs
from .._callables.streams import CONTAINERS, FILES, any_stream, has_stream, non_stream_types
from .._callables.target import Kind, Target
from .._classify.responses import is_deferred, object_types, plain_types, status_of
from .._scope import Link, active
from .binding import Binding, Unpack
from .functions import carry_on, dispatch, drive_async

_TEMPLATE = """\
def make(binding, unpack, fn, is_unusual):
    {async_}def wrapper({parameters}):
        setup = binding.setup or binding.make_setup(unpack)
        if {needs_a_run} or (started := setup.start()) is None:
            return {begin}(binding.start(*unpack([{values}])))
        link = [get_link(), setup, started, {values}]
        token = set_link(link)
        try:
            value = {call}
        except BaseException as error:
            value = None
            if not (run := setup.resume(link)).catch(error):
                raise
        else:
            try:
                fine = type(value) in plain_types or (type(value) in object_types and (
                    not hasattr(value, "headers")
                    or (link[0] is None and (getattr(value, "status_code", 0) or value.status) < 400)
                ))
            except Exception:
                fine = False
            if fine or is_simple_success(value, link):
                if link[0] is None and setup.guards is None:
                    link.clear()
                else:
                    setup.succeeded(link)
                return value
            run, value = setup.resume(link, value), None
        finally:
            try:
                reset_link(token)
            except ValueError:  # the collector is closing this coroutine, from another context
                pass
        token = None
        return {carry_on}(run)
    return wrapper
"""
_OMITTED = object()  # every default. A record must know which arguments were passed, so the real ones can't be used
_serial = itertools.count(1)


def _is_simple_success(value: Any, link: Link) -> bool:
    """A response inside another call is not simple: it may show a write that the outer call must not repeat."""
    if (status := status_of(value)) is None:
        return not is_deferred(value)
    return status < 400 and link[0] is None


_GLOBALS = {
    "__name__": __name__,
    "CoroutineType": CoroutineType,
    "any_stream": any_stream,
    "carry_on": carry_on,
    "dispatch": dispatch,
    "drive_async": drive_async,
    "get_link": active.get,
    "has_stream": has_stream,
    "is_simple_success": _is_simple_success,
    "isawaitable": inspect.isawaitable,
    "non_stream_types": non_stream_types,
    "object_types": object_types,
    "omitted": _OMITTED,
    "plain_types": plain_types,
    "reset_link": active.reset,
    "set_link": active.set,
}


class _Shape(NamedTuple):
    """The parts of the template that depend on the function's parameters."""

    parameters: str
    values: str
    call: str
    needs_a_run: str


@functools.lru_cache(512)
def _compiled(shape: _Shape, is_async: bool, surely_awaitable: bool) -> Callable[..., FunctionType]:
    parts = shape._asdict() | {"async_": "", "begin": "dispatch", "carry_on": "carry_on"}
    if is_async:
        parts |= {"async_": "async ", "begin": "await drive_async", "carry_on": "await drive_async"}
        parts["call"] = f"await {shape.call}"
        if not surely_awaitable:
            parts["call"] = (
                f"await value if type(value := {shape.call}) is CoroutineType or isawaitable(value) else value"
            )
    source, filename = _TEMPLATE.format(**parts), f"<retry_policy wrapper {next(_serial)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename  # for tracebacks
    made: dict[str, Any] = {}
    exec(compile(source, filename, "exec"), _GLOBALS, made)
    return made["make"]  # type: ignore[no-any-return]


def _make(binding: Binding, shape: _Shape, unpack: Unpack, is_unusual: Any = None) -> FunctionType:
    fn = binding.target.fn
    is_async_def = type(fn) is FunctionType and bool(fn.__code__.co_flags & inspect.CO_COROUTINE)
    return _compiled(shape, binding.mode.is_async, is_async_def)(binding, unpack, fn, is_unusual)


class _Signature:
    """A function's parameters, in the order of its code object: positional, keyword-only, `*args`, `**kwargs`."""

    def __init__(self, fn: Any) -> None:
        code: CodeType = fn.__code__
        self.positional_only = code.co_posonlyargcount
        self.positional = code.co_argcount
        self.named = code.co_argcount + code.co_kwonlyargcount
        self.has_args = bool(code.co_flags & inspect.CO_VARARGS)
        self.has_kwargs = bool(code.co_flags & inspect.CO_VARKEYWORDS)
        self.names = code.co_varnames[: self.named + self.has_args + self.has_kwargs]
        self.required = self.positional - len(fn.__defaults__ or ())
        self.optional_keywords = tuple(fn.__kwdefaults__ or ())

    def shape(self) -> _Shape:
        """The parameters are numbered, so that functions which differ only in their names share one shape."""
        named = [f"p{index}" for index in range(self.named)]
        parameters, arguments = [], []
        checks = [f"(type({each}) not in non_stream_types and has_stream({each}))" for each in named]
        for index, each in enumerate(named[: self.positional]):
            parameters += [each, "/"] if index + 1 == self.positional_only else [each]
            default = f"fn.__defaults__[{index - self.positional}] if {each} is omitted else "
            arguments.append(each if index < self.required else default + each)
        if self.has_args:
            parameters.append("*args")
            arguments.append("*args")
        elif self.named > self.positional:
            parameters.append("*")
        for each, name in zip(named[self.positional :], self.names[self.positional :], strict=False):
            parameters.append(each)
            default = f"fn.__kwdefaults__[{name!r}] if {each} is omitted else "
            arguments.append(f"{name}={default if name in self.optional_keywords else ''}{each}")
        if self.has_kwargs:
            parameters.append("**kwargs")
            arguments.append("**kwargs")
        if self.has_args or self.has_kwargs:
            checks.append(f"any_stream({'args' if self.has_args else '()'}, {'kwargs' if self.has_kwargs else '{}'})")
        values = [*named, *["args"] * self.has_args, *["kwargs"] * self.has_kwargs]
        call = f"fn({', '.join(arguments)})"
        return _Shape(", ".join(parameters), ", ".join(values), call, " or ".join(checks) or "False")

    def unpack(self, target: Target, values: Sequence[Any]) -> tuple[Target, Args, Kwargs]:
        given = 0  # from the first omitted argument on, the rest must go by name
        while given < self.positional and values[given] is not _OMITTED:
            given += 1
        args = (*values[:given], *values[self.named]) if self.has_args else tuple(values[:given])
        kwargs = dict(values[-1]) if self.has_kwargs else {}
        for index in range(given, self.named):
            if values[index] is not _OMITTED:
                kwargs[self.names[index]] = values[index]
        return target, args, kwargs


def _takes_anything(*args: Any, **kwargs: Any) -> None: ...


def for_function(binding: Binding) -> Callable[..., Any]:
    fn = binding.target.fn
    signature = _Signature(fn if type(fn) is FunctionType else _takes_anything)
    # The policy may fill in the key, so a call that leaves it out must get as far as the wrapper.
    if any(name == KEY_PARAMETER or keyword.iskeyword(name) or not name.isidentifier() for name in signature.names):
        signature = _Signature(_takes_anything)
    wrapper = _make(binding, signature.shape(), functools.partial(signature.unpack, binding.target))
    code = wrapper.__code__
    # The template's own variables are renamed too, as they could clash with the parameters.
    own_names = (f"<{name}>" for name in code.co_varnames[len(signature.names) :])
    wrapper.__code__ = code.replace(co_varnames=(*signature.names, *own_names))
    wrapper.__defaults__ = (_OMITTED,) * (signature.positional - signature.required) or None
    wrapper.__kwdefaults__ = dict.fromkeys(signature.optional_keywords, _OMITTED) or None
    return wrapper


def for_call(binding: Binding) -> Callable[[Any, Args, Kwargs], Any]:
    """For `policy.call` and `policy.acall`."""
    kind = Kind.COROUTINE if binding.mode.is_async else None

    def unpack(values: Sequence[Any]) -> tuple[Target, Args, Kwargs]:
        fn, args, kwargs = values
        if not callable(fn):
            raise TypeError("the first argument must be the function to call")
        return Target(fn, kind), args, kwargs

    values = "work, args, kwargs"
    return _make(
        binding, _Shape(values, values, "work(*args, **kwargs)", f"is_unusual({values})"), unpack, _has_uploads
    )


def _has_uploads(fn: Any, args: Args, kwargs: Kwargs) -> bool:
    if type(fn) not in non_stream_types and has_stream(fn):
        return True
    for value in args:
        if type(value) in CONTAINERS and type(fn) is FunctionType and FILES in fn.__code__.co_varnames:
            return True
        if type(value) not in non_stream_types and has_stream(value):
            return True
    return bool(kwargs) and any_stream((), kwargs)


def for_requests(binding: Binding, needs_a_run: Callable[[Any], bool]) -> Callable[..., Any]:
    """For a transport, whose first argument is the request."""
    target = binding.target
    shape = _Shape("request, *rest", "request, rest", "fn(request, *rest)", "is_unusual(request)")
    return _make(binding, shape, lambda values: (target, (values[0], *values[1]), {}), needs_a_run)
