"""Giving an inner call the same key when an outer policy repeats it."""

import threading
from collections import deque
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from .. import _codec
from .._classify import probe, tables
from .._errors import RetryPolicyError
from .._names import without_partials
from .._scope import Issued, Scope, enclosing, keyed

_lock = threading.RLock()


class _Closure:
    """A function's variables as they stood at the call: lambdas made afresh in each attempt are told apart by them."""

    def __init__(self, fn: FunctionType) -> None:
        self.code = fn.__code__
        self.cells = [(cell, probe.get(cell, "cell_contents")) for cell in fn.__closure__ or ()]


def _is_client(kind: type) -> bool:
    """A client is how a call is made, not what it does."""
    names = (base.__name__ for base in kind.__mro__ if probe.package(base.__module__) in tables.CLIENTS)
    return any(name.endswith(tables.CLIENT_CLASS_ENDINGS) for name in names)


def _same(ours: Any, theirs: Any) -> bool | None:
    """`None` if it can't be told, as for an object with no equality of its own that may have been built again."""
    if type(ours) is not type(theirs):
        return ours is theirs
    if type(ours) is list:
        answers = {_same(*pair) for pair in zip(ours, theirs, strict=True)} if len(ours) == len(theirs) else {False}
        return False if False in answers else None if None in answers else True
    if type(ours) is _Closure:
        moved = [(a, b) for (cell, a), (other, b) in zip(ours.cells, theirs.cells, strict=False) if cell is not other]
        return ours.code == theirs.code and _same([a for a, _ in moved], [b for _, b in moved])
    if type(ours) is MethodType:
        return _same(ours.__self__, theirs.__self__)
    if ours is theirs or _is_client(type(ours)):
        return True
    try:
        return None if probe.get(type(ours), "__eq__") is object.__eq__ else bool(ours == theirs)
    except Exception:
        return None


def issue(parent: Scope, fn: Any, identity: list[Any], provide: Callable[[], str] | None) -> Issued:
    """Key an inner call: as before if it is a repeat, else by `provide`, or without that from the outer call's key."""
    fn = without_partials(fn)
    outer = keyed(parent)
    opaque: list[Any] = [_Closure(fn) if type(fn) is FunctionType else fn]
    fingerprint = _codec.digest([outer and outer.key, [_codec.canonical(part, opaque) for part in identity]])
    entry = _repeat(parent, fingerprint, opaque) or Issued(fingerprint, opaque, provide() if provide else "")
    with _lock:
        if outer is not None:
            # Derived keys repeat even in another process. Ordinals keep equal calls in one attempt apart.
            used = outer.derived = outer.derived or {}
            while not entry.key:
                used[fingerprint] = ordinal = used.get(fingerprint, 0) + 1
                if (key := _codec.digest([fingerprint, ordinal])) not in used:
                    entry.key = key
            used[entry.key] = 0
        for scope in enclosing(parent):
            scope.issued = scope.issued or {}
            scope.issued[entry] = None
    return entry


def _repeat(parent: Scope, fingerprint: str, opaque: list[Any]) -> Issued | None:
    unsure = False
    for scope in enclosing(parent):
        spare, index = (scope.spare or {}).get(fingerprint, deque()), 0
        # The user's __eq__ can't run under the lock, so another thread may take an entry meanwhile.
        while True:
            with _lock:
                if index >= len(spare):
                    break
                entry = spare[index]
            same = _same(entry.opaque, opaque)
            with _lock:
                if index >= len(spare) or spare[index] is not entry:
                    index = 0
                elif same:
                    del spare[index]
                    return entry
                else:
                    index, unsure = index + 1, unsure or (same is None and entry.applied)
    if unsure:
        raise RetryPolicyError(
            "this call may repeat one that an outer policy's last attempt made, but an object among its arguments is "
            "a different one, so it could get the wrong key: use idempotency_key=key_from_args(...) with an id"
        )
    return None


def succeeded(scope: Scope, entry: Issued | None) -> None:
    """Only a keyed outer call remembers the keys of inner calls that succeeded."""
    if keyed(scope.parent) is None:
        with _lock:
            for outer in enclosing(scope.parent):
                for done in (entry, *(scope.issued or () if scope.key else ())):
                    if done and outer.issued:
                        outer.issued.pop(done, None)


def next_attempt(scope: Scope) -> None:
    with _lock:
        spare = scope.spare = scope.spare or {}
        for entry in reversed(scope.issued or {}):
            spare.setdefault(entry.fingerprint, deque()).appendleft(entry)
        scope.issued = None
