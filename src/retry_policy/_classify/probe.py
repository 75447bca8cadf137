"""Looking at other people's objects without raising, hanging or reading from the network."""

import itertools
from collections import deque
from collections.abc import Iterable
from typing import Any

from .._runtime import interrupts
from .hints import MAX_LENGTH

MAX_HEADERS = 256
MAX_BODY = 8192
_MOST_ITEMS = 64  # of one dict or list in a body
_BODY_ATTRIBUTES = ("_content", "_body", "content", "body", "_data", "message", "code", "type", "_retry_policy_body")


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


def as_status(value: object) -> int | None:
    return int(value) if isinstance(value, int) and 100 <= value <= 599 else None


def headers(source: Any) -> dict[str, str]:
    """Names in lower case, and repeated headers joined with commas."""
    found: dict[str, str] = {}
    if source is None:
        return found
    try:
        for pair in itertools.islice(source if isinstance(source, list | tuple) else source.items(), MAX_HEADERS):
            name, value = (part.decode("latin-1") if isinstance(part, bytes) else str(part) for part in pair)
            name = name.strip().lower()
            if len(value) <= MAX_LENGTH:
                found[name] = f"{found[name]},{value}" if found.get(name, value) != value else value
    except Exception:
        pass
    return found


def as_text(value: Any) -> str:
    """The start of a body in whatever form it was kept: bytes, text, or the dicts and lists that it was parsed into."""
    if isinstance(value, bytes | str):
        return value[:MAX_BODY].decode("latin-1") if isinstance(value, bytes) else value[:MAX_BODY]
    parts, todo, room = [], deque([("", value)]), MAX_BODY
    while todo and room > 0:
        name, item = todo.popleft()
        room -= 8
        if type(item) is dict:
            todo.extend(itertools.islice(item.items(), _MOST_ITEMS))
        elif type(item) in (list, tuple):
            todo.extend((name, each) for each in item[:_MOST_ITEMS])
        elif isinstance(item, bytes | str | float) or (type(item) is int and item.bit_length() < 64):
            text = as_text(item) if isinstance(item, bytes | str) else item
            parts.append(f'"{as_text(name)}": "{text}"' if type(name) is str else f'"{text}"')
            room -= len(parts[-1])
    return ", ".join(parts)


def body(thing: Any) -> str:
    """Only what is in the object's own dict is read, so that looking never reads from the network."""
    holders = get(thing, "__dict__"), get(thing, "response", "__dict__")
    return " ".join(filter(None, (as_text(get(holder, name)) for holder in holders for name in _BODY_ATTRIBUTES)))


def host(url: Any) -> str | None:
    try:
        if not url:
            return None
        from urllib.parse import urlsplit  # slow to load, but whoever has a URL has loaded it

        return urlsplit(str(url)).hostname
    except Exception:
        return None
