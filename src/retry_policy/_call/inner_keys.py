"""Random keys under a keyed outer call: derived from the outer key, so that a retry or a replay gets them again.

    fingerprint = hash(the outer key, the inner call's name and arguments)
    key         = hash(fingerprint, 1), then 2 and so on for further calls with the same fingerprint

Stored calls depend on these formulas. An argument with no stable form enters the fingerprint by its type alone, so
within one process such arguments are compared as well, in case a retry makes its calls in another order.
"""

import itertools
import threading
from collections import Counter, OrderedDict
from collections.abc import Sequence
from types import FunctionType, MethodType
from typing import Any

from .. import _scope
from .._classify import probe
from .._classify.clients import is_client_class
from .._errors import UnmatchedWrite
from .._runtime.ambient import after_fork
from .._runtime.names import without_partials
from .._scope import APPLIED, CLEAR, IN_DOUBT, UNFINISHED, Scope, Standing
from .._storage import codec

_MOST_COMPARED = 256  # earlier calls that look alike. Past these a call counts as unmatched, which is always safe
_lock = threading.RLock()


class InnerKey:
    """One derived key, what tells a repeat of its call, and what has become of that call."""

    __slots__ = ("applied", "bucket", "destination", "fingerprint", "in_doubt", "key", "opaque", "unfinished")

    def __init__(self, destination: tuple[str, str], fingerprint: str, opaque: list[Any]) -> None:
        self.destination = destination  # the outer key, and the function or URL
        self.fingerprint = fingerprint
        self.opaque = opaque
        self.bucket = fingerprint, hash(tuple(map(_rough_hash, opaque)))
        self.key = ""
        self.unfinished = 0  # calls with this key that are running or parked
        self.applied = self.in_doubt = False

    @property
    def may_be_applied(self) -> bool:
        return self.applied or self.in_doubt or self.unfinished > 0

    def ended(self, standing: Standing) -> None:
        with _lock:
            self.unfinished -= standing is not UNFINISHED
            self.in_doubt |= standing is IN_DOUBT
            self.applied |= standing is APPLIED


class InnerKeys:
    """The keys derived inside one call: in its current attempt, and in earlier ones that await their repeat."""

    def __init__(self) -> None:
        self.current: dict[str, InnerKey] = {}
        # The earlier ones by bucket and by fingerprint, oldest first.
        self.earlier: dict[object, OrderedDict[InnerKey, None]] = {}
        self.unrepeated: dict[tuple[str, str], set[InnerKey]] = {}  # those that may have been applied, by destination
        # Kept only by the call whose key they are derived from.
        self.ordinals: Counter[str] = Counter()
        self.used: set[str] = set()

    def next_attempt(self) -> None:
        with _lock:
            for entry in reversed(self.current.values()):
                for index in (entry.bucket, entry.fingerprint):
                    alike = self.earlier.setdefault(index, OrderedDict())
                    alike[entry] = None
                    alike.move_to_end(entry, last=False)
                if entry.may_be_applied:
                    self.unrepeated.setdefault(entry.destination, set()).add(entry)
            self.current = {}

    def take(self, entry: InnerKey) -> bool:
        """Claim an earlier key for its repeat. False if another thread was quicker."""
        with _lock:
            if entry not in self.earlier[entry.bucket]:
                return False
            del self.earlier[entry.bucket][entry], self.earlier[entry.fingerprint][entry]
            self.unrepeated.get(entry.destination, set()).discard(entry)
            return True

    def standing(self) -> Standing:
        """Whether any call with one of these keys may yet be applied, or may have been."""
        with _lock:
            entries = list(itertools.chain(self.current.values(), *self.unrepeated.values()))
        if any(entry.unfinished for entry in entries):
            return UNFINISHED
        return IN_DOUBT if any(entry.may_be_applied for entry in entries) else CLEAR

    def settle_doubts(self, applied: bool) -> None:
        with _lock:
            for entry in itertools.chain(self.current.values(), *self.unrepeated.values()):
                entry.applied |= applied and entry.in_doubt
                entry.in_doubt = False
            for entries in self.unrepeated.values():
                entries -= {entry for entry in entries if not entry.may_be_applied}


def derive(scope: Scope, around: Sequence[Scope]) -> InnerKey:
    """The key for the call of `scope`. One of the calls `around` it has a key."""
    holder, target = _scope.key_holder(around), scope.target
    assert holder is not None
    opaque = [] if target.is_request else [_how_it_is_called(without_partials(target.fn))]
    identity = [codec.canonical(part, opaque) for part in target.identity(scope.args, scope.kwargs)]
    new = InnerKey((str(holder.key), target.destination(scope.args)), codec.digest([holder.key, identity]), opaque)

    # Any call out to the outermost keyed one may be the one that retries. Those beyond it keep nothing.
    outermost = max(index for index, outer in enumerate(around) if outer.key is not None)
    with _lock:
        for outer in around[: outermost + 1]:
            outer.inner_keys = outer.inner_keys or InnerKeys()
    logs: list[InnerKeys] = [outer.inner_keys for outer in around[: outermost + 1]]

    entry = _repeated(new, logs)
    with _lock:
        entry = entry or _unmatched(new, logs, holder.inner_keys)
        entry.unfinished += 1
        holder.inner_keys.used.add(entry.key)
        for log in logs:
            log.current[entry.key] = entry
    return entry


def _repeated(new: InnerKey, logs: list[InnerKeys]) -> InnerKey | None:
    for log in logs:
        for most in (1, _MOST_COMPARED):  # a retry nearly always makes its calls in the same order
            with _lock:
                candidates = list(itertools.islice(log.earlier.get(new.bucket, ()), most))
            for entry in candidates:  # outside the lock, as this runs the user's __eq__
                if _all_same(entry.opaque, new.opaque) and log.take(entry):
                    return entry
    return None


def _unmatched(new: InnerKey, logs: list[InnerKeys], holders: InnerKeys) -> InnerKey:
    if any(log.unrepeated.get(new.destination) for log in logs):
        raise UnmatchedWrite(
            "this call was not sent: it differs from one that an outer policy's last attempt made, and that may have "
            "been applied. Keep its arguments the same, or use idempotency_key=key_from_args(...) with an id"
        )
    for log in logs:
        if alike := log.earlier.get(new.fingerprint):
            # That call had no effect, and a replay in another process would give this one its key.
            log.take(unused := next(iter(alike)))
            new.key = unused.key
            return new
    while not new.key or new.key in holders.used:
        holders.ordinals[new.fingerprint] += 1
        new.key = codec.digest([new.fingerprint, holders.ordinals[new.fingerprint]])
    return logs[-1].current.get(new.key, new)  # there already if the holder itself has been called twice


class _Closure:
    """A function's variables as they stood at the call: lambdas made afresh in each attempt are told apart by them."""

    def __init__(self, fn: FunctionType) -> None:
        self.code = fn.__code__
        self.cells = [(cell, probe.get(cell, "cell_contents")) for cell in fn.__closure__ or ()]

    def same_as(self, other: "_Closure") -> bool:
        pairs = zip(self.cells, other.cells, strict=False)
        return self.code == other.code and all(a is b or _same(ours, theirs) for (a, ours), (b, theirs) in pairs)


def _how_it_is_called(fn: Any) -> Any:
    return _Closure(fn) if type(fn) is FunctionType else fn


def _rough_hash(value: Any) -> int:
    """Equal for values that are `_same`."""
    if type(value) is MethodType:
        return _rough_hash(value.__self__)
    try:
        return 0 if type(value) is _Closure or is_client_class(type(value)) else hash(value)
    except Exception:
        return 0


def _all_same(ours: list[Any], theirs: list[Any]) -> bool:
    return len(ours) == len(theirs) and all(map(_same, ours, theirs))


def _same(ours: Any, theirs: Any) -> bool:
    if ours is theirs:
        return True
    if type(ours) is not type(theirs):
        return False
    if type(ours) is _Closure:
        return ours.same_as(theirs)
    if type(ours) is MethodType:
        return _same(ours.__self__, theirs.__self__)
    try:
        return is_client_class(type(ours)) or bool(ours == theirs)
    except Exception:
        return False


@after_fork
def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()
