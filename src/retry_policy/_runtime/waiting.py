"""Blocking and awaiting behind one interface.

Logic that may wait is written once, as a coroutine that does its waiting through a `Mode`. With `BLOCKING` such a
coroutine never suspends, so sync callers run it to its end with `complete`.
"""

import inspect
import math
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from . import loops
from .clock import REAL, Clock, VirtualClock

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")


def complete(steps: Coroutine[Any, Any, T]) -> T:
    try:
        steps.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking step tried to suspend")


class ThreadSignal:
    """A one-shot wake-up for a thread. Any thread may set it."""

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self) -> bool:
        try:
            self._lock.release()
        except RuntimeError:  # set twice
            pass
        return True

    def block(self, timeout: float) -> bool:
        return self._lock.acquire(timeout=-1 if timeout == math.inf else max(timeout, 0))

    async def wait(self, timeout: float = math.inf) -> None:
        self.block(timeout)


class TaskSignal:
    """A one-shot wake-up for a task. Any thread may set it."""

    __slots__ = ("_loop", "_set", "_thread", "_wait")

    def __init__(self) -> None:
        self._loop = loops.running()
        self._thread = threading.get_ident()
        self._wait, self._set = self._loop.event()

    def set(self) -> bool:
        """Returns False if the task's loop is gone."""
        try:
            here = loops.current() if threading.get_ident() == self._thread else None
            if here and here.key is self._loop.key:
                self._set()
            else:
                self._loop.from_thread(self._set)
        except RuntimeError:
            return False
        return True

    async def wait(self, timeout: float = math.inf) -> None:
        cancel = self._loop.later(timeout, self._set) if timeout < math.inf else None
        try:
            await self._wait()
        finally:
            if cancel:
                cancel()


Signal = ThreadSignal | TaskSignal


async def wait_for(signal: Signal, clock: Clock, timeout: float, real_timeout: float) -> None:
    """Wait for another caller. A fake clock can end the wait early; the real timeout keeps it from hanging."""
    if isinstance(clock, VirtualClock):
        with clock._blocked(timeout, signal.set):
            await signal.wait(real_timeout)
    else:
        await signal.wait(real_timeout)


async def nap(signal: Signal, clock: Clock, seconds: float) -> None:
    """Sleep, unless the signal comes first. A thread on a clock of the user's own can't be woken."""
    if clock is REAL:
        await signal.wait(seconds)
    elif isinstance(signal, TaskSignal):
        await _nap_in_a_task(signal, clock, seconds)
    elif isinstance(clock, VirtualClock):
        clock._nap(seconds, signal)
    else:
        clock.sleep(seconds)


async def _nap_in_a_task(signal: TaskSignal, clock: Clock, seconds: float) -> None:
    errors: list[Exception] = []

    async def sleep(seconds: float) -> None:
        try:
            await clock.asleep(seconds)
        except Exception as error:  # nobody awaits this task, so the sleeper raises it
            errors.append(error)

    cancel = loops.after(loops.running(), sleep, seconds, signal.set)
    try:
        await signal.wait()
    finally:
        cancel()
    if errors:
        raise errors.pop()


def start_timeout(clock: Clock, seconds: float) -> Callable[[BaseException | None], bool]:
    """Cancel the current task after `seconds`. The result ends that, and says whether it caused the given error."""
    loop = loops.running()
    cancel, leave = loop.cancel_scope()
    if clock is REAL:
        disarm = loop.later(seconds, cancel)
    elif isinstance(clock, VirtualClock):
        disarm = clock._watch(seconds, cancel)
    else:
        disarm = loops.after(loop, clock.asleep, seconds, cancel)

    def stop(error: BaseException | None) -> bool:
        disarm()
        return leave(error)

    return stop


in_other_threads: set[object] = set()  # work that tasks are waiting for. A fake clock does not run ahead of it


class Blocking:
    """The mode of sync calls: every wait blocks the thread, so its coroutines never suspend."""

    is_async, may_block = False, True
    signal: Callable[[], Signal] = ThreadSignal

    async def sleep(self, clock: Clock, seconds: float) -> None:
        clock.sleep(seconds)

    async def result(self, future: "Future[T]") -> T:
        return future.result()

    def finish(self, future: "Future[Any]") -> None:
        future.exception()

    async def resolve(self, value: Any) -> Any:
        if inspect.iscoroutine(value):
            value.close()
            raise TypeError("a sync call can't await the coroutine that its callback returned; use policy.acall")
        return value


class Awaiting:
    """The mode of async calls: every wait lets other tasks run."""

    is_async, may_block = True, False
    signal: Callable[[], Signal] = TaskSignal

    def sleep(self, clock: Clock, seconds: float) -> Awaitable[None]:
        return clock.asleep(seconds) if seconds > 0 or clock is REAL else self._yield(clock)

    async def _yield(self, clock: Clock) -> None:
        await clock.asleep(0.0)
        await REAL.asleep(0)  # whatever the clock did, other tasks get a turn

    async def result(self, future: "Future[T]") -> T:
        """Wait for another thread's work. It goes on even if the task is cancelled."""
        try:
            if not future.done():
                done = TaskSignal()
                future.add_done_callback(lambda _: done.set())
                in_other_threads.add(done)
                try:
                    await done.wait()
                finally:
                    in_other_threads.discard(done)
            return future.result()
        finally:
            del future  # an error's traceback would hold it in a cycle

    def finish(self, future: "Future[Any]") -> None:
        """See clean-up through, if the caller can still wait. A cancelled task can't."""

    async def resolve(self, value: Any) -> Any:
        return await value if inspect.isawaitable(value) else value


Mode = Blocking | Awaiting
BLOCKING = Blocking()
AWAITING = Awaiting()
