"""Tasks that run side by side, under asyncio or trio."""

from collections.abc import Awaitable, Callable

from . import loops
from .waiting import TaskSignal


class Tasks:
    """A task's error does not cancel the others. It is raised to whoever waits next."""

    def __init__(self) -> None:
        self._running: dict[object, loops.Cancel] = {}
        self._errors: list[BaseException] = []
        self._progress: TaskSignal | None = None
        self.is_cancelled = False

    def __len__(self) -> int:
        return len(self._running)

    def start(self, job: Callable[[], Awaitable[None]]) -> None:
        name = object()
        self._running[name] = loops.running().spawn(lambda: self._run(name, job))

    async def _run(self, name: object, job: Callable[[], Awaitable[None]]) -> None:
        try:
            await job()
        except BaseException as error:
            if self.is_cancelled:
                raise
            self._errors.append(error)
        finally:
            self._running.pop(name, None)
            self.tell_of_progress()

    def tell_of_progress(self) -> None:
        if signal := self._progress:
            self._progress = None
            signal.set()

    async def progress(self) -> None:
        """Wait until a task ends, or tells of progress."""
        self._progress = signal = TaskSignal()
        await signal.wait()

    async def one_ended(self, raising: bool = True) -> None:
        if self._running and not (raising and self._errors):
            await self.progress()
        if raising and self._errors:
            raise self._errors.pop(0)

    async def all_ended(self, raising: bool = True) -> None:
        while self._running or (raising and self._errors):
            await self.one_ended(raising)

    def cancel(self) -> None:
        self.is_cancelled = True
        for cancel in list(self._running.values()):
            cancel()
