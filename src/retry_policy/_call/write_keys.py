"""Whether a write would go out with the same key if its call were repeated."""

import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from .. import _scope
from .._callables import streams
from .._classify import probe
from .._classify.verdict import Write
from .._runtime.names import without_partials
from .._scope import Scope

NONE = sys.maxsize  # the place of no call at all

_RANDOM_UUID = r"(?<![0-9a-f])[0-9a-f]{8}-?[0-9a-f]{4}-?4[0-9a-f]{3}-?[89ab][0-9a-f]{3}-?[0-9a-f]{12}(?![0-9a-f])"
_LONGEST_KEY = 512  # longer text is not searched for a key


def first_that_must_not_repeat(write: Write, scopes: Sequence[Scope], key_used: bool, start: int = 0) -> int:
    """The place of the first of these calls, from `start` outwards, whose repeat would not key this write alike."""
    if write.ignores_our_key:
        return 0
    # A call's key is for that call to answer for. A request's key may be just the header that is in question.
    own_keys = {uuid for scope in scopes if not scope.target.is_request for uuid in _random_uuids(scope.key)}
    if random := set(_random_uuids(write.key)) - own_keys:
        # A random key lasts only for the calls that were given it. Any other made it, and would make a new one.
        return next((place for place in range(start, len(scopes)) if not random <= _given_uuids(scopes[place])), NONE)
    return NONE if write.key or key_used else 0


def used_a_key(scopes: Sequence[Scope]) -> bool:
    """Whether the call of the first scope has read a key in this attempt, or has one among its arguments."""
    scope = scopes[0]
    if scope.key_used or scope.target.callers_key(scope.args, scope.kwargs) is not None:
        return True
    holder = _scope.key_holder(scopes)
    values = (*scope.args, *scope.kwargs.values())
    return holder is not None and any(type(value) is str and value == holder.key for value in values)


def _random_uuids(value: object) -> list[str]:
    if isinstance(value, bytes):
        value = value[: _LONGEST_KEY + 1].decode("latin-1")
    elif type(value).__module__ == "uuid":
        value = str(value)
    if not isinstance(value, str) or not 32 <= len(value) <= _LONGEST_KEY:
        return []
    return [found.replace("-", "") for found in re.findall(_RANDOM_UUID, value.lower())]


def _given_uuids(scope: Scope) -> set[str]:
    if scope.given_uuids is None:
        scope.given_uuids = {uuid for value in _given_values(scope) for uuid in _random_uuids(value)}
    return scope.given_uuids


def _given_values(scope: Scope) -> Iterator[Any]:
    """The arguments, what their containers hold, and their attributes, such as `order.key` or `order.payment.key`."""
    target = scope.target
    if "uuid4" in (probe.get(inspect.unwrap(without_partials(target.fn)), "__code__", "co_names") or ()):
        # It makes UUIDs, and may have put one into a dict or an object that it was given.
        yield from (*scope.args, *scope.kwargs.values())
        return
    for value in target.values(scope.args, scope.kwargs):
        yield value
        for attribute in streams.attributes(value):
            yield attribute
            yield from streams.attributes(attribute)
