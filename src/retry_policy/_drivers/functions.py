"""The drivers for sync and async functions, and for plain functions that return their work undone."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine, Generator
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from .._call.run import SLEEPING, Run
from .._callables.target import Kind
from .._classify.responses import is_deferred, plain_types
from .._runtime import loops
from .._runtime.waiting import AWAITING, BLOCKING
from . import generators

_MAKES: dict[Kind, type] = {
    Kind.COROUTINE: CoroutineType,
    Kind.GENERATOR: GeneratorType,
    Kind.ASYNC_GENERATOR: AsyncGeneratorType,
}


class NeedsALoop(TypeError):
    """`map` was given a function that turns out to be async."""


def drive(run: Run, hand_over: Callable[[Run], Any] | None = None) -> Any:
    scope = run.scope
    try:
        while run.proceed():
            with run:
                run.attempt.value = scope.target.fn(*scope.args, **scope.kwargs)
            if type(run.attempt.value) not in plain_types and is_deferred(run.attempt.value):
                return (hand_over or _hand_over)(run)
    except BaseException as error:  # an interrupt may come between any two steps
        run.abandon(error)
        raise
    return run.outcome()


def carry_on(run: Run) -> Any:
    """`drive`, for a call whose first attempt the wrapper has made."""
    return _hand_over(run) if is_deferred(run.attempt.value) else drive(run)


async def drive_async(run: Run, first: Any = None) -> Any:
    """`first` is the first attempt's coroutine, if that exists already."""
    try:
        while await run.advance(sleep=False):
            step, first = next_step(run, first), None
            try:
                await step
            except BaseException as error:
                run.abandon(error)
                raise
    finally:
        if first is not None:  # refused before it could start
            first.close()
    return run.outcome()


def next_step(run: Run, first: Any = None) -> Awaitable[None]:
    """The sleep or the attempt that is due. A waiting call holds less if its sleep is awaited from the top."""
    return run.mode.sleep(run.scope.clock, run.wait) if run.phase is SLEEPING else _attempt(run, first)


async def _attempt(run: Run, first: Any) -> None:
    scope = run.scope
    with run:
        work = first or scope.target.fn(*scope.args, **scope.kwargs)
        run.attempt.value = await work if type(work) is CoroutineType or inspect.isawaitable(work) else work


def _hand_over(run: Run) -> Any:
    """A plain function returned a coroutine or a generator. That is its attempt, so the right driver takes it on."""
    work, plan = run.attempt.value, run.plan
    kind = _kind(type(work))
    run.postpone(BLOCKING if kind is Kind.GENERATOR else AWAITING)
    try:
        plan.check(kind)
        if plan.durable:
            raise TypeError("pending and ledger must know beforehand that a function is async: use policy.acall")
    except TypeError as error:
        run.mode = BLOCKING
        run.abandon(error)
        if kind is not Kind.ASYNC_GENERATOR:
            work.close()
        raise
    if plan.guards and kind is not Kind.GENERATOR:
        run.target.defers = type(work)
    return _deferred(run, type(work), work)


def refuse_async_work(run: Run) -> Any:
    """What `map` does in place of `_hand_over`, as its threads have no event loop."""
    if inspect.isgenerator(work := run.attempt.value):
        return _hand_over(run)
    getattr(work, "close", bool)()
    run.postpone(BLOCKING)
    run.abandon(error := NeedsALoop("map got a coroutine from its function: use amap"))
    raise error


def _kind(work: type) -> Kind:
    return next((kind for kind, made in _MAKES.items() if made is work), Kind.COROUTINE)


def _deferred(run: Run, work: type, first: Any = None) -> Any:
    if work is GeneratorType:
        return generators.resume(run, first)
    if work is AsyncGeneratorType:
        return generators.resume_async(run, first)
    coroutine = drive_async(run, first)
    return _Entering(coroutine) if hasattr(work, "__aenter__") else coroutine


def dispatch(run: Run) -> Any:
    """Call anything from sync code, and give back what the bare callable would: a value, coroutine or generator."""
    target = run.target
    if target.kind is Kind.FUNCTION:
        # Waiting for permits would block the loop, so don't wait to see the coroutine if we know that it is coming.
        if not (target.defers and (run.plan.guards or run.plan.durable) and loops.current()):
            return drive(run)
        work: type = target.defers
    else:
        work = _MAKES[target.kind]
    run.mode = BLOCKING if work is GeneratorType else AWAITING
    return _deferred(run, work)


class _Entering(Coroutine[Any, Any, Any]):
    """Stands in for a coroutine that `async with` also accepts, as aiohttp's `session.get(...)` is."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()

    async def __aenter__(self) -> Any:
        self._result = await self._coroutine
        return await self._result.__aenter__()

    async def __aexit__(self, *exc_info: object) -> Any:
        return await self._result.__aexit__(*exc_info)
