"""One attempt's state, apart from its call's."""

from collections.abc import Callable, Sequence
from contextvars import Token
from typing import Any

from .._classify import clients, responses, writes
from .._classify.rules import Classifier
from .._classify.verdict import Verdict
from .._runtime import chains, interrupts, loops
from .._runtime.clock import Clock
from .._runtime.waiting import Mode, start_timeout
from .._scope import Link
from .decide import Facts


class AttemptState:
    """What an attempt returned or raised, and what has been made of that. Hooks see an `Attempt` instead."""

    __slots__ = ("_end_timeout", "cancellations", "error", "facts", "started", "timed_out", "token", "value", "verdict")

    def __init__(self, started: float) -> None:
        self.started = started
        self.value: Any = None
        self.error: BaseException | None = None
        self.verdict: Verdict | None = None
        self.facts: Facts | None = None
        self.token: Token[Link | None] | None = None
        self._end_timeout: Callable[[BaseException | None], bool] | None = None
        self.timed_out = False  # by `attempt_timeout`
        self.cancellations = 0  # the task's, beforehand

    def start_timeout(self, clock: Clock, seconds: float) -> None:
        self._end_timeout = start_timeout(clock, seconds)

    def end_timeout(self, error: BaseException | None, seconds: float) -> BaseException | None:
        """Returns the error, or a `TimeoutError` in place of the cancellation that `attempt_timeout` caused."""
        end_timeout, self._end_timeout = self._end_timeout, None
        if end_timeout is None or not end_timeout(error):
            return error
        timeout = TimeoutError(f"the attempt took longer than attempt_timeout ({seconds:g} s)")
        timeout.__cause__, self.timed_out = error, True
        return timeout

    def judge(self, classifier: Classifier, handling: BaseException | None, clock: Clock) -> list[BaseException]:
        """Set the verdict, `None` for a success. Returns the errors that may have more to tell."""
        if self.error is None:
            self.verdict = classifier.result(self.value, responses.status_of(self.value), clock)
            return []
        if self.value is None and (verdict := classifier.bare_error(self.error, clock)) is not None:
            self.verdict = verdict
            return []
        chain = chains.chain(self.error, handling)
        self.verdict = verdict = classifier.error(chain, handling, clock)
        if responses.status_of(self.value) is not None:  # the reply came, but is treated as lost
            verdict.response = self.value
            writes.add_to(verdict, writes.answered_by(self.value), verdict)
        self.value = None
        return chains.with_leaves(chain, handling)

    def raise_buried_interrupt(self, verdict: Verdict, errors: list[BaseException]) -> None:
        """A client may wrap an interrupt, and clean-up may fail during a cancellation. Carry on with the original."""
        try:
            if verdict.retry or verdict.transient or clients.family_of(errors[0]).makes_requests:
                interrupts.raise_if_among(errors)
            loop = loops.current() if verdict.retry else None
            if cancellation := loop and loop.buried_cancellation(errors, self.cancellations):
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


# These two stand in for an attempt, and are never changed.
NO_ATTEMPT = AttemptState(0.0)  # before the first, and once a failed one has been let go of
POSTPONED = AttemptState(0.0)  # one that has only returned a coroutine or a generator so far
