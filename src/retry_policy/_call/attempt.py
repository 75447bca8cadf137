"""One attempt's state, apart from its call's."""

from collections.abc import Callable, Sequence
from contextvars import Token
from typing import Any

from .._classify import probe, responses, tables
from .._classify.rules import Classifier
from .._classify.verdict import Verdict
from .._runtime import chains, interrupts, loops
from .._runtime.clock import Clock
from .._runtime.waiting import Mode, start_timeout
from .._scope import Link, active
from .decide import Facts


class AttemptState:
    """What an attempt returned or raised, and what has been made of that. Hooks see an `Attempt` instead."""

    __slots__ = ("_cancellations", "_end_timeout", "_token", "error", "facts", "started", "value", "verdict")

    def __init__(self, started: float) -> None:
        self.started = started
        self.value: Any = None
        self.error: BaseException | None = None
        self.verdict: Verdict | None = None
        self.facts: Facts | None = None
        self._token: Token[Link | None] | None = None
        self._end_timeout: Callable[[BaseException | None], bool] | None = None
        self._cancellations = 0  # the task's, beforehand

    def enter(self, link: Link, clock: Clock, timeout: float | None, is_async_retry: bool) -> None:
        if is_async_retry and (loop := loops.current()):
            self._cancellations = loop.cancellations()
        if timeout:
            self._end_timeout = start_timeout(clock, timeout)
        self._token = active.set(link)

    def leave(self, error: BaseException | None, timeout: float | None) -> BaseException | None:
        """Returns the error, or a `TimeoutError` in place of the cancellation that `attempt_timeout` caused."""
        try:
            active.reset(self._token)  # type: ignore[arg-type]
        except ValueError:  # the collector is closing a coroutine, from another context
            pass
        end_timeout, self._token, self._end_timeout = self._end_timeout, None, None
        if end_timeout is None or not end_timeout(error):
            return error
        timed_out = TimeoutError(f"the attempt took longer than attempt_timeout ({timeout:g} s)")
        timed_out.__cause__ = error
        return timed_out

    def judge(self, classifier: Classifier, handling: BaseException | None, clock: Clock) -> list[BaseException]:
        """Set the verdict, `None` for a success. Returns every error that had a part in the failure."""
        if self.error is None:
            self.verdict = classifier.result(self.value, responses.status_of(self.value), clock)
            return []
        chain = chains.chain(self.error, handling)
        self.verdict = classifier.error(chain, handling, clock)
        return chains.with_leaves(chain, handling)

    def raise_buried_interrupt(self, verdict: Verdict, errors: list[BaseException]) -> None:
        """A client may wrap an interrupt, and clean-up may fail during a cancellation. Carry on with the original."""
        try:
            if verdict.retry or verdict.transient or probe.package(type(errors[0]).__module__) in tables.CLIENTS:
                interrupts.raise_if_among(errors)
            loop = loops.current() if verdict.retry else None
            if cancellation := loop and loop.buried_cancellation(errors, self._cancellations):
                raise cancellation
        finally:
            cancellation = None  # its traceback holds this frame
            del errors

    def carriers(self, errors: Sequence[BaseException]) -> Sequence[object]:
        """The objects on which an inner call may have left word of its ending."""
        if self.verdict is None or self.verdict.response is None:
            return errors
        return [*errors, self.verdict.response]

    async def release_response(self, mode: Mode) -> None:
        if self.verdict is not None and self.verdict.response is not None:
            response, self.verdict.response = self.verdict.response, None
            await responses.release(response, mode)

    def shrink(self, handling: BaseException | None, to_the_error: bool) -> None:
        """Hold little during the wait: no variables of the failed attempt, and if asked, nothing but its error."""
        if self.error is not None:
            free = chains.drop_tracebacks if to_the_error else chains.free_locals
            free(chains.chain(self.error, handling))
        if to_the_error:
            self.verdict = self.facts = None


NO_ATTEMPT = AttemptState(0.0)  # stands in before the first attempt and after the last; never changed
