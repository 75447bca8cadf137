"""The driver for `for attempt in policy: with attempt: ...`."""

from types import FrameType, TracebackType
from typing import Self

from .._call.run import DONE, READY, WAITING, Run
from .._callables.target import Kind, Target
from .._runtime import loops
from .._runtime.logs import logger
from .._runtime.names import module_name
from .._runtime.waiting import AWAITING, BLOCKING, TaskSignal, complete
from .._scope import read_key
from .binding import Binding


def _block() -> None: ...


class Block:
    """The iterator that gives out a block's attempts."""

    def __init__(self, binding: Binding, kind: Kind, frame: FrameType) -> None:
        setup = binding.setup or binding.make_setup()
        setup.plan.check(kind)
        name = f"{module_name(frame.f_globals.get('__name__', ''))}.{frame.f_code.co_qualname}"
        mode = BLOCKING if kind is Kind.BLOCK else AWAITING
        self.run = Run.start(setup.plan, Target(_block, kind, name), (), {}, mode, setup.gate)
        self.settled: TaskSignal | None = None

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> "BlockAttempt":
        if self._more() and self.run.proceed():
            return BlockAttempt(self)
        self.run.outcome()
        raise StopIteration

    async def __anext__(self) -> "BlockAttempt":
        if self.settled:
            await self.settled.wait()
        if self._more() and await self.run.advance():
            return BlockAttempt(self)
        self.run.outcome()
        raise StopAsyncIteration

    def _more(self) -> bool:
        if self.run.phase is READY:
            self.run.abandon(None)
            raise TypeError("each pass of the loop must put its work inside `with attempt:`")
        return self.run.phase is not DONE

    def __del__(self) -> None:
        if "run" in vars(self) and (run := self.run).phase in (READY, WAITING):
            if run.phase is WAITING:
                logger.error(
                    "%s left its loop after a failed attempt: put break or return inside the with", run.target.name
                )
            run.abandon(None)


class BlockAttempt:
    """One pass of a retried block. Put the work inside `with attempt:`.

    Attributes:
        number: 1 for the first try.
    """

    __slots__ = ("_block", "number")

    def __init__(self, block: Block) -> None:
        self._block = block
        self.number = block.run.number + 1

    @property
    def key(self) -> str:
        """The block's idempotency key. Reading it inside the `with` is the same as `current_key()`."""
        return read_key(self._block.run.scope.link)

    def __enter__(self) -> None:
        run = self._block.run
        if run.phase is not READY or run.number >= self.number:
            raise TypeError("an attempt can be entered only once")
        run.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        run = self._block.run
        if not run.__exit__(kind, error, trace):
            return False
        # Settle now if at all possible: a `return` or `break` inside the block never comes back to the loop.
        if run.mode is AWAITING and (run.plan.async_options or any(guard.is_shared for guard in run.plan.guards)):
            if run.attempt.error is None:
                self._settle_in_background()
            return True
        mode, run.mode = run.mode, BLOCKING
        try:
            complete(run.settle())
        except BaseException as problem:
            run.abandon(problem)
            raise
        run.mode = mode
        if run.phase is DONE and run.ends_with(error):
            run.abandon(None)
            return False
        if run.phase is DONE:
            run.outcome()
        return True

    def _settle_in_background(self) -> None:
        run = self._block.run
        self._block.settled = settled = TaskSignal()

        async def settle() -> None:
            try:
                await run.advance()
            finally:
                run.scope.close()
                settled.set()

        loops.running().spawn(settle)
