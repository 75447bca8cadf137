"""The drivers for generators. An attempt lasts until the first item, so that no item can repeat."""

import functools
import math
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from .._call import mid_stream
from .._call.run import Run
from .._runtime.waiting import complete
from .._scope import Link, active

# From the wrapper's arguments to the run, and to the first attempt's generator if that exists already.
Begin = Callable[..., tuple[Run, Any]]


def _after_first_item(run: Run) -> Link | None:
    """Only the key outlasts the attempt."""
    if run.scope.key is None:
        run.scope.close()
        return None
    run.scope.deadline = math.inf
    return run.scope.link


def wrap(begin: Begin) -> Callable[..., Generator[Any, Any, Any]]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        run, first = begin(*args, **kwargs)
        source: Any = None
        returned = []
        while run.proceed():
            with run:
                attempt, first = first or run.target.fn(*run.scope.args, **run.scope.kwargs), None
                try:
                    item, source = next(attempt), attempt
                except StopIteration as stop:
                    returned.append(stop.value)
            if run.attempt.error is not None:  # a test may have thrown the reply away
                source, returned = None, []
        answer = run.outcome(keep_scope=source is not None)
        if source is None:
            return returned[0] if returned else (yield from answer or ())

        link, thrown = _after_first_item(run), None
        send = source.send if link is None else functools.partial(_within, link, source.send)
        try:
            while True:
                try:
                    given = yield item
                except GeneratorExit:
                    _within(link, lambda _: source.close(), None)
                    raise
                except BaseException as error:
                    thrown = error
                else:
                    item = send(given)
                    continue
                item, thrown = _within(link, source.throw, thrown), None
        except StopIteration as stop:
            return stop.value
        except Exception as error:
            if error is not thrown:  # what the consumer threw in is not the generator's failure
                complete(mid_stream.report_failure(run, error))
            raise
        finally:
            thrown = None
            run.scope.close()

    return wrapper


def _within(link: Link | None, step: Callable[[Any], Any], given: Any) -> Any:
    token = active.set(link or active.get())
    try:
        return step(given)
    finally:
        active.reset(token)
        del given


def wrap_async(begin: Begin) -> Callable[..., AsyncGenerator[Any, Any]]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        run, first = begin(*args, **kwargs)
        source: Any = None
        while await run.advance():
            with run:
                attempt, first = first or run.target.fn(*run.scope.args, **run.scope.kwargs), None
                try:
                    item, source = await anext(attempt), attempt
                except StopAsyncIteration:
                    pass
            if run.attempt.error is not None:
                source = None
        answer = run.outcome(keep_scope=source is not None)
        if source is None:
            if hasattr(answer, "__aiter__"):
                async for item in answer:
                    yield item
            else:
                for item in answer or ():
                    yield item
            return

        link = _after_first_item(run)
        try:
            while True:
                try:
                    step, thrown = source.asend((yield item)), None
                except GeneratorExit:
                    await _awaited_within(link, source.aclose())
                    raise
                except BaseException as error:
                    step, thrown = source.athrow(error), error
                try:
                    item = await (step if link is None else _awaited_within(link, step))
                except StopAsyncIteration:
                    return
                except Exception as error:
                    if error is not thrown:
                        await mid_stream.report_failure(run, error)
                    raise
                finally:
                    step = thrown = None
        finally:
            run.scope.close()

    return wrapper


async def _awaited_within(link: Link | None, step: Any) -> Any:
    token = active.set(link or active.get())
    try:
        return await step
    finally:
        active.reset(token)
        del step


resume = wrap(lambda run, first: (run, first))
resume_async = wrap_async(lambda run, first: (run, first))
