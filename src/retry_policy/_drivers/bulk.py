"""The drivers for `map` and `amap`."""

import contextvars
import dataclasses
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable
from typing import Any

from .._call.run import Run
from .._events import Failure, Outcome
from .._runtime import interrupts, loops
from .._runtime.logs import printable
from .._runtime.tasks import Tasks
from .binding import Binding
from .functions import NeedsALoop, drive, drive_async, refuse_async_work

# How far, per worker, the work may run ahead of the oldest unfinished item, so one backoff does not stall the rest.
LOOKAHEAD = 8


class _Row:
    """One item's call, and how its ending becomes an `Outcome`."""

    def __init__(self, binding: Binding, item: Any) -> None:
        self.item = item
        self.run: Run = binding.start(binding.target, (item,), {})
        self.run.on_failure = (failures := list[Failure]()).append
        self.failures = failures

    def returned(self, value: Any) -> Outcome[Any, Any]:
        ok = not self.failures
        return Outcome(self.item, ok, value, None if ok else self.failures.pop())

    def raised(self, error: Exception) -> Outcome[Any, Any]:
        interrupts.do_not_swallow(error)
        # The row's own error may be bad input that was refused before any attempt, or come from the fallback.
        known = self.failures.pop() if self.failures else self._refused(error)
        return Outcome(self.item, False, None, dataclasses.replace(known, error=error))

    def _refused(self, error: Exception) -> Failure:
        plan, name = self.run.plan, self.run.target.name
        if plan.logger is not None:  # nothing is raised, so this could otherwise pass for a row that the server refused
            plan.logger.warning(
                "%s: a row ended in %s; see outcome.failure.error", printable(name), type(error).__name__
            )
        return Failure(name, "final", ())


def _one(binding: Binding, item: Any) -> Outcome[Any, Any]:
    row = _Row(binding, item)
    try:
        return row.returned(drive(row.run, refuse_async_work))
    except NeedsALoop:
        raise
    except Exception as error:
        return row.raised(error)


def each(binding: Binding, items: Iterable[Any], concurrency: int) -> Generator[Any, None, None]:
    if concurrency == 1:
        for item in items:
            yield _one(binding, item)
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    pool = ThreadPoolExecutor(concurrency, "retry_policy-map")
    started: deque[Future[Outcome[Any, Any]]] = deque()
    source, broken = iter(items), None
    try:
        while True:
            try:
                item = next(source)
            except StopIteration:
                break
            except Exception as error:  # rows that are under way are still reported
                broken = error
                break
            started.append(pool.submit(contextvars.copy_context().run, _one, binding, item))
            while started and (started[0].done() or len(started) >= concurrency * LOOKAHEAD):
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
    if broken is not None:
        raise broken


class _Workers:
    """Tasks that take rows in order, and exist only while there are rows to take."""

    def __init__(self, binding: Binding, most: int) -> None:
        self._binding, self._most = binding, most
        self._todo: deque[tuple[Any, list[Any]]] = deque()
        self._tasks = Tasks()

    def add(self, item: Any) -> list[Any]:
        """Returns the box that the row's outcome will be put in."""
        self._todo.append((item, box := list[Any]()))
        if len(self._tasks) < self._most:
            self._tasks.start(self._work)
        return box

    async def _work(self) -> None:
        while self._todo:
            item, box = self._todo.popleft()
            try:
                box.append(await _one_async(self._binding, item))
            except BaseException as error:
                box.append(error)
                if self._tasks.is_cancelled or loops.running().cancellations():
                    raise
            self._tasks.tell_of_progress()

    async def result(self, box: list[Any]) -> Outcome[Any, Any]:
        while not box:
            await self._tasks.progress()
        if isinstance(box[0], BaseException):
            raise box.pop()
        return box[0]  # type: ignore[no-any-return]

    def cancel(self) -> None:
        self._todo.clear()
        self._tasks.cancel()


async def _one_async(binding: Binding, item: Any) -> Outcome[Any, Any]:
    row = _Row(binding, item)
    try:
        return row.returned(await drive_async(row.run))
    except Exception as error:
        return row.raised(error)


async def each_async(
    binding: Binding, items: Iterable[Any] | AsyncIterable[Any], concurrency: int
) -> AsyncGenerator[Any, None]:
    is_async = isinstance(items, AsyncIterable)
    source: Any = aiter(items) if isinstance(items, AsyncIterable) else iter(items)
    workers, broken = _Workers(binding, concurrency), None
    started: deque[list[Any]] = deque()
    try:
        while True:
            try:
                item = await anext(source) if is_async else next(source)
            except (StopIteration, StopAsyncIteration):
                break
            except Exception as error:
                broken = error
                break
            if concurrency == 1:
                yield await _one_async(binding, item)
                continue
            started.append(workers.add(item))
            while started and (started[0] or len(started) >= concurrency * LOOKAHEAD):
                yield await workers.result(started.popleft())
        while started:
            yield await workers.result(started.popleft())
    finally:
        workers.cancel()
    if broken is not None:
        raise broken
