"""Where a guard's state lives: in memory or in a store, and apart for each clock."""

import functools
import json
import math
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from .. import _validate
from .._errors import StoreBusy, StoreError
from .._events import Call
from .._runtime.ambient import after_fork
from .._runtime.clock import REAL, Clock, VirtualClock
from .._runtime.logs import logger
from .._runtime.waiting import AWAITING, BLOCKING, Mode, complete
from .._storage import codec
from .._storage.store import KEEP, Change, Row, Space, Store, checked
from .._storage.writer import Writer

T = TypeVar("T")
GuardState = tuple[Any, ...]
Transition = Callable[..., tuple[GuardState, T]]

LONG_AGO = -1e18  # JSON has no infinity
_STORE_RETRY = 5.0  # seconds until a store that failed is tried again
_KEPT_FOR = 7 * 86400.0  # beyond the time that the guard itself looks back
_OTHER_CLOCKS = 16
_FIRST_SWEEP = 256  # tenants
_CLOCK_STEP = 1.0  # a store's time that goes back by more than this has been set back


class Outage:
    """Whether a store is down, for all the guards that use it. Only the first caller waits to find that out."""

    def __init__(self) -> None:
        self._next_look: float | None = None

    def begin(self, error: StoreError) -> None:
        if self._next_look is None:
            logger.warning("each limiter and breaker carries on in this process alone: %s", error)
        self._next_look = time.monotonic() + _STORE_RETRY

    def lasts(self, shared: "Shared") -> bool:
        if (next_look := self._next_look) is not None and (now := time.monotonic()) >= next_look:
            self._next_look = now + _STORE_RETRY
            look = shared.writer.submit("", lambda value, now: (KEEP, None))
            look.add_done_callback(functools.partial(self._end, shared.store))
        return self._next_look is not None

    def _end(self, store: Store, look: Future[None]) -> None:
        if look.exception() is None and self._next_look is not None:
            self._next_look = None
            logger.info("%r is shared again", store)


_outages: weakref.WeakKeyDictionary[Store, Outage] = weakref.WeakKeyDictionary()


class Shared:
    """A guard's place in a store."""

    def __init__(self, store: Store, space: str, memory: float, restored: Callable[[GuardState], GuardState]) -> None:
        self.restored = restored
        self.store = store
        self.space = Space(space)
        self.writer = Writer(store, self.space)
        self.ttl = memory + _KEPT_FOR
        self.outage = _outages.setdefault(store, Outage())


def identity(
    kind: str, name: object, store: object, memory: float, restored: Callable[[GuardState], GuardState] = tuple
) -> tuple[str | None, Shared | None]:
    """A guard's checked name, and its place in the store if it has one."""
    if name is None:
        if store is not None:
            raise ValueError("store needs a name too: processes find each other's state by it")
        return None, None
    name = _validate.text("name", name)
    return name, None if store is None else Shared(checked(store), f"{kind}/{name}", memory, restored)


class StateHolder:
    """One state and the steps that change it. With a store, `state` is the last one seen, and serves if it fails."""

    __slots__ = ("clock", "initial", "key", "lock", "offset", "shared", "state", "used")

    def __init__(self, initial: GuardState, clock: Clock, shared: Shared | None = None, key: str = "") -> None:
        self.state = self.initial = initial
        self.clock = clock
        self.shared = shared
        self.key = key + clock._id if isinstance(clock, VirtualClock) else key  # fake time stays out of real state
        self.offset = 0.0  # from the clock's monotonic time to the store's
        self.used = clock.monotonic()  # when a call last asked for it
        self.lock = threading.RLock()  # reentrant, as the collector may close a coroutine at any point

    def now(self) -> float:
        return self.clock.monotonic() + self.offset

    @property
    def is_on_real_time(self) -> bool:
        return self.clock is REAL

    @property
    def is_alone(self) -> bool:
        """Whether it has no store, or none that works."""
        return self.shared is None or self.shared.outage.lasts(self.shared)

    @property
    def usual_delay(self) -> float:
        """Of an update in the store."""
        delay = self.shared.writer.usual_time if self.shared and self.is_on_real_time else 0.0
        return delay if delay < math.inf else 0.0

    def local(self, step: Transition[T], *args: Any) -> T:
        now = self.clock.monotonic() + self.offset
        with self.lock:
            self.state, result = step(self.state, now, *args)
        return result

    async def run(self, mode: Mode, step: Transition[T], *args: Any, undo: Callable[[T], object] | None = None) -> T:
        """Take the step in the store if there is one. If the task is cancelled meanwhile, `undo` gets the result."""
        while (shared := self.shared) is not None and not self.is_alone:
            future = self._submit(shared, mode, step, args)
            try:
                self.state, self.offset, result = await mode.result(future)
            except StoreBusy:  # the others are alive, so this is no time to go on alone
                continue
            except StoreError as error:
                shared.outage.begin(error)
                break
            except BaseException:
                if undo is not None:
                    future.add_done_callback(lambda done: done.exception() or undo(done.result()[2]))
                raise
            return result
        return self.local(step, *args)

    def apply(self, step: Transition[T], *args: Any) -> T:
        return complete(self.run(BLOCKING, step, *args))

    def send(self, step: Transition[Any], *args: Any) -> None:
        """Take a step without waiting for the store. It still comes before this process's later ones."""
        if self.shared is None or self.is_alone:
            self.local(step, *args)
        else:
            self._submit(self.shared, AWAITING, step, args)

    def _submit(
        self, shared: Shared, mode: Mode, step: Transition[T], args: tuple[Any, ...]
    ) -> Future[tuple[GuardState, float, T]]:
        own_time = None if self.is_on_real_time else self.clock.time()

        def change(value: str | None, stores_time: float) -> tuple[Change, tuple[GuardState, float, T]]:
            def attempt(before: GuardState, written: float, skew: float) -> tuple[Change, tuple[GuardState, float, T]]:
                # If the store's clock has been set back, the state's own time carries on from where it was.
                was_set_back = own_time is None and stores_time + skew < written - _CLOCK_STEP
                skew = written - stores_time if was_set_back else skew
                now = own_time or stores_time + skew
                after, result = step(before, now, *args)
                outcome = after, now - self.clock.monotonic(), result
                if after is before and not was_set_back:
                    return KEEP, outcome
                return Row(codec.dumps({"state": after, "at": now, "skew": skew}), ttl=shared.ttl), outcome

            try:
                if not value:
                    return attempt(self.initial, LONG_AGO, 0.0)
                if isinstance(stored := json.loads(value), list):  # as 0.1.0 wrote it
                    return attempt(shared.restored(tuple(stored)), LONG_AGO, 0.0)
                return attempt(shared.restored(tuple(stored["state"])), stored["at"], stored["skew"])
            except (ValueError, TypeError, LookupError):  # damaged: start afresh rather than stop every caller
                return attempt(self.initial, LONG_AGO, 0.0)

        return shared.writer.submit(self.key, change, mode.may_block)


class Tenants(Generic[T]):
    """One thing for each tenant, in bounded memory: those that are idle are dropped."""

    def __init__(self, make: Callable[[str], T], is_idle: Callable[[T], bool]) -> None:
        self._make, self._is_idle = make, is_idle
        self.common = make("")
        self.known: dict[Hashable, T] = {}
        self._lock = threading.RLock()
        self._sweep_at = _FIRST_SWEEP

    def get(self, tenant: Hashable) -> T:
        if tenant is None:
            return self.common
        with self._lock:
            if (found := self.known.get(tenant)) is None:
                if len(self.known) >= self._sweep_at:
                    self.known = {name: each for name, each in self.known.items() if not self._is_idle(each)}
                    self._sweep_at = 2 * len(self.known) + _FIRST_SWEEP
                found = self.known[tenant] = self._make(str(tenant))
        return found

    def all(self) -> list[T]:
        with self._lock:
            return [self.common, *self.known.values()]


def tenant_of(call: Call, by: Callable[[Call], Hashable] | None, shared: Shared | None) -> Hashable:
    if by is None:
        return None
    tenant = by(call)
    if shared is not None:  # a credential stays out of the store
        return codec.digest(codec.canonical(tenant))
    if type(tenant) is not str and not isinstance(tenant, Hashable):
        raise _validate.wrong_type("the result of by", "hashable", tenant)
    return tenant


class PerClock(Generic[T]):
    """Times from one clock mean nothing on another, so a test's fake clock gets state of its own."""

    def __init__(self, make: Callable[[Clock], T]) -> None:
        self._make = make
        self.clear()
        _all.add(self)

    def clear(self) -> None:
        self.real = self._make(REAL)
        self._others: dict[int, tuple[Clock, T]] = {}
        self._lock = threading.RLock()

    def get(self, clock: Clock) -> T:
        if clock is REAL:
            return self.real
        with self._lock:
            known = self._others.pop(id(clock), None)
            entry = self._others[id(clock)] = known or (clock, self._make(clock))
            if len(self._others) > _OTHER_CLOCKS:
                del self._others[next(iter(self._others))]
        return entry[1]


_all: weakref.WeakSet[PerClock[Any]] = weakref.WeakSet()


@after_fork
def _forget_the_parents_waiters() -> None:
    for guard in list(_all):
        guard.clear()
