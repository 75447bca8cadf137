"""The few things that differ between asyncio and trio. Neither is imported until the program uses it."""

import contextvars
import sys
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

Job = Callable[[], Coroutine[Any, Any, None]]
Cancel = Callable[[], object]

# These turn their own cancellation into a TimeoutError, which is then an ordinary failure.
_TIMEOUT_MODULES = ("asyncio.", "anyio.", "aiohttp.", "async_timeout", "retry_policy.")
_tasks: set[object] = set()  # asyncio holds its tasks only weakly


class Asyncio:
    """A running asyncio loop. `key` tells one loop from another."""

    __slots__ = ("key",)

    def __init__(self, loop: Any) -> None:
        self.key = loop

    def sleep(self, seconds: float) -> Awaitable[None]:
        sleeping: Awaitable[None] = sys.modules["asyncio"].sleep(seconds)
        return sleeping

    def event(self) -> tuple[Callable[[], Awaitable[Any]], Callable[[], None]]:
        """A one-shot event, as its `wait` and its `set`."""
        future = self.key.create_future()
        return (lambda: future), (lambda: None if future.done() else future.set_result(None))

    def is_closed(self) -> bool:
        return bool(self.key.is_closed())

    def has_stopped(self) -> bool:
        return not self.key.is_running()

    def from_thread(self, callback: Callable[[], object]) -> None:
        self.key.call_soon_threadsafe(callback)

    def spawn(self, job: Job) -> Cancel:
        task = self.key.create_task(job())
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)
        return task.cancel  # type: ignore[no-any-return]

    def later(self, seconds: float, callback: Callable[[], object]) -> Cancel:
        return self.key.call_later(seconds, callback).cancel  # type: ignore[no-any-return]

    def cancel_scope(self) -> tuple[Cancel, Callable[[BaseException | None], bool]]:
        """Returns `cancel`, and `leave(error)`, which says whether `error` is this scope's own cancellation."""
        asyncio = sys.modules["asyncio"]
        task = asyncio.current_task()
        before, cancelled = task.cancelling(), False

        def cancel() -> None:
            nonlocal cancelled
            cancelled = task.cancel()

        def leave(error: BaseException | None) -> bool:
            return cancelled and task.uncancel() <= before and isinstance(error, asyncio.CancelledError)

        return cancel, leave

    def task(self) -> object:
        return sys.modules["asyncio"].current_task()

    def cancellations(self) -> int:
        task = sys.modules["asyncio"].current_task()
        return task.cancelling() if task else 0

    def buried_cancellation(self, chain: list[BaseException], before: int) -> BaseException | None:
        """The task's cancellation, if clean-up replaced it with another error during this attempt."""
        for index, link in enumerate(chain[1:]):
            if isinstance(link, sys.modules["asyncio"].CancelledError) and not _is_timeout(chain[index]):
                return link if self.cancellations() > before else None
        return None


def _is_timeout(error: BaseException) -> bool:
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    module = trace.tb_frame.f_globals.get("__name__", "") if trace else __name__  # ours may not have been raised yet
    return isinstance(error, TimeoutError) and module.startswith(_TIMEOUT_MODULES)


class Trio:
    """A running trio loop, with the same methods."""

    __slots__ = ("key", "trio")

    def __init__(self, trio: Any) -> None:
        self.trio = trio
        self.key = trio.lowlevel.current_trio_token()

    def sleep(self, seconds: float) -> Awaitable[None]:
        return self.trio.sleep(seconds)  # type: ignore[no-any-return]

    def event(self) -> tuple[Callable[[], Awaitable[Any]], Callable[[], None]]:
        event = self.trio.Event()
        return event.wait, event.set

    def is_closed(self) -> bool:
        return False  # trio never leaves a task behind

    has_stopped = is_closed

    def from_thread(self, callback: Callable[[], object]) -> None:
        self.key.run_sync_soon(callback)

    def spawn(self, job: Job) -> Cancel:
        # A nursery can't stay open across a generator's yield, so the task gets a scope of its own.
        scope = self.trio.CancelScope()

        async def scoped() -> None:
            with scope:
                await job()

        self.trio.lowlevel.spawn_system_task(scoped, context=contextvars.copy_context())
        return scope.cancel  # type: ignore[no-any-return]

    def later(self, seconds: float, callback: Callable[[], object]) -> Cancel:
        return after(self, self.sleep, seconds, callback)

    def cancel_scope(self) -> tuple[Cancel, Callable[[BaseException | None], bool]]:
        scope = self.trio.CancelScope().__enter__()

        def leave(error: BaseException | None) -> bool:
            return scope.__exit__(None if error is None else type(error), error, None) and error is not None

        return scope.cancel, leave

    def task(self) -> object:
        return self.trio.lowlevel.current_task()

    def cancellations(self) -> int:
        return 0

    def buried_cancellation(self, chain: list[BaseException], before: int) -> BaseException | None:
        if self.trio.current_effective_deadline() != float("-inf"):
            return None
        return next((link for link in chain if isinstance(link, self.trio.Cancelled)), None)


Loop = Asyncio | Trio


def after(loop: Loop, sleep: Callable[[float], Awaitable[None]], seconds: float, then: Callable[[], object]) -> Cancel:
    async def job() -> None:
        await sleep(seconds)
        then()

    return loop.spawn(job)


def current() -> Loop | None:
    """The event loop that is running in this thread."""
    try:  # each question is asked in the form that does not raise, as this is on the path of every guarded call
        if (trio := sys.modules.get("trio")) and _in_a_trio_task(trio):
            return Trio(trio)
    except AttributeError:  # another thread is still importing it
        pass
    try:
        loop = asyncio._get_running_loop() if (asyncio := sys.modules.get("asyncio")) else None
    except AttributeError:
        return None
    return None if loop is None else Asyncio(loop)


def _in_a_trio_task(trio: Any) -> bool:
    if hasattr(trio.lowlevel, "in_trio_task"):  # since 0.29
        return bool(trio.lowlevel.in_trio_task())
    try:
        return trio.lowlevel.current_task() is not None
    except RuntimeError:
        return False


def running() -> Loop:
    if (loop := current()) is None:
        raise RuntimeError("async retries need a running asyncio or trio event loop")
    return loop
