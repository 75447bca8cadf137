"""Where a guard's state lives: in memory or in a store, and apart for each clock."""

import json
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from .. import _validate
from .._errors import StoreError
from .._runtime.ambient import after_fork
from .._runtime.clock import REAL, Clock, VirtualClock
from .._runtime.logs import logger
from .._runtime.waiting import BLOCKING, Mode, complete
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


class Shared:
    """A guard's place in a store."""

    def __init__(self, store: Store, space: str, memory: float) -> None:
        self.store = store
        self.space = Space(space)
        self.writer = Writer(store, self.space)
        self.ttl = memory + _KEPT_FOR
        self.down_until = 0.0


def identity(kind: str, name: object, store: object, memory: float) -> tuple[str | None, Shared | None]:
    """A guard's checked name, and its place in the store if it has one."""
    if name is None:
        if store is not None:
            raise ValueError("store needs a name too: processes find each other's state by it")
        return None, None
    name = _validate.text("name", name)
    return name, None if store is None else Shared(checked(store), f"{kind}/{name}", memory)


class StateHolder:
    """One state and the steps that change it. With a store, `state` is the last one seen, and serves if it fails."""

    __slots__ = ("clock", "initial", "key", "lock", "offset", "shared", "state")

    def __init__(self, initial: GuardState, clock: Clock, shared: Shared | None = None, key: str = "") -> None:
        self.state = self.initial = initial
        self.clock = clock
        self.shared = shared
        self.key = key + clock._id if isinstance(clock, VirtualClock) else key  # fake time stays out of real state
        self.offset = 0.0  # from the clock's monotonic time to the store's
        self.lock = threading.RLock()  # reentrant, as the collector may close a coroutine at any point

    def now(self) -> float:
        return self.clock.monotonic() + self.offset

    def local(self, step: Transition[T], *args: Any) -> T:
        now = self.clock.monotonic() + self.offset
        with self.lock:
            self.state, result = step(self.state, now, *args)
        return result

    async def run(self, mode: Mode, step: Transition[T], *args: Any, undo: Callable[[T], object] | None = None) -> T:
        """Take the step in the store if there is one. If the task is cancelled meanwhile, `undo` gets the result."""
        shared = self.shared
        if shared is None or time.monotonic() < shared.down_until:
            return self.local(step, *args)
        future = self._submit(shared, mode, step, args)
        try:
            self.state, now, result = await mode.result(future)
        except StoreError as error:
            if not shared.down_until:
                logger.warning("%r carries on in this process alone: %s", shared.space.name, error)
            shared.down_until = time.monotonic() + _STORE_RETRY
            return self.local(step, *args)
        except BaseException:
            if undo is not None:
                future.add_done_callback(lambda done: done.exception() or undo(done.result()[2]))
            raise
        if shared.down_until:
            shared.down_until = 0.0
            logger.info("%r is shared again", shared.space.name)
        self.offset = now - self.clock.monotonic()
        return result

    def apply(self, step: Transition[T], *args: Any) -> T:
        return complete(self.run(BLOCKING, step, *args))

    def clean_up(self, mode: Mode, step: Transition[Any], *args: Any) -> None:
        """Take a step for a caller that may no longer be able to wait."""
        if mode.may_block or self.shared is None or time.monotonic() < self.shared.down_until:
            self.apply(step, *args)
        else:
            self._submit(self.shared, mode, step, args)

    def _submit(
        self, shared: Shared, mode: Mode, step: Transition[T], args: tuple[Any, ...]
    ) -> Future[tuple[GuardState, float, T]]:
        own_time = None if self.clock is REAL else self.clock.time()

        def change(value: str | None, now: float) -> tuple[Change, tuple[GuardState, float, T]]:
            now = own_time or now
            try:
                after, result = step(before := tuple(json.loads(value)) if value else self.initial, now, *args)
            except (ValueError, TypeError, IndexError):  # damaged: start afresh rather than stop every caller
                after, result = step(before := self.initial, now, *args)
            return KEEP if after is before else Row(codec.dumps(after), ttl=shared.ttl), (after, now, result)

        return shared.writer.submit(self.key, change, mode.may_block)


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
