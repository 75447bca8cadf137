"""Finding the arguments that an attempt can use up: files, iterators and the like."""

import functools
import inspect
import io
import itertools
from collections.abc import AsyncIterator, Iterable, Iterator
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from .._classify import probe
from .._classify.responses import MAX_CACHED_TYPES
from .._runtime.names import without_partials

FILES = "files"  # the parameter in which requests and httpx take a dict of uploads
SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
CONTAINERS = (dict, list, tuple)
ITERATOR_MODULES = ("builtins", "itertools", "collections", "_collections", "_csv")
# Upload classes that only pass on a file's methods, and the attribute that holds the file.
_FILE_WRAPPERS = {"_TemporaryFileWrapper": "file", "UploadFile": "file", "FileStorage": "stream"}
# aiohttp's bodies, and the attributes that hold their parts. It closes the files among those once they are sent.
_BODY_HOLDERS = {"FormData": ("_fields", "_writer"), "MultipartWriter": ("_parts",), "Payload": ("_value",)}
_SIZE_PARAMETERS = ("size", "n", "amt", "length", "max_bytes", "num_bytes")
_MOST_HELD = 256  # values looked at in one attribute, which may be a cache of millions

non_stream_types: set[type] = set()


def is_stream(value: object) -> bool:
    kind: type = type(value)
    if kind in non_stream_types:
        return False
    if _is_stream_type(kind):
        return True
    if kind is functools.partial:  # not remembered, because another one may hold a stream
        return False
    if len(non_stream_types) >= MAX_CACHED_TYPES:
        non_stream_types.clear()
    non_stream_types.add(kind)
    return False


def has_stream(value: object) -> bool:
    if type(value) is functools.partial:
        return any_stream(value.args, value.keywords)
    return is_stream(value)


def any_stream(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    for value in args:
        if type(value) not in non_stream_types and has_stream(value):
            return True
    for name in kwargs:
        if name == FILES or (type(value := kwargs[name]) not in non_stream_types and has_stream(value)):
            return True
    return False


@functools.lru_cache(MAX_CACHED_TYPES)
def _is_stream_type(kind: Any) -> bool:
    if kind is itertools.cycle or kind is itertools.count:  # endless, so never spent
        return False
    if issubclass(kind, io.IOBase) or _file_attribute(kind):
        return True
    if issubclass(kind, Iterator | AsyncIterator):
        # A database cursor is mostly passed in to run a query, and a mock claims to be everything.
        return not (hasattr(kind, "execute") or kind.__module__ == "unittest.mock")
    if not hasattr(kind, "read"):
        return False
    if hasattr(kind, "seek"):
        return True
    # A client's read(path) is not a stream's read(size).
    code = getattr(kind.read, "__code__", None)
    return code is not None and code.co_argcount == 2 and code.co_varnames[1] in _SIZE_PARAMETERS


def _file_attribute(kind: type) -> str | None:
    return next((_FILE_WRAPPERS[base.__name__] for base in kind.__mro__ if base.__name__ in _FILE_WRAPPERS), None)


def unwrapped(stream: Any) -> Any:
    attribute = _file_attribute(type(stream))
    return stream if attribute is None else getattr(stream, attribute)


def flatten(values: Iterable[Any]) -> Iterator[Any]:
    """The values, with dicts, lists, tuples and forms replaced by what they hold, at any depth."""
    stack, seen = [values], set()
    while stack:
        for value in stack.pop():
            kind: Any = type(value)
            if kind in SCALARS:
                yield value
            elif issubclass(kind, CONTAINERS):
                if id(value) not in seen:
                    seen.add(id(value))
                    stack.append(tuple(dict.values(value) if isinstance(value, dict) else value))
            elif names := _parts_attributes(kind):
                stack.append([getattr(value, name, None) for name in names])
            else:
                yield value


@functools.lru_cache(MAX_CACHED_TYPES)
def _parts_attributes(kind: Any) -> tuple[str, ...]:
    names = (base.__name__ for base in kind.__mro__ if str(base.__module__).startswith("aiohttp."))
    return next(filter(None, map(_BODY_HOLDERS.get, names)), ())


def attributes(thing: Any) -> list[Any]:
    """The values that an object holds, or a bound method's object does. No property or other code of its is run."""
    if type(thing) is MethodType:
        thing = thing.__self__
    kind: Any = type(thing)
    if kind in SCALARS or issubclass(kind, type | ModuleType | FunctionType):
        return []
    values = []
    try:
        values.extend(object.__getattribute__(thing, "__dict__").values())
    except Exception:  # it has none
        pass
    for slot in _slots(kind):
        try:
            values.append(slot.__get__(thing))
        except AttributeError:  # not set
            pass
    return values


@functools.lru_cache(MAX_CACHED_TYPES)
def _slots(kind: Any) -> list[Any]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member for member in members if type(member) is MemberDescriptorType]


def held_by(thing: Any) -> Iterator[Any]:
    """The streams in an object's attributes, such as `self.file`, or in small containers there."""
    for attribute in attributes(thing):
        if type(attribute) in SCALARS or (type(attribute) in CONTAINERS and len(attribute) > _MOST_HELD):
            continue
        yield from filter(is_stream, itertools.islice(flatten([attribute]), _MOST_HELD))


def referred_to_by(fn: Any) -> list[Any]:
    """The streams that a function has from its closure, its defaults or its module, as `lambda: send(file)` does."""
    fn = without_partials(fn)
    if hasattr(fn, "__wrapped__"):
        fn = inspect.unwrap(fn)
    if type(fn) is not FunctionType or "seek" in (names := fn.__code__.co_names):  # then it looks after them itself
        return []
    values = [*map(fn.__globals__.get, names), *(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
    for cell in fn.__closure__ or ():
        values.append(probe.get(cell, "cell_contents"))
    return [value for value in values if type(value) not in non_stream_types and is_stream(value)]
