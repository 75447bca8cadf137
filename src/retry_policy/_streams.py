"""Arguments that an attempt uses up: put them back for the next one, or say that it can't be done."""

import functools
import inspect
import io
import operator
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any

# Puts one argument back as it was, and says whether that worked.
Rewind = Callable[[], bool]

FILES = "files"  # the parameter in which requests and httpx take a dict of uploads
MAX_CACHED_TYPES = 2048
_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_CONTAINERS = (dict, list, tuple)
_ITERATOR_MODULES = ("builtins", "itertools", "collections", "_collections", "_csv")
# Upload classes that only pass on a file's methods, and the attribute that holds the file.
_FILE_WRAPPERS = {"_TemporaryFileWrapper": "file", "UploadFile": "file", "FileStorage": "stream"}
_SIZE_PARAMETERS = ("size", "n", "amt", "length", "max_bytes", "num_bytes")

inert: set[type] = set()  # types known not to be streams


def is_stream(value: object) -> bool:
    kind: type = type(value)
    if kind in inert:
        return False
    if _is_stream_type(kind):
        return True
    if kind is functools.partial:  # it may hold one
        return False
    if len(inert) >= MAX_CACHED_TYPES:
        inert.clear()
    inert.add(kind)
    return False


def has_stream(value: object) -> bool:
    if type(value) is functools.partial:
        return any(map(is_stream, (*value.args, *value.keywords.values()))) or FILES in value.keywords
    return is_stream(value)


@functools.lru_cache(MAX_CACHED_TYPES)
def _is_stream_type(kind: Any) -> bool:
    if issubclass(kind, io.IOBase) or _held_file(kind):
        return True
    if issubclass(kind, Iterator | AsyncIterator) and kind.__module__ in _ITERATOR_MODULES:
        return True
    if not hasattr(kind, "read"):
        return False
    if hasattr(kind, "seek"):
        return True
    # A client's read(path) is not a stream's read(size).
    code = getattr(kind.read, "__code__", None)
    return code is not None and code.co_argcount == 2 and code.co_varnames[1] in _SIZE_PARAMETERS


def _held_file(kind: type) -> str | None:
    return next((_FILE_WRAPPERS[base.__name__] for base in kind.__mro__ if base.__name__ in _FILE_WRAPPERS), None)


def never() -> bool:
    return False


def mark(stream: Any, late: bool) -> Rewind:
    """Note where a stream stands. If an attempt has run already (`late`), only its very start can be trusted."""
    try:
        if inspect.isgenerator(stream):
            return lambda: inspect.getgeneratorstate(stream) == inspect.GEN_CREATED
        if inspect.isasyncgen(stream):
            return functools.partial(_unstarted, stream)
        if type(stream).__module__ in _ITERATOR_MODULES:
            left = -1 if late else operator.length_hint(stream, -1)
            return lambda: 0 <= left == operator.length_hint(stream)
        if held := _held_file(type(stream)):
            stream = getattr(stream, held)
        output = isinstance(stream, io.IOBase) and not stream.readable()
        if output and (late or not stream.seekable() or stream in (sys.__stdout__, sys.__stderr__)):
            return lambda: True
        if inspect.iscoroutinefunction(stream.seek) or not getattr(stream, "seekable", lambda: True)():
            return never
        position = stream.tell()
        size = _size(stream, position) if isinstance(stream, io.IOBase) and stream.writable() else None
    except Exception:
        return never
    return never if late and position else functools.partial(_seek, stream, position, size)


def _size(stream: Any, position: int) -> int:
    size = stream.seek(0, io.SEEK_END)
    stream.seek(position)
    return int(size)


def _unstarted(generator: Any) -> bool:
    frame = generator.ag_frame
    if hasattr(generator, "ag_suspended"):
        return frame is not None and not generator.ag_suspended and not generator.ag_running
    import dis  # Python 3.11 can only tell from the instruction that the frame stands at

    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RETURN_GENERATOR"


def _seek(stream: Any, position: int, size: int | None) -> bool:
    try:
        if size is not None and _size(stream, stream.tell()) != size:
            return False  # it has been written to, perhaps by other calls
        if size is not None and not stream.readable():
            return bool(stream.tell() == position)
        stream.seek(position)
    except Exception:
        return False
    return True


def find(values: Iterable[Any]) -> Iterator[Any]:
    """Every stream among the values, at any depth of dicts, lists and tuples."""
    stack, seen = [values], set()
    while stack:
        for value in stack.pop():
            if type(value) in _SCALARS or id(value) in seen:
                continue
            if isinstance(value, _CONTAINERS):
                seen.add(id(value))
                stack.append(tuple(dict.values(value) if isinstance(value, dict) else value))
            elif is_stream(value):
                yield value
