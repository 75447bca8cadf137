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

from .._callables.parameters import KEY_PARAMETER, Args, Kwargs, takes_anything
from .._callables.streams import CONTAINERS, FILES, any_stream, has_stream, non_stream_types
from .._callables.target import Kind, Target
from .._classify.bodies import STATUSES as BODY_STATUSES
from .._classify.responses import MAX_CACHED_TYPES, finished_types
from .._runtime.names import without_partials
from .._runtime.waiting import complete
from .._scope import active
from .binding import Binding, Unpack
from .functions import carry_on, dispatch, drive_async, next_step

_TEMPLATE = """\
def make(binding, fn, target):
    {async_}def wrapper({parameters}):
        setup = binding.setup
        if setup is None:
            setup = binding.make_setup()
        start = setup.start
        if {needs_a_run} or (started := start()) is None:
            return {begin}(binding.start(*binding.unpack([{values}])))
        outer = get_link()
        link = [outer, setup, started, {values}]
        try:
            token = set_link(link)
            value = {call}
        except BaseException as error:
            value = None
            if not (run := setup.resume(link)).catch(error):
                raise
        else:
            try:  # the commonest case of `setup.finish`, without the cost of calling it
                if outer is None and setup.is_plain and {not_deferred}(
                    not hasattr(value, "headers") or (getattr(value, "status_code", 0) or value.status) < 400
                ):
                    link.clear()
                    return value
            except Exception:
                pass
            run = setup.finish(link, value)
        finally:
            {leave}
        if run is None:
            if setup.has_hooks:
                {tell}
            return value
        value = token = None
        {carry_on}
    return wrapper
"""
_SYNC_PARTS = {
    "async_": "",
    "begin": "dispatch",
    "not_deferred": "type(value) in finished_types and ",
    "leave": "set_link(outer)",  # an interrupt may have come before there was a token
    "tell": "complete(setup.tell(link, value))",
    "carry_on": "return carry_on(run)",
}
_ASYNC_PARTS = {
    "async_": "async ",
    "begin": "await drive_async",
    "not_deferred": "",
    "leave": """\
try:
                reset_link(token)
            except (ValueError, NameError):  # the collector is closing it from another context, or an interrupt came
                pass""",
    "tell": "await setup.tell(link, value)",
    # The loop of `drive_async`. Awaiting that would add a frame, and so a tenth, to what each waiting call holds.
    "carry_on": """\
while await run.advance(sleep=False):
            try:
                await next_step(run)
            except BaseException as error:
                run.abandon(error)
                raise
        return run.outcome()""",
}


class _Omitted:
    """Stands for every default. A record must know which arguments were passed, so the real ones can't be used."""

    def __repr__(self) -> str:
        return "<default>"


_OMITTED = _Omitted()
_NO_KEYWORDS: Kwargs = {}  # shared, as a call's arguments are never changed in place
_CONTAINERS = frozenset(CONTAINERS)
_serial = itertools.count(1)


_without_files: dict[int, CodeType] = {}  # by id, as hashing code is slow


def _has_uploads(fn: Any, args: Args, kwargs: Kwargs) -> bool:
    if type(fn) not in non_stream_types and has_stream(fn):
        return True
    for value in args:
        kind = type(value)
        if kind not in non_stream_types and has_stream(value):
            return True
        if kind in _CONTAINERS and id(getattr(fn, "__code__", None)) not in _without_files and _takes_files(fn):
            return True
    return any_stream((), kwargs) if kwargs else False


def _takes_files(fn: Any) -> bool:
    if Target(without_partials(fn)).declares(FILES):
        return True
    code = getattr(fn, "__code__", None)
    if type(code) is CodeType and not code.co_flags & inspect.CO_VARARGS:  # a decorator's code serves many functions
        if len(_without_files) >= MAX_CACHED_TYPES:
            _without_files.clear()
        _without_files[id(code)] = code
    return False


_GLOBALS = {
    "__name__": __name__,
    "BODY_STATUSES": BODY_STATUSES,
    "CoroutineType": CoroutineType,
    "any_stream": any_stream,
    "carry_on": carry_on,
    "complete": complete,
    "dispatch": dispatch,
    "drive_async": drive_async,
    "finished_types": finished_types,
    "get_link": active.get,
    "has_stream": has_stream,
    "has_uploads": _has_uploads,
    "isawaitable": inspect.isawaitable,
    "non_stream_types": non_stream_types,
    "next_step": next_step,
    "omitted": _OMITTED,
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
def _compiled(shape: _Shape, is_async: bool) -> Callable[..., FunctionType]:
    parts = shape._asdict() | (_ASYNC_PARTS if is_async else _SYNC_PARTS)
    source, filename = _TEMPLATE.format(**parts), f"<retry_policy wrapper {next(_serial)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename  # for tracebacks
    made: dict[str, Any] = {}
    exec(compile(source, filename, "exec"), _GLOBALS, made)
    return made["make"]  # type: ignore[no-any-return]


def _make(binding: Binding, shape: _Shape, unpack: Unpack, fn: Any = None, target: Any = None) -> FunctionType:
    binding.unpack = unpack
    return _compiled(shape, binding.mode.is_async)(binding, fn, target)


def _awaited(call: str, binding: Binding) -> str:
    fn = binding.target.fn
    if not binding.mode.is_async:
        return call
    if type(fn) is FunctionType and fn.__code__.co_flags & inspect.CO_COROUTINE:
        return f"await {call}"
    return f"await value if type(value := {call}) is CoroutineType or isawaitable(value) else value"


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
        kwargs = values[-1] if self.has_kwargs else _NO_KEYWORDS
        for index in range(given, self.named):
            if values[index] is not _OMITTED:
                kwargs = kwargs | {self.names[index]: values[index]}
        return target, args, kwargs


def for_function(binding: Binding) -> Callable[..., Any]:
    fn = binding.target.fn
    signature = _Signature(fn if type(fn) is FunctionType else takes_anything)
    # The policy may fill in the key, so a call that leaves it out must get as far as the wrapper.
    if any(name == KEY_PARAMETER or keyword.iskeyword(name) or not name.isidentifier() for name in signature.names):
        signature = _Signature(takes_anything)
    shape = signature.shape()
    shape = shape._replace(call=_awaited(shape.call, binding))
    wrapper = _make(binding, shape, functools.partial(signature.unpack, binding.target), fn)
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

    values = "fn, args, kwargs"
    shape = _Shape(values, values, _awaited("fn(*args, **kwargs)", binding), f"has_uploads({values})")
    return _make(binding, shape, unpack)


def for_requests(binding: Binding, parameters: str, status: str) -> Callable[..., Any]:
    """For a transport. `status` is the attribute of its responses, and its target is a `Requests`."""
    target: Any = binding.target
    wait = "await " if binding.mode.is_async else ""
    call = f"{wait}target.peek(value) if (value := {wait}fn({parameters})).{status} in BODY_STATUSES else value"
    # A write inside another call may get a key from it, and has to tell it what happened.
    needs_a_run = "not target.is_simple(request) or (get_link() is not None and target.write([request]))"
    shape = _Shape(parameters, parameters, call, needs_a_run)
    return _make(binding, shape, lambda values: (target, tuple(values), _NO_KEYWORDS), target.send, target)
