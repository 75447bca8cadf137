"""The order of a call's steps. Every driver is the same loop:

while run.proceed():      # or `await run.advance()`: settle the last attempt, wait, get permits
    with run:             # enter the call's scope, and catch
        run.value = ...
return run.outcome()
"""

import math
import sys
from collections.abc import Callable
from time import monotonic
from types import TracebackType
from typing import Any

from .. import _loops
from .._ambient import ambient, log_callback_error, logger
from .._classify import probe
from .._classify.responses import plain
from .._clock import REAL
from .._durable.journal import Journal
from .._durable.ledger import UNKNOWN
from .._errors import CircuitOpenError, LedgerError, LimitError, RetryPolicyError
from .._events import Applied, Call
from .._guards.permits import Permits
from .._scope import active, remaining
from .._waiting import Mode, complete, start_timeout
from . import decide, ending, repeats, report, safety, tracebacks
from .state import DONE, NEW, OPEN, READY, RESTED, TRIED, WAITING, State


class Run(State):
    __slots__ = ()

    abandon = ending.abandon
    outcome = ending.outcome

    def adopt(self, started: float, ticket: int | None, value: Any) -> None:
        """Take over from the fast path, whose first attempt has just ended."""
        self.clock, self.number, self.phase, self.value = REAL, 1, TRIED, value
        if self.plan.max_time != math.inf:
            self.scope.deadline = started + self.plan.max_time
        self.began = self.started = self.stamp = started
        if self.plan.guards:
            self.permits = Permits(self.plan.guards, self.plan.gate, self.call, REAL, ticket)

    def __enter__(self) -> None:
        self.number += 1
        self.value = self.error = self.verdict = None
        self.started = self.clock.monotonic()
        self.stamp = self.started if self.clock is REAL else monotonic()
        if self.journal is not None:
            self.journal.sending()
        if self.scope.parent is not None and self.target.idempotent(self.args, self.plan.idempotent) is False:
            safety.warn_outer_calls(self, True)
        if self.number > 1 and self.mode.is_async and (loop := _loops.current()):
            self.cancellations = loop.cancellations()
        if self.plan.attempt_timeout:
            self.end_timeout = start_timeout(self.clock, self.plan.attempt_timeout)
        self.token = active.set(self.scope)

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        try:
            active.reset(self.token)  # type: ignore[arg-type]
        except ValueError:  # the collector is closing a coroutine, from another context
            pass
        self.token = None
        if self.end_timeout is not None:
            end_timeout, self.end_timeout = self.end_timeout, None
            try:
                if end_timeout(error):
                    error = tracebacks.timeout(error, self.plan.attempt_timeout)
            except BaseException as rest:  # trio took its own cancellation out of a group
                if not self.catch(rest):
                    raise
                return True
        return self.catch(error)

    def catch(self, error: BaseException | None) -> bool:
        """End an attempt. False if the error must pass through at once."""
        self.phase = TRIED
        if error is None or isinstance(error, Exception):
            self.error = error
            return True
        self.abandon(error)
        return False

    def postpone(self, mode: Mode) -> None:
        """The function only returned a coroutine or a generator, so the attempt has yet to happen."""
        self.number -= 1
        self.value, self.phase = None, OPEN
        safety.warn_outer_calls(self, False)
        if self.journal:
            self.journal.tried(applied=False)
        if self.permits:
            self.permits.postpone(self.mode)
        self.mode = mode

    def _at_once(self) -> bool:
        """Take the next step if it is one that never waits: a simple call's start, or its plain success."""
        if not self.plan.simple:
            return False
        if self.phase is NEW:
            self._prepare()
            self.phase = READY
            return True
        if self.phase is TRIED and type(self.value) in plain and not ambient.on_attempt:
            ending.done(self)
            return True
        return False

    def proceed(self) -> bool:
        """`advance`, for sync drivers."""
        self.handling = sys.exception()
        return self.phase is READY if self.error is None and self._at_once() else complete(self.advance())

    async def advance(self, sleep: bool = True) -> bool:
        """Do all that comes before the next attempt. False if there is none.

        Without `sleep`, stop at a wait, in the phase RESTED: the driver waits, and calls again.
        """
        self.handling = sys.exception()
        try:
            if self.phase is NEW:
                self._prepare()
                if self.journal is not None:
                    await self._open_journal(self.journal)
            elif self.phase is TRIED:
                await self.settle()
            if self.phase is WAITING and not self._forget_failure():
                await self._let_go()
            if self.phase is WAITING:
                self.phase = RESTED
                if not sleep:
                    return True
                await self.mode.sleep(self.clock, self.wait)
            if self.phase is RESTED:
                self.phase = OPEN
                if self.verdict is not None:
                    await self._think_again()
                if self.scope.issued:
                    repeats.next_attempt(self.scope)
            if self.phase is OPEN and self.permits is not None:
                await self._get_permits(self.permits)
            if self.phase is OPEN and self.journal and self.number and not await self.journal.renew(self.mode, None):
                await ending.give_up(self, "lease_lost")
        except BaseException as error:
            self.abandon(error)
            raise
        if self.phase is DONE:
            return False
        self.phase = READY
        return True

    def _prepare(self) -> None:
        """All that can be refused before anything is sent or stored."""
        plan, target = self.plan, self.target
        self.phase = OPEN
        provider = target.provider(plan.provider, self.args, self.scope.parent)
        if provider is not None or plan.durable:
            safety.give_key(self, provider)
        if plan.durable:
            self.journal = Journal(self.call, self.clock, plan.ledger, plan.pending, self.replayed)
        if uploads := target.uploads(self.args, self.kwargs, False):
            self.rewinds = {id(stream): target.mark(stream, False) for stream in uploads}
        if plan.guards is not None:
            self.permits = Permits(plan.guards, plan.gate, self.call, self.clock)

    async def _open_journal(self, journal: Journal) -> None:
        plan = self.plan
        try:
            done = await journal.open(
                self.mode, (self.target, self.args, self.kwargs), self.deadline(), bool(plan.verify)
            )
        except LedgerError as error:
            error.key = self.scope.key
            raise
        if done:
            await ending.succeed(self, done.value)
        elif journal.doubt:  # left by an earlier call, or by a process that died
            self.unsafe = plan.idempotent is False or (journal.stale and not plan.idempotent)
            unknown: Exception = RetryPolicyError("an earlier attempt's outcome is unknown")
            if plan.ledger:
                unknown = refusal = LedgerError(UNKNOWN)
                refusal.key = self.scope.key
            if plan.verify:
                await self._verify(plan.verify, unknown)
            elif self.unsafe:
                await ending.give_up(self, "unsafe", unknown)

    async def _get_permits(self, permits: Permits) -> None:
        try:
            return await permits.acquire(self.mode, self.deadline(), self.plan.max_retry_after)
        except (CircuitOpenError, LimitError) as error:
            refusal = error.with_traceback(None)
        return await ending.give_up(
            self, refusal._reason if isinstance(refusal, LimitError) else "circuit_open", refusal
        )

    async def settle(self) -> None:
        """Judge the attempt that has just ended, and tell everyone who needs to know."""
        plan, permits, duration = self.plan, self.permits, self.clock.monotonic() - self.started
        heard = plan.on_attempt is not None or ambient.on_attempt
        reason = decide.judge(self)
        if (verdict := self.verdict) is None:
            if self.journal is not None:
                await self.journal.succeed(self.mode, self.value)
            if permits is not None:
                await permits.finish(self.mode, None, self.started, 0, False)
            if heard:
                await ending.tell(self, "on_attempt", ending.record(self, duration))
            return ending.done(self)

        if self.journal is not None:
            self.journal.tried(verdict.applied)
        if self.scope.parent is not None and not self.unsafe:
            safety.warn_outer_calls(self, False)
        if self.issued is not None:
            self.issued.applied = verdict.applied or (self.number > 1 and self.issued.applied)
        attempt, left, refusal = ending.record(self, duration), remaining(self.scope), None
        wait = decide.wait(self, verdict, attempt, left)
        reason = reason or decide.limit(self, verdict, wait, left)
        if permits is not None:
            refusal = await permits.finish(self.mode, verdict, self.started, wait, self.number + 1 == plan.max_tries)
            if reason is None and (refusal or not permits.may_retry()):
                reason = "circuit_open" if refusal else "budget"
        if reason is None:
            attempt.wait = wait
        if heard:
            await ending.tell(self, "on_attempt", attempt)
            if reason is None and wait > (left := remaining(self.scope)):  # a slow hook
                reason, attempt.wait = "max_time", None

        verify = plan.verify if verdict.applied and verdict.retry else None
        if reason is None or (verify and wait <= min(left, plan.max_retry_after)):
            self.wait, self.reason, self.phase = wait, reason, WAITING
            return report.log_wait(attempt, wait, "verifying" if verify else "retrying")
        if verify:  # with no time for the backoff, the write may still be on its way: only a yes can be trusted
            self.reason = "unsafe" if self.unsafe else reason
            return await self._verify(verify, trust_no=False)
        return await ending.give_up(self, reason, refusal if reason == "circuit_open" else None)

    def _forget_failure(self) -> bool:
        """Before a wait, drop the failed attempt altogether, unless the call could end without another."""
        plan, verdict = self.plan, self.verdict
        if plan.guards or plan.durable or plan.verify or self.rewinds or (verdict and verdict.response is not None):
            return False
        if remaining(self.scope) != math.inf:
            return False
        self.value = self.error = self.verdict = None
        return True

    async def _let_go(self) -> None:
        """Before a wait, let go of what the failed attempt holds: its connection, and its frames' variables."""
        if self.journal is not None and not await self.journal.renew(self.mode, self.wait):
            await ending.give_up(self, "lease_lost")
        elif self.reason is None:  # otherwise the failure may yet be the call's answer, and stays whole
            await ending.release(self)
            if not self._forget_failure() and self.error is not None:
                tracebacks.free_locals(probe.chain(self.error, self.handling))

    async def _think_again(self) -> None:
        if self.plan.verify and self.verdict and self.verdict.applied:
            await self._verify(self.plan.verify)
        if self.phase is OPEN and remaining(self.scope) < -1e-6:
            await ending.give_up(self, "max_time")
        if self.phase is OPEN and not decide.rewound(self):  # a client may close a file after its call has returned
            await ending.give_up(self, "spent_argument")

    async def _verify(
        self, verify: Callable[[Call], Any], error: Exception | None = None, trust_no: bool = True
    ) -> None:
        """`error` is what to end with if there is no answer, and no attempt of this call has failed."""
        token = active.set(self.scope)
        try:
            answer = await self.mode.resolve(verify(self.call))
            if not isinstance(answer, Applied | None):
                logger.error("verify must return Applied(value) or None, not %s", type(answer).__name__)
        except Exception as problem:
            answer = False
            log_callback_error("verify", problem)
        finally:
            active.reset(token)
        if isinstance(answer, Applied):
            await ending.release(self)
            await ending.succeed(self, answer.value)
        elif answer is not None:
            await ending.give_up(self, "unsafe" if self.unsafe else "unverified", error)
        else:
            if trust_no:
                self.unsafe, self.scope.hazards, self.scope.did_unsafe_work = False, None, False
                safety.warn_outer_calls(self, False)
                if self.journal:
                    self.journal.doubt = False
            if self.reason:
                await ending.give_up(self, self.reason)
