"""Telling a response from any other value, and letting go of one."""

import functools
import inspect
from collections.abc import Coroutine
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from .._runtime import interrupts
from .._runtime.waiting import Mode
from . import clients, probe

MAX_CACHED_TYPES = 2048
_DEFERRED = (GeneratorType, AsyncGeneratorType, Coroutine)

plain_types: set[type] = set()  # types whose instances are never a response and never deferred work
finished_types: set[type] = set()  # types whose instances are never deferred work


def is_deferred(value: object) -> bool:
    """Whether the real work has yet to start, and may still fail."""
    if type(value) is GeneratorType:
        return inspect.getgeneratorstate(value) == inspect.GEN_CREATED
    return issubclass(type(value), _DEFERRED)


@functools.lru_cache(MAX_CACHED_TYPES)
def _never_a_response(kind: Any) -> bool:
    if any(clients.family_in(base.__module__).serves for base in kind.__mro__):
        return True
    return not (kind.__dictoffset__ or hasattr(kind, "headers") or hasattr(kind, "__getattr__"))


def status_of(value: object) -> int | None:
    """The status, if the value is a response. Remembers the type for the fast path."""
    kind: Any = type(value)
    if kind in plain_types:
        return None
    if kind not in finished_types and not issubclass(type(value), _DEFERRED):
        if len(finished_types) >= MAX_CACHED_TYPES:
            finished_types.clear()
            plain_types.clear()
        if _never_a_response(kind):
            plain_types.add(kind)
        finished_types.add(kind)
        if kind in plain_types:
            return None
    if probe.get(value, "headers") is None:
        return None
    return probe.as_status(probe.get(value, "status_code")) or probe.as_status(probe.get(value, "status"))


async def release(response: Any, mode: Mode) -> None:
    """Hand a discarded response's connection back to its pool. Clients differ in which method works."""
    for name in ("aclose", "release", "close")[0 if mode.is_async else 1 :]:
        if await _call(response, name, mode):
            break
    await _call(response, "release_conn", mode)


async def _call(response: Any, name: str, mode: Mode) -> bool:
    try:
        if (method := getattr(response, name, None)) is not None:
            await mode.resolve(method())
    except Exception as error:
        interrupts.do_not_swallow(error)
        return False
    return method is not None
