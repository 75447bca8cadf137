"""Taking a process's updates to a store: in order, and in batches.

One batch is under way at a time. Whatever arrives meanwhile goes in the next, and shares its commit or round trip.
"""

import math
import threading
import time
import weakref
from collections import deque
from concurrent.futures import Future
from typing import Any

from .._errors import StoreError
from .._runtime import interrupts, threads
from .._runtime.ambient import after_fork
from .store import KEEP, Change, Space, Step, Store, T

_LARGEST_BATCH = 500


class _Update:
    """One step on one row, and what has come of it."""

    __slots__ = ("error", "future", "key", "result", "step")

    def __init__(self, key: str, step: Step[Any]) -> None:
        self.key, self.step = key, step
        self.future: Future[Any] = Future()
        self.result: Any = None
        self.error: Exception | None = None


class _InTurn(list[_Update]):
    """The updates of one row, as a single step. One that raises fails alone."""

    def __call__(self, value: str | None, now: float) -> tuple[Change, None]:
        last: Change = KEEP
        for update in self:
            try:
                (change, update.result), update.error = update.step(value, now), None
            except Exception as error:
                interrupts.do_not_swallow(error)
                change, update.error = KEEP, error
            if change is not KEEP:
                last, value = change, None if change is None else change.value
        return last, None


class Writer:
    """The way to one space of a store."""

    def __init__(self, store: Store, space: Space) -> None:
        self.store, self.space = store, space
        self.usual_time = math.inf  # of a batch. It follows a store that gets slower only by degrees
        self._start_afresh()
        _writers.add(self)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()  # reentrant, as the collector may close a coroutine at any point
        self._waiting: deque[_Update] = deque()
        self._turn: object = None  # whose it is

    def submit(self, key: str, step: Step[T], may_block: bool = False) -> Future[T]:
        """A caller that `may_block` goes to the store itself if nobody else is there, which saves two thread hops."""
        update = _Update(key, step)
        if self.store._is_instant:
            self._apply([update])
            return update.future
        try:
            with self._lock:
                if self._turn is None:
                    self._turn = update
                if not (goes_itself := may_block and self._turn is update):
                    self._waiting.append(update)
            if goes_itself:
                self._apply([update])
        finally:
            if self._turn is update:
                self._pass_the_turn_on()
        return update.future

    def _pass_the_turn_on(self) -> None:
        with self._lock:
            self._turn = None
            if self._waiting:
                self._turn = threads.start(self._drain)

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._turn = None
                    return
                batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), _LARGEST_BATCH))]
            self._apply(batch)

    def _apply(self, batch: list[_Update]) -> None:
        steps: dict[str, _InTurn] = {}
        for update in batch:
            steps.setdefault(update.key, _InTurn()).append(update)
        began = time.monotonic()
        try:
            failures = self.store.update_many(self.space, steps)
            self.usual_time = min(time.monotonic() - began, 2 * self.usual_time + 0.001)
        except Exception as error:
            interrupts.do_not_swallow(error)
            failures = dict.fromkeys(steps, error)
        for update in batch:
            if (failure := failures.get(update.key)) is not None:
                # Each caller gets an error of its own. With no cause, it can't be taken for a write of the caller's.
                update.future.set_exception(self._copy_of(failure))
            elif update.error is not None:
                update.future.set_exception(update.error)
            else:
                update.future.set_result(update.result)

    def _copy_of(self, failure: Exception) -> StoreError:
        if isinstance(failure, StoreError):
            return type(failure)(str(failure))
        return StoreError(f"{self.store!r} raised {type(failure).__name__}")  # its text may hold a password


_writers: weakref.WeakSet[Writer] = weakref.WeakSet()


@after_fork
def _leave_the_parents_updates() -> None:
    for writer in list(_writers):
        writer._start_afresh()
