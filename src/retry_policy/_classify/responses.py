"""What a response says, whether it was returned or raised."""

import functools
import inspect
import re
from collections.abc import Coroutine
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from .._runtime import interrupts
from .._runtime.clock import Clock
from .._runtime.waiting import Mode
from . import hints, probe, proxies, tables
from .verdict import FAILED, LOST, NOT_APPLIED, Verdict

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
    for base in kind.__mro__:
        if probe.package(base.__module__) in tables.SERVER_PACKAGES or base.__module__.startswith(
            tables.SERVER_MODULES
        ):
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


def read(source: Any, status: int, clock: Clock, verdict: Verdict) -> None:
    verdict.status = status
    verdict.host = host_of(source)
    headers = probe.headers(probe.first(source, tables.HEADER_PATHS))
    hint = hints.retry_after(headers, clock.time())
    transient = status in (408, 429) or status >= 500
    throttled = status == 429 or probe.get(source, "response", "Error", "Code") in tables.AWS_THROTTLES

    body = probe.body(source) if status in tables.BODY_STATUSES else ""
    if status == 409:
        transient = bool(re.match(tables.KEY_IN_USE, body))
    elif status in (403, 429):
        if re.search(tables.SPENT_QUOTA, body):
            transient = throttled = False
        else:
            spent, reset = hints.allowance(headers, clock.time())
            said = re.search(tables.THROTTLED_403, body)
            throttled = throttled or spent or hint is not None or bool(said)
            if throttled and hint is None:
                hint = reset or (tables.SECONDARY_LIMIT_WAIT if said and said[1] else None)

    transient = transient or throttled
    for name in tables.SHOULD_RETRY_HEADERS:
        if status >= 400 and (advice := headers.get(name, "").strip().lower()) in ("true", "false"):
            transient = advice == "true"

    if throttled or (400 <= status < 500 and not transient):  # not a 409 for a key in use: that one is being applied
        verdict.effect = NOT_APPLIED
    elif status == 503:
        verdict.effect = LOST if proxies.may_have_passed_on(headers, body) else NOT_APPLIED
    else:
        verdict.effect = LOST if status in tables.LOST_REPLY_STATUSES else FAILED
    verdict.transient, verdict.throttled, verdict.hint = transient, throttled, hint or None


def host_of(source: Any) -> str | None:
    return probe.host(probe.get(probe.first(source, tables.REQUEST_PATHS), "url") or probe.get(source, "url"))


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
