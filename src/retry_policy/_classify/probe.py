"""Looking at other people's objects without raising, hanging or reading from the network."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

from .._runtime import interrupts
from . import tables
from .hints import MAX_LENGTH

MAX_HEADERS = 256
MAX_BODY = 8192


def get(thing: Any, *path: str) -> Any:
    try:
        for step in path:
            thing = thing.get(step) if type(thing) is dict else getattr(thing, step, None)
    except Exception as error:
        interrupts.do_not_swallow(error)
        return None
    return thing


def first(thing: Any, paths: Iterable[tuple[str, ...]]) -> Any:
    for path in paths:
        if (found := get(thing, *path)) is not None:
            return found
    return None


@functools.lru_cache(1024)
def package(module: object) -> str:
    top = str(module).partition(".")[0]
    return tables.ALIASES.get(top, top)


def as_status(value: object) -> int | None:
    return int(value) if isinstance(value, int) and 100 <= value <= 599 else None


def headers(source: Any) -> dict[str, str]:
    """Names in lower case, and repeated headers joined with commas."""
    found: dict[str, str] = {}
    try:
        for pair in itertools.islice(source if isinstance(source, list | tuple) else source.items(), MAX_HEADERS):
            name, value = (part.decode("latin-1") if isinstance(part, bytes) else str(part) for part in pair)
            name = name.strip().lower()
            if len(value) <= MAX_LENGTH:
                found[name] = f"{found[name]},{value}" if found.get(name, value) != value else value
    except Exception:
        pass
    return found


def body(thing: Any) -> str:
    """The start of whatever body or error code the client has already loaded."""
    parts = []
    for holder in (thing, get(thing, "response")):
        loaded = get(holder, "__dict__")
        for name in tables.BODY_ATTRIBUTES:
            value = get(loaded, name)
            if type(value) is dict:
                value = " ".join(item[:MAX_BODY] for item in value.values() if type(item) is str)
            if isinstance(value, bytes | str):
                parts.append(value[:MAX_BODY].decode("latin-1") if isinstance(value, bytes) else value[:MAX_BODY])
    return " ".join(parts)


def host(url: Any) -> str | None:
    try:
        if not url:
            return None
        from urllib.parse import urlsplit  # slow to load, but whoever has a URL has loaded it

        return urlsplit(str(url)).hostname
    except Exception:
        return None
